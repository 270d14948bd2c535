//! TLS and SASL in front of the mock cluster, which has neither.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::thread;

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use ring::{digest, hmac, pbkdf2};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::secure::authority::Identity;

pub(super) const USER: &str = "holdfast";
pub(super) const PASSWORD: &str = "s3cret";

const METADATA: u8 = 3;
const SASL_HANDSHAKE: u8 = 17;
const API_VERSIONS: u8 = 18;
const SASL_AUTHENTICATE: u8 = 36;
const UNSUPPORTED_VERSION: u8 = 35;
const AUTHENTICATION_FAILED: u8 = 58;

/// Returns the address that leads to the one server `kafka`.
pub(super) fn start(kafka: SocketAddr, identity: &Identity) -> SocketAddr {
    let chain = vec![CertificateDer::from_pem_slice(identity.cert.as_bytes()).unwrap()];
    let key = PrivateKeyDer::from_pem_slice(identity.key.as_bytes()).unwrap();
    let builder = ServerConfig::builder_with_provider(broker_runtime::tls::provider());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = Arc::new(builder.with_single_cert(chain, key).unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let client = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), socket);
            thread::spawn(move || serve(client, kafka, address));
        }
    });
    address
}

fn serve(mut client: impl Read + Write, kafka: SocketAddr, own: SocketAddr) -> io::Result<()> {
    let (mut server, mut login) = (TcpStream::connect(kafka)?, Login::default());
    loop {
        let request = read_frame(&mut client)?;
        let (key, version, id) = (request[1], request[3], &request[4..8]);
        let body = &request[10 + usize::from(request[9])..];
        let mut forward =
            || write_frame(&mut server, &request).and_then(|()| read_frame(&mut server));
        let reply = match key {
            // The oldest form is the easiest to add to.
            API_VERSIONS if version > 0 => [id, &[0, UNSUPPORTED_VERSION, 0, 0, 0, 0]].concat(),
            API_VERSIONS => {
                let mut reply = forward()?;
                reply[9] += 2;
                reply.extend([0, SASL_HANDSHAKE, 0, 0, 0, 1, 0, SASL_AUTHENTICATE, 0, 0, 0, 0]);
                reply
            }
            SASL_HANDSHAKE => {
                login.mechanism = String::from_utf8_lossy(&body[2..]).into();
                [id, &[0, 0, 0, 0, 0, 1], body].concat()
            }
            SASL_AUTHENTICATE => match login.answer(str::from_utf8(&body[4..]).unwrap()) {
                Some(answer) => {
                    let length = (answer.len() as u32).to_be_bytes();
                    [id, &[0, 0, 0xff, 0xff], &length, answer.as_bytes()].concat()
                }
                None => [id, &[0, AUTHENTICATION_FAILED, 0, 11], b"wrong login", &[0; 4]].concat(),
            },
            _ if !login.is_done => return Ok(()),
            METADATA => {
                let place =
                    |at: SocketAddr| [&b"127.0.0.1\0\0"[..], &at.port().to_be_bytes()].concat();
                let (mut reply, theirs) = (forward()?, place(kafka));
                let at = reply.windows(theirs.len()).position(|bytes| bytes == theirs).unwrap();
                reply[at..at + theirs.len()].copy_from_slice(&place(own));
                reply
            }
            _ => forward()?,
        };
        write_frame(&mut client, &reply)?;
    }
}

fn read_frame(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut frame).map(|()| frame)
}

fn write_frame(stream: &mut impl Write, frame: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat())?;
    stream.flush()
}

/// The server's side of PLAIN (RFC 4616) and SCRAM (RFC 5802).
#[derive(Default)]
struct Login {
    mechanism: String,
    /// SCRAM's first two messages.
    transcript: Option<String>,
    is_done: bool,
}

impl Login {
    /// `None` for a wrong user or password.
    fn answer(&mut self, message: &str) -> Option<String> {
        let (derivation, algorithm) = match &*self.mechanism {
            "SCRAM-SHA-256" => (pbkdf2::PBKDF2_HMAC_SHA256, hmac::HMAC_SHA256),
            "SCRAM-SHA-512" => (pbkdf2::PBKDF2_HMAC_SHA512, hmac::HMAC_SHA512),
            _ => {
                self.is_done = message == format!("\0{USER}\0{PASSWORD}");
                return self.is_done.then(String::new);
            }
        };
        let Some(transcript) = self.transcript.take() else {
            let nonce = message.strip_prefix(&format!("n,,n={USER},r="))?;
            let challenge = format!("r={nonce}more,s={},i=4096", BASE64.encode("salt"));
            self.transcript = Some(format!("{},{challenge}", &message[3..]));
            return Some(challenge);
        };
        let (unsigned, proof) = message.rsplit_once(",p=")?;
        let signed = format!("{transcript},{unsigned}");
        let sign = |key: &[u8], text: &str| {
            hmac::sign(&hmac::Key::new(algorithm, key), text.as_bytes()).as_ref().to_vec()
        };
        let hash = algorithm.digest_algorithm();
        let (mut salted, rounds) = (vec![0; hash.output_len()], NonZeroU32::new(4096)?);
        pbkdf2::derive(derivation, rounds, b"salt", PASSWORD.as_bytes(), &mut salted);
        let client_key = sign(&salted, "Client Key");
        let signature = sign(digest::digest(hash, &client_key).as_ref(), &signed);
        let expected = Vec::from_iter(client_key.iter().zip(signature).map(|(a, b)| a ^ b));
        self.is_done = proof == BASE64.encode(expected);
        let verifier = BASE64.encode(sign(&sign(&salted, "Server Key"), &signed));
        self.is_done.then(|| format!("v={verifier}"))
    }
}
