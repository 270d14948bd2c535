//! Both ends prove that they know the secret, and the caller learns that it has the right node.
//!
//! ```text
//! caller → magic, who calls whom and why, a nonce
//!        ← a nonce
//!        → HMAC("caller", all that, the TLS session)
//!        ← a verdict, HMAC("called", all that, the TLS session, the verdict)
//! ```
//!
//! The nonces defeat replay, and the labels defeat reflection. The caller proves first, so whoever
//! connects gets no HMAC to test guesses on. Under TLS a proof is bound to its session, so a man in
//! the middle cannot forward it, even with a valid certificate.

use std::io;

use ring::hmac;
use rustls::ConnectionCommon;
use rustls::pki_types::ServerName;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::link::{Frame, Link, MAX_FRAME_BYTES, invalid, within};
use crate::config::host_of;
use crate::ids::FolderId;
use crate::raft::Member;
use crate::{Config, NodeId};

/// Ends in the protocol's version.
const MAGIC: &[u8; 9] = b"HOLDFCLU\x01";

/// The largest frame that a node reads before its peer has proved the secret.
pub(super) const HANDSHAKE_FRAME_BYTES: usize = 256;

const CALLER: &[u8] = b"caller";
const CALLED: &[u8] = b"called";

type Nonce = [u8; 32];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Requests,
    Relay,
}

#[derive(Clone, Debug)]
pub(crate) struct Target {
    pub(crate) id: NodeId,
    pub(crate) address: String,
    /// The node's expected folder id. With `None` any will do, but Raft requests are refused.
    pub(crate) folder: Option<FolderId>,
}

/// The caller's first message.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Caller {
    pub(crate) id: NodeId,
    pub(crate) purpose: Purpose,
    to: NodeId,
    /// The folder id that the caller expects. The called node refuses any but its own.
    pub(crate) to_folder: Option<FolderId>,
    nonce: Nonce,
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
enum Refusal {
    #[error("node {0} answers at that address")]
    WrongNode(NodeId),
    #[error("its data folder is not the one that joined the cluster, so it must be replaced")]
    WrongFolder,
}

#[derive(Debug, thiserror::Error)]
#[error("node {caller} wants node {meant}, but {refusal}")]
struct Misdirected {
    caller: NodeId,
    meant: NodeId,
    refusal: Refusal,
}

impl Target {
    /// An address in the settings overrides the one that the cluster has for the member.
    pub(crate) fn member(config: &Config, id: NodeId, member: &Member) -> Self {
        let address = config.peers.get(&id).unwrap_or(&member.address).clone();
        Self { id, address, folder: Some(member.folder) }
    }
}

pub(crate) async fn dial(config: &Config, target: &Target, purpose: Purpose) -> io::Result<Link> {
    const MISMATCH: &str = "its secret or its use of TLS differs, or that is not a cluster port";
    let connect = async {
        let stream = TcpStream::connect(&target.address).await?;
        stream.set_nodelay(true)?;
        let (link, session) = if let Some(tls) = &config.tls {
            let host = host_of(&target.address).unwrap_or_default().to_owned();
            let name = ServerName::try_from(host).map_err(invalid)?;
            let stream = TlsConnector::from(tls.client.clone()).connect(name, stream).await?;
            let session = session_of(stream.get_ref().1)?;
            (Link::new(stream, HANDSHAKE_FRAME_BYTES), session)
        } else {
            (Link::new(stream, HANDSHAKE_FRAME_BYTES), Nonce::default())
        };
        call(config, link, session, target, purpose).await
    };
    within(config.reply_timeout(), connect).await.map_err(|cause| {
        let is_tls = cause.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>());
        match (cause.kind(), is_tls) {
            (_, Some(rustls::Error::InvalidCertificate(_))) => cause,
            (io::ErrorKind::UnexpectedEof, _) => io::Error::other(MISMATCH),
            (io::ErrorKind::InvalidData, _) => io::Error::other(format!("{MISMATCH} ({cause})")),
            _ => cause,
        }
    })
}

