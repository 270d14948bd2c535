//! Just enough MQTT 3.1.1 and HTTP, spelled out in bytes so that it owes nothing to the codec.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use crate::process::PATIENCE;

pub(crate) const CONNACK: &[u8] = &[0x20, 2, 0, 0];
pub(crate) const PUBACK: &[u8] = &[0x40, 2, 0, 1];
pub(crate) const SUBACK: &[u8] = &[0x90, 3, 0, 1, 0];
pub(crate) const PINGREQ: &[u8] = &[0xC0, 0];
pub(crate) const PINGRESP: &[u8] = &[0xD0, 0];

/// With a clean session and no keep-alive.
pub(crate) fn connect(client_id: &str) -> Vec<u8> {
    packet(0x10, &[&string("MQTT"), &[4, 2, 0, 0], &string(client_id)])
}

/// At QoS 0.
pub(crate) fn subscribe(filter: &str) -> Vec<u8> {
    packet(0x82, &[&[0, 1], &string(filter), &[0]])
}

/// At QoS 0, which is also how a subscriber receives it.
pub(crate) fn publish(topic: &str, payload: &[u8]) -> Vec<u8> {
    packet(0x30, &[&string(topic), payload])
}

/// Retained and at QoS 1, so that its acknowledgement needs the disk.
pub(crate) fn retain(topic: &str, payload: &[u8]) -> Vec<u8> {
    packet(0x33, &[&string(topic), &[0, 1], payload])
}

/// A retained message as a new subscriber receives it.
pub(crate) fn retained(topic: &str, payload: &[u8]) -> Vec<u8> {
    packet(0x31, &[&string(topic), payload])
}

fn packet(first: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let (mut bytes, mut length) = (vec![first], body.len());
    while length >= 128 {
        bytes.push(length as u8 | 128);
        length >>= 7;
    }
    bytes.push(length as u8);
    [bytes, body].concat()
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

pub(crate) fn dial(address: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

pub(crate) fn get(address: SocketAddr, path: &str) -> String {
    let mut stream = dial(address);
    write!(stream, "GET {path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n").unwrap();
    std::io::read_to_string(stream).unwrap()
}

pub(crate) struct Client(pub(crate) TcpStream);

impl Client {
    #[track_caller]
    pub(crate) fn connect(address: SocketAddr, client_id: &str) -> Self {
        let mut client = Self(dial(address));
        client.exchange(&connect(client_id), CONNACK);
        client
    }

    pub(crate) fn send(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).unwrap();
    }

    #[track_caller]
    pub(crate) fn expect(&mut self, expected: &[u8]) {
        let mut received = vec![0; expected.len()];
        self.0.read_exact(&mut received).unwrap();
        assert!(received == expected, "received {:?}", &received[..received.len().min(64)]);
    }

    #[track_caller]
    pub(crate) fn exchange(&mut self, bytes: &[u8], expected: &[u8]) {
        self.send(bytes);
        self.expect(expected);
    }

    /// Checks that the server hangs up with nothing more to say.
    #[track_caller]
    pub(crate) fn expect_close(&mut self) {
        match self.0.read(&mut [0]) {
            Ok(count) => assert_eq!(count, 0),
            Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset),
        }
    }
}
