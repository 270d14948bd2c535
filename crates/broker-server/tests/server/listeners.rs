//! TCP and WebSocket listeners, with real sockets.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};

use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::{self, ClientRequestBuilder, Message, WebSocket};

use crate::packets::*;
use crate::process::{Folder, LOOPBACK, Process};

/// A server with a listener of each kind.
struct Both {
    server: Process,
    tcp: SocketAddr,
    ws: SocketAddr,
    _folder: Folder,
}

impl Both {
    fn start(settings: &str) -> Self {
        let folder = Folder::with("broker.toml", settings);
        let flags = format!("{LOOPBACK} --listen ws://127.0.0.1:0/mqtt --config broker.toml");
        let mut server = folder.start(&flags);
        let (tcp, ws) = (server.stderr.listening("tcp"), server.stderr.listening("ws"));
        Self { server, tcp, ws, _folder: folder }
    }

    fn upgrade(&self, path: &str) -> Result<Browser, String> {
        let url = format!("ws://{}{path}", self.ws).parse().unwrap();
        let request = ClientRequestBuilder::new(url).with_sub_protocol("mqtt");
        let upgraded = tungstenite::client(request, dial(self.ws));
        upgraded.map(|(socket, _)| Browser(socket)).map_err(|error| error.to_string())
    }

    fn browser(&self) -> Browser {
        let mut browser = self.upgrade("/mqtt").unwrap();
        browser.send(connect("browser"));
        browser.expect(CONNACK);
        browser
    }
}

struct Browser(WebSocket<TcpStream>);

impl Browser {
    fn send(&mut self, frame: Vec<u8>) {
        self.0.send(Message::binary(frame)).unwrap();
    }

    #[track_caller]
    fn expect(&mut self, expected: &[u8]) {
        let mut received = Vec::new();
        while received.len() < expected.len() {
            let Message::Binary(frame) = self.0.read().unwrap() else { panic!("not binary") };
            received.extend_from_slice(&frame);
        }
        assert!(received == expected, "received {:?}", &received[..received.len().min(64)]);
    }

    #[track_caller]
    fn expect_close(&mut self, code: CloseCode) {
        let message = self.0.read().unwrap();
        assert!(matches!(&message, Message::Close(Some(frame)) if frame.code == code), "{message}");
    }
}

#[test]
fn listeners_share_one_topic_tree() {
    let both = Both::start("");
    let (mut browser, mut ship) = (both.browser(), Client::connect(both.tcp, "ship"));
    browser.send(subscribe("position"));
    browser.expect(SUBACK);
    ship.exchange(&subscribe("orders"), SUBACK);

    ship.send(&publish("position", b"54N 3E"));
    browser.expect(&publish("position", b"54N 3E"));
    browser.send(publish("orders", b"return"));
    ship.expect(&publish("orders", b"return"));
}

#[test]
fn three_packets_in_one_frame_and_one_byte_a_frame_are_all_handled() {
    let both = Both::start("");
    let packets = [connect("browser"), subscribe("echo"), publish("echo", b"hello")].concat();
    for frame_bytes in [packets.len(), 1] {
        let mut browser = both.upgrade("/mqtt").unwrap();
        packets.chunks(frame_bytes).for_each(|frame| browser.send(frame.to_vec()));
        browser.expect(&[CONNACK, SUBACK, &publish("echo", b"hello")].concat());
    }
}

#[test]
fn a_packet_of_the_largest_size_passes_in_one_frame() {
    let both = Both::start("");
    let mut browser = both.browser();
    browser.send(subscribe("big"));
    browser.expect(SUBACK);

    let mut payload = Vec::from_iter(0..251).repeat((64 << 20) / 250);
    payload.truncate((64 << 20) - 2 - "big".len());
    let packet = publish("big", &payload);
    browser.send(packet.clone());
    browser.expect(&packet);
}