pub(crate) async fn accept(
    config: &Config,
    folder: FolderId,
    stream: TcpStream,
) -> io::Result<(Link, Caller)> {
    let accept = async {
        stream.set_nodelay(true)?;
        let (link, session) = if let Some(tls) = &config.tls {
            let stream = TlsAcceptor::from(tls.server.clone()).accept(stream).await?;
            let session = session_of(stream.get_ref().1)?;
            (Link::new(stream, HANDSHAKE_FRAME_BYTES), session)
        } else {
            (Link::new(stream, HANDSHAKE_FRAME_BYTES), Nonce::default())
        };
        answer(config, folder, link, session).await
    };
    within(config.reply_timeout(), accept).await
}

/// Whether a handshake failed, at either end, because the called node has another data folder.
pub(crate) fn is_wrong_folder(error: &io::Error) -> bool {
    let refusal = error.get_ref().and_then(|inner| {
        inner.downcast_ref().or(inner.downcast_ref::<Misdirected>().map(|call| &call.refusal))
    });
    matches!(refusal, Some(Refusal::WrongFolder))
}

pub(super) async fn call(
    config: &Config,
    mut link: Link,
    session: Nonce,
    target: &Target,
    purpose: Purpose,
) -> io::Result<Link> {
    let (id, to, to_folder) = (config.node, target.id, target.folder);
    let caller = Caller { id, purpose, to, to_folder, nonce: nonce()? };
    let hello = postcard::to_extend(&caller, MAGIC.to_vec()).map_err(invalid)?;
    write(&mut link, &hello).await?;
    let transcript = [&session, &link.receive::<Nonce>().await?, hello.as_slice()].concat();
    write(&mut link, hmac::sign(&config.secret.0, &[CALLER, &transcript].concat()).as_ref())
        .await?;

    let reply = link.reader.read().await?;
    let (proof, verdict) = reply.split_first_chunk::<32>().ok_or_else(wrong_secret)?;
    hmac::verify(&config.secret.0, &[CALLED, &transcript, verdict].concat(), proof)
        .map_err(|_| wrong_secret())?;
    if let Some(refusal) = postcard::from_bytes::<Option<Refusal>>(verdict).map_err(invalid)? {
        return Err(io::Error::other(refusal));
    }
    link.reader.max_bytes = MAX_FRAME_BYTES;
    Ok(link)
}

pub(super) async fn answer(
    config: &Config,
    folder: FolderId,
    mut link: Link,
    session: Nonce,
) -> io::Result<(Link, Caller)> {
    let foreign = || invalid("it is not a node of this release, or differs in its use of TLS");
    let hello = match link.reader.read().await {
        Err(cause) if cause.kind() == io::ErrorKind::InvalidData => return Err(foreign()),
        hello => hello?.to_vec(),
    };
    let caller = hello.strip_prefix(MAGIC).and_then(|rest| postcard::from_bytes(rest).ok());
    let caller: Caller = caller.ok_or_else(foreign)?;
    let nonce = nonce()?;
    link.send(&nonce).await?;
    let transcript = [&session, &nonce, hello.as_slice()].concat();
    hmac::verify(&config.secret.0, &[CALLER, &transcript].concat(), link.reader.read().await?)
        .map_err(|_| wrong_secret())?;

    let refusal = if caller.to != config.node {
        Some(Refusal::WrongNode(config.node))
    } else {
        caller.to_folder.filter(|meant| *meant != folder).map(|_| Refusal::WrongFolder)
    };
    let verdict = postcard::to_stdvec(&refusal).map_err(invalid)?;
    let proof = hmac::sign(&config.secret.0, &[CALLED, &transcript, &verdict].concat());
    write(&mut link, &[proof.as_ref(), &verdict].concat()).await?;
    if let Some(refusal) = refusal {
        return Err(io::Error::other(Misdirected { caller: caller.id, meant: caller.to, refusal }));
    }
    link.reader.max_bytes = MAX_FRAME_BYTES;
    Ok((link, caller))
}

pub(super) async fn write(link: &mut Link, bytes: &[u8]) -> io::Result<()> {
    link.writer.write(Frame::of(bytes)).await
}

/// The TLS session's channel binding, which only its two ends know (RFC 9266).
fn session_of<Side>(connection: &ConnectionCommon<Side>) -> io::Result<Nonce> {
    let label = b"EXPORTER-Channel-Binding";
    connection.export_keying_material(Nonce::default(), label, None).map_err(invalid)
}

fn nonce() -> io::Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce)?;
    Ok(nonce)
}

fn wrong_secret() -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, "it does not know the cluster's secret")
}
