//! HTTP/1.1 spelled out, so that it owes nothing to the server's library.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::{Value, json};

use super::wait_until;
use crate::packets::dial;

pub(crate) const JSON: &str = "Host: localhost\r\nContent-Type: application/json\r\n";

/// A request or a reply.
#[derive(Debug)]
pub(crate) struct Message {
    pub(crate) first_line: String,
    /// By their names in lower case.
    pub(crate) headers: BTreeMap<String, String>,
    pub(crate) body: String,
}

impl Message {
    pub(crate) fn read(stream: &mut impl BufRead) -> io::Result<Self> {
        let mut lines = stream.lines();
        let mut line = || lines.next().unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()));
        let (first_line, mut headers) = (line()?, BTreeMap::new());
        while let Some((name, value)) = line()?.split_once(": ") {
            headers.insert(name.to_lowercase(), value.to_owned());
        }
        let mut body = vec![0; headers.get("content-length").map_or(0, |n| n.parse().unwrap())];
        stream.read_exact(&mut body)?;
        Ok(Self { first_line, headers, body: String::from_utf8(body).unwrap() })
    }

    pub(crate) fn status(&self) -> u16 {
        self.first_line.split(' ').nth(1).unwrap().parse().unwrap()
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        assert_eq!(self.headers["content-type"], "application/json", "{self:?}");
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub(crate) fn ok(&self) -> Value {
        assert_eq!(self.status(), 200, "{self:?}");
        self.json()
    }

    #[track_caller]
    pub(crate) fn acknowledged(&self) {
        assert_eq!(self.ok(), json!({ "acknowledgement": "ACK" }));
    }

    #[track_caller]
    pub(crate) fn refused(&self, status: u16, cause: &str) {
        assert_eq!(self.status(), status, "{self:?}");
        assert!(self.json()["error"].as_str().unwrap().contains(cause), "{cause:?} in {self:?}");
    }
}

pub(crate) fn envelope(topic: &str, content: impl Display) -> String {
    format!(r#"{{"topic":{{"name":"{topic}"}},"content":{content}}}"#)
}

pub(crate) fn in_url(text: &str) -> String {
    text.bytes().map(|byte| format!("%{byte:02X}")).collect()
}

/// One kept-alive connection.
pub(crate) struct Client {
    pub(crate) address: SocketAddr,
    stream: BufReader<TcpStream>,
}

impl Client {
    pub(crate) fn new(address: SocketAddr) -> Self {
        Self { address, stream: BufReader::new(dial(address)) }
    }

    pub(crate) fn write(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.stream.get_mut().write_all(bytes.as_ref())
    }

    pub(crate) fn send(&mut self, route: &str, headers: &str, body: &[u8]) -> io::Result<()> {
        let head = format!("{route} HTTP/1.1\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
        self.write([head.as_bytes(), body].concat())
    }

    pub(crate) fn reply(&mut self) -> io::Result<Message> {
        Message::read(&mut self.stream)
    }

    #[track_caller]
    pub(crate) fn request(
        &mut self,
        route: &str,
        headers: &str,
        body: impl AsRef<[u8]>,
    ) -> Message {
        self.send(route, headers, body.as_ref()).unwrap();
        self.reply().unwrap()
    }

    pub(crate) fn try_post(&mut self, topic: &str, content: impl Display) -> io::Result<Message> {
        self.send("POST /messages", JSON, envelope(topic, content).as_bytes())?;
        self.reply()
    }

    #[track_caller]
    pub(crate) fn post(&mut self, topic: &str, content: impl Display) {
        self.try_post(topic, content).unwrap().acknowledged();
    }

    #[track_caller]
    pub(crate) fn api(&mut self, method: &str, path: &str) -> Message {
        self.request(&format!("{method} /api/v1/{path}"), "Host: localhost\r\n", "")
    }

    /// A change that names its object in the body.
    #[track_caller]
    pub(crate) fn change(&mut self, path: &str, arguments: &Value) -> Message {
        self.request(&format!("POST /api/v1/{path}"), JSON, arguments.to_string())
    }

    /// Every item of a list, page after page. `path` ends in a query.
    #[track_caller]
    pub(crate) fn list(&mut self, path: &str) -> Vec<Value> {
        let (mut items, mut from) = (Vec::new(), String::new());
        loop {
            let page = self.api("GET", &format!("{path}{from}")).ok();
            items.extend_from_slice(page["items"].as_array().unwrap());
            match &page["next"] {
                Value::Null => return items,
                Value::String(next) => from = format!("&from={}", in_url(next)),
                next => from = format!("&from={next}"),
            }
        }
    }

    #[track_caller]
    pub(crate) fn letters(&mut self) -> Vec<Value> {
        self.list("dead-letters?limit=1000")
    }

    /// The status of the first dispatcher, once its `field` has reached `count`.
    #[track_caller]
    pub(crate) fn status_at(&mut self, field: &str, count: u64) -> Value {
        let mut status = Value::Null;
        wait_until(|| {
            status = self.list("dispatchers?").remove(0);
            status[field].as_u64().unwrap() >= count
        });
        status
    }
}
