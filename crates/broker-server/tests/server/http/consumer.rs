//! A consumer on loopback. Each request waits until the test answers it.

use std::io::{self, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::ops::Deref;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use rustls::{ServerConfig, ServerConnection, StreamOwned};
use socket2::{Domain, Socket, Type};

use super::client::Message;
use crate::process::PATIENCE;

pub(crate) const ACK: &str = r#"{"acknowledgement":"ACK"}"#;
pub(crate) const NACK: &str = r#"{"acknowledgement":"NACK"}"#;

pub(crate) struct Consumer {
    pub(crate) url: String,
    requests: Receiver<Request>,
}

/// A port that is taken, and refuses connections.
pub(crate) struct ClosedPort(Socket);

/// Dropping it closes the connection with no reply.
pub(crate) struct Request {
    message: Message,
    /// Counts the connections that came before its own.
    pub(crate) connection: usize,
    reply: Sender<String>,
}

impl ClosedPort {
    pub(crate) fn new() -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        Self(socket)
    }

    pub(crate) fn url(&self) -> String {
        format!("http://{}", self.0.local_addr().unwrap().as_socket().unwrap())
    }

    pub(crate) fn open(self, tls: Option<Arc<ServerConfig>>) -> Consumer {
        let url = self.url().replace("http", if tls.is_some() { "https" } else { "http" });
        let (sender, requests) = mpsc::channel();
        self.0.listen(1024).unwrap();
        thread::spawn(move || {
            for (index, stream) in TcpListener::from(self.0).incoming().flatten().enumerate() {
                let (sender, tls) = (sender.clone(), tls.clone());
                thread::spawn(move || match tls.map(|tls| ServerConnection::new(tls).unwrap()) {
                    Some(tls) => serve(StreamOwned::new(tls, stream), index, &sender),
                    None => serve(stream, index, &sender),
                });
            }
        });
        Consumer { url, requests }
    }
}

fn serve(
    stream: impl Read + Write,
    connection: usize,
    to_test: &Sender<Request>,
) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let (message, (reply, replies)) = (Message::read(&mut stream)?, mpsc::channel());
        let _ = to_test.send(Request { message, connection, reply });
        let Ok(reply) = replies.recv() else { return Ok(()) };
        stream.get_mut().write_all(reply.as_bytes())?;
        stream.get_mut().flush()?;
    }
}

impl Consumer {
    pub(crate) fn start() -> Self {
        ClosedPort::new().open(None)
    }

    #[track_caller]
    pub(crate) fn next(&self) -> Request {
        self.requests.recv_timeout(PATIENCE).expect("a request")
    }

    /// The next request, which must have this content.
    #[track_caller]
    pub(crate) fn expect(&self, content: u64) -> Request {
        let request = self.next();
        assert_eq!(request.content(), content, "{:?}", request.message);
        request
    }

    pub(crate) fn is_unused(&self) -> bool {
        self.requests.try_recv().is_err()
    }
}

impl Request {
    pub(crate) fn topic(&self) -> String {
        self.json()["topic"]["name"].as_str().unwrap().into()
    }

    pub(crate) fn content(&self) -> u64 {
        self.json()["content"].as_u64().unwrap()
    }

    pub(crate) fn key(&self) -> String {
        self.headers["idempotency-key"].clone()
    }

    /// Returns its idempotency key. `status` may go on with more headers.
    pub(crate) fn answer(self, status: &str, body: &str) -> String {
        let length = body.len();
        self.write(format!("HTTP/1.1 {status}\r\nContent-Length: {length}\r\n\r\n{body}"))
    }

    pub(crate) fn write(self, bytes: String) -> String {
        let key = self.key();
        self.reply.send(bytes).unwrap();
        key
    }

    pub(crate) fn ack(self) -> String {
        self.answer("200 OK", ACK)
    }

    pub(crate) fn nack(self) -> String {
        self.answer("200 OK", NACK)
    }
}

impl Deref for Request {
    type Target = Message;

    fn deref(&self) -> &Message {
        &self.message
    }
}
