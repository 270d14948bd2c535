//! Limits on connections, and the PROXY protocol, whose addresses they count.

use super::*;
use crate::packets::{CONNACK, Client, PINGREQ, PINGRESP, connect, dial, get};

fn through_proxy(site: &Site, source: &str, client_id: &str) -> Client {
    let mut client = Client(dial(site.address));
    let header = format!("PROXY TCP4 {source} 192.0.2.9 4000 1883\r\n");
    client.send(&[header.as_bytes(), &connect(client_id)].concat());
    client
}

#[test]
fn a_connection_past_the_limit_is_closed_until_another_leaves_or_the_limit_rises() {
    let mut site = Site::start(Folder::new(), &["mqtt.max_connections = 1\n", TCP]);
    let mut first = Client::connect(site.address, "first");
    Client(dial(site.address)).expect_close();
    site.server.stderr.wait_for("max_connections has been reached");
    first.exchange(PINGREQ, PINGRESP);

    first.0.shutdown(std::net::Shutdown::Write).unwrap();
    first.expect_close();
    let _second = get_in(site.address);
    site.edit("broker.toml", "= 1", "= 2");
    site.reload();
    Client::connect(site.address, "third");
}

/// Tries until there is room, which comes a moment after another client has seen its close.
fn get_in(address: SocketAddr) -> Connection {
    let deadline = std::time::Instant::now() + crate::process::PATIENCE;
    loop {
        let mut connection = Login::clean(Version::V5, "patient").dial(address);
        if connection.next() != Event::Closed {
            return connection;
        }
        assert!(std::time::Instant::now() < deadline, "no room was made");
    }
}

#[test]
fn behind_a_proxy_the_real_address_is_logged_and_limited() {
    let settings = ["mqtt.max_connections_per_address = 1\n", default::OPEN, default::BALANCED];
    let mut site = Site::start(Folder::new(), &settings);
    let _clients = ["192.0.2.1", "192.0.2.2"].map(|source| {
        let mut client = through_proxy(&site, source, source);
        client.expect(CONNACK);
        site.server.stderr.wait_for(&format!("connected peer={source}:4000"));
        client
    });
    through_proxy(&site, "192.0.2.1", "again").expect_close();
    assert!(site.server.stderr.wait_for("max_connections_per_address").contains("192.0.2.1"));

    Login::clean(Version::V5, "direct").dial(site.address).expect(Event::Closed);
    assert!(site.server.stderr.wait_for("PROXY header failed").contains("starts with none"));
}

#[test]
fn a_listener_that_asks_for_no_proxy_header_believes_none() {
    // Read as MQTT, the header begins a packet that never ends.
    let site = Site::start(Folder::new(), &["mqtt.connect_timeout = '500ms'\n", TCP]);
    through_proxy(&site, "192.0.2.1", "ship").expect_close();
}

#[test]
fn large_greetings_share_a_budget_that_ordinary_ones_and_later_packets_are_outside() {
    let mut site = Site::start(Folder::new(), &["mqtt.max_greeting_bytes = '30KiB'\n", TCP]);
    let with_will = |bytes| {
        let will = Publication::new("will", vec![0; bytes], QoS::AtMostOnce);
        Login::clean(Version::V5, &format!("ship-{bytes}")).with_will(will)
    };
    with_will(60 << 10).dial(site.address).expect(Event::Closed);
    site.server.stderr.wait_for("max_greeting_bytes has been reached");
    for bytes in [40 << 10, 41 << 10, 0] {
        let large = Publication::new("t", vec![0; 100 << 10], QoS::AtLeastOnce);
        with_will(bytes).open(site.address).publish(&large);
    }
}

#[test]
fn clients_that_take_every_descriptor_leave_the_store_a_reload_and_the_operator_theirs() {
    let folder = with_users(&["alice"]);
    folder.write("broker.toml", [PASSWORDS, "storage.segment_max_bytes = 4096\n", TCP].concat());
    let arguments = "--config broker.toml --http 127.0.0.1:0";
    let mut server = Process::spawn(&mut folder.command_after("ulimit -n 128", arguments));
    let (address, http) = (server.stderr.listening("tcp"), server.stderr.listening("http"));
    let mut site = Site { server, folder, address };
    let mut alice = site.connect("alice");

    let crowd = Vec::from_iter((0..128).map(|_| dial(address)));
    Client(dial(address)).expect_close();
    site.server.stderr.wait_for("the limit on open files has been reached");
    assert!(get(http, "/readyz").starts_with("HTTP/1.1 200"));
    let onlookers = Vec::from_iter((0..128).map(|_| dial(http)));
    Client(dial(http)).expect_close();

    // Each of these starts a segment.
    for number in 0..20 {
        alice.publish(
            &Publication::new(&format!("t/{number}"), [0; 5000], QoS::AtLeastOnce).retained(),
        );
    }
    site.reload();
    drop((crowd, onlookers));
    get_in(address);
    site.server.stop();
}