#[test]
fn a_frame_ends_with_a_packet() {
    let both = Both::start("");
    let (mut browser, mut ship) = (both.browser(), Client::connect(both.tcp, "ship"));
    let mut expected = vec![SUBACK.to_vec()];
    for number in 0..200 {
        let size = if number == 150 { 3 << 20 } else { 900 };
        let (topic, payload) = (format!("t/{number:03}"), vec![7; size]);
        ship.exchange(&retain(&topic, &payload), PUBACK);
        expected.push(retained(&topic, &payload));
    }
    browser.send(subscribe("#"));
    expected.reverse();
    while !expected.is_empty() {
        let mut rest = &browser.0.read().unwrap().into_data()[..];
        while !rest.is_empty() {
            rest = rest.strip_prefix(&expected.pop().unwrap()[..]).expect("a whole packet");
        }
    }
}

#[test]
fn a_bad_handshake_gets_400_or_426() {
    let both = Both::start("");
    let good = "GET /mqtt HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
                Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";
    for (request, status) in [
        (good.replace("Upgrade: websocket\r\n", "").into_bytes(), 426),
        (good.replace("Connection: Upgrade", "Connection: close").into(), 426),
        (good.replace("13", "8").into(), 426),
        (good.replace("AA==", "").into(), 400),
        (good.replace("HTTP/1.1", "HTTP/1.0").into(), 400),
        ((good.replace("GET", "POST") + &"body".repeat(3000)).into(), 400),
        (good.replace("localhost", &"a".repeat(100_000)).into(), 400),
        (connect("ship"), 400),
    ] {
        let mut socket = dial(both.ws);
        socket.write_all(&request).unwrap();
        let reply = std::io::read_to_string(socket).unwrap();
        assert!(reply.starts_with(&format!("HTTP/1.1 {status} ")), "{reply}");
        assert_eq!(reply.contains("sec-websocket-version: 13\r\n"), status == 426, "{reply}");
    }
}

#[test]
fn a_text_frame_closes_that_connection_alone_and_the_log_says_why() {
    let mut both = Both::start("");
    let (mut browser, mut ship) = (both.browser(), Client::connect(both.tcp, "ship"));
    browser.0.send(Message::text("hello")).unwrap();
    browser.expect_close(CloseCode::Unsupported);
    both.server.stderr.wait_for("WebSocket text frame");
    ship.exchange(PINGREQ, PINGRESP);
}

#[test]
fn a_close_frame_is_answered() {
    let both = Both::start("");
    let mut browser = both.browser();
    browser.0.close(None).unwrap();
    browser.expect_close(CloseCode::Normal);
}

#[test]
fn packets_that_come_with_the_close_frame_still_count() {
    let both = Both::start("");
    let (mut browser, mut ship) = (both.browser(), Client::connect(both.tcp, "ship"));
    ship.exchange(&subscribe("orders"), SUBACK);
    browser.0.write(Message::binary(publish("orders", b"return"))).unwrap();
    browser.0.close(None).unwrap();
    drop(browser);
    ship.expect(&publish("orders", b"return"));
}

#[test]
fn a_failed_handshake_is_logged_with_its_cause() {
    let mut both = Both::start("");
    assert!(both.upgrade("/other").err().unwrap().contains("404"));
    both.server.stderr.wait_for("no listener has path \"/other\"");
}

#[test]
fn silent_connections_are_closed_after_the_connect_timeout() {
    let mut both = Both::start("mqtt.connect_timeout = '50ms'");
    Client(dial(both.tcp)).expect_close();
    assert!(both.server.stderr.wait_for("wait for CONNECT").contains("connect_timeout has passed"));
    Client(dial(both.ws)).expect_close();
    assert!(both.server.stderr.wait_for("WebSocket").contains("connect_timeout has passed"));
}

#[test]
fn a_host_name_is_resolved() {
    let folder = Folder::new();
    let mut server = folder.start("--listen tcp://localhost:0 --no-http --memory");
    let address = server.stderr.listening("tcp");
    assert_eq!(address.ip().to_string(), "127.0.0.1");
    Client::connect(address, "ship");
}

#[test]
fn more_clients_fit_than_the_soft_limit_on_open_files_allows() {
    let folder = Folder::new();
    let mut server = Process::spawn(&mut folder.command_after("ulimit -Sn 64", LOOPBACK));
    let address = server.stderr.listening("tcp");
    let mut clients: Vec<_> =
        (0..100).map(|id| Client::connect(address, &id.to_string())).collect();
    clients.iter_mut().for_each(|client| client.exchange(PINGREQ, PINGRESP));
}
