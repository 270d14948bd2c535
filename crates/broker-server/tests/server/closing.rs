//! The ends of connections and of the process, and what the process does in between: nothing.

use std::collections::BTreeMap;
use std::net::{Shutdown, SocketAddr};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use broker_server::MemoryPersistence;
use mqtt_codec::QoS::{AtLeastOnce, AtMostOnce, ExactlyOnce};
use mqtt_codec::Version::{V3_1_1, V5};
use mqtt_codec::{Disconnect, Packet, ReasonCode};
use rustix::process::Signal;
use socket2::SockRef;

use crate::embedded::serve;
use crate::mqtt::{Event, ID, Login, Publication, VERSIONS};
use crate::process::{Folder, LOOPBACK};

fn testator(login: Login) -> Login {
    login.with_will(Publication::new("ship/will", "gone", AtLeastOnce))
}

#[test]
fn packets_sent_just_before_a_close_or_a_reset_still_count() {
    let (_broker, address) = serve(MemoryPersistence::new());
    let mut shore = Login::clean(V5, "shore").open(address).subscribed("ship/#", AtMostOnce);
    // The close has to fall between a read and a write of the broker, which is rare.
    for attempt in 0..2000 {
        let [says_goodbye, resets, waits_for_connack] = [1, 2, 4].map(|bit| attempt & bit != 0);
        let login = testator(Login::clean(V3_1_1, &format!("ship-{attempt}")));
        let mut ship = if waits_for_connack { login.open(address) } else { login.dial(address) };
        let messages = [AtMostOnce, AtLeastOnce, ExactlyOnce]
            .map(|qos| Publication::new("ship/log", format!("{attempt} {qos:?}"), qos));
        messages.iter().for_each(|message| ship.send(&message.packet()));
        if says_goodbye {
            ship.send(&Packet::Disconnect(Disconnect::default()));
        }
        SockRef::from(&ship.stream).set_linger(resets.then_some(Duration::ZERO)).unwrap();
        drop(ship);

        messages.iter().for_each(|message| assert_eq!(shore.receive().payload, message.payload));
        if !says_goodbye {
            assert_eq!(shore.receive().topic, "ship/will");
        }
    }
}

#[test]
fn a_long_burst_before_a_close_counts_in_full() {
    let (_broker, address) = serve(MemoryPersistence::new());
    let mut shore = Login::clean(V5, "shore").open(address).subscribed("ship/#", AtMostOnce);
    let mut ship = testator(Login::clean(V3_1_1, "ship")).open(address);
    let message = |number: u32| Publication::new("ship/log", format!("{number:0100}"), AtMostOnce);
    (0..20_000).for_each(|number| ship.queue(&message(number).packet()));
    ship.flush();
    drop(ship);
    (0..20_000).for_each(|number| assert_eq!(shore.receive(), message(number)));
    assert_eq!(shore.receive().topic, "ship/will");
}

#[test]
fn a_client_that_half_closes_still_gets_the_replies_that_wait_for_the_disk() {
    let folder = Folder::new();
    let mut server = folder.start(LOOPBACK);
    let address = server.stderr.listening("tcp");
    for version in VERSIONS {
        let mut ship = Login::persistent(version, &format!("{version}")).dial(address);
        ship.send(&Publication::new("ship/log", "", AtLeastOnce).packet());
        ship.stream.shutdown(Shutdown::Write).unwrap();
        ship.expect(Event::ConnAck { session_present: false });
        ship.expect(Event::PubAck(ID));
        ship.expect(Event::Closed);
    }
}

#[test]
fn a_clean_stop_tells_mqtt_5_publishes_no_will_and_repeats_nothing_acknowledged() {
    let folder = Folder::with("broker.toml", "mqtt.will_grace = '1h'");
    let flags = format!("{LOOPBACK} --config broker.toml");
    let mut server = folder.start(&flags);
    let address = server.stderr.listening("tcp");
    let readers = [
        (Login::persistent(V3_1_1, "old"), "ship/#"),
        (Login::persistent(V5, "new"), "ship/#"),
        (Login::persistent(V5, "member"), "$share/crew/ship/#"),
    ];
    let mut connections = readers
        .each_ref()
        .map(|(login, filter)| login.open(address).subscribed(filter, ExactlyOnce));
    let mut ship = testator(Login::clean(V5, "ship")).open(address);
    let _tender = testator(Login::persistent(V3_1_1, "tender")).open(address);
    for qos in [ExactlyOnce, AtLeastOnce].repeat(10) {
        ship.publish(&Publication::new("ship/log", "settled", qos));
        connections.iter_mut().for_each(|client| drop(client.receive()));
    }
    // The first reply follows the last PUBREL, and the second shows that its PUBCOMP has arrived.
    connections.iter_mut().for_each(|client| (0..2).for_each(|_| client.ping()));
    ship.publish(&Publication::new("ship/log", "unsettled", AtLeastOnce));
    connections.iter_mut().for_each(|client| assert!(matches!(client.next(), Event::Publish(_))));

    server.signal(Signal::TERM);
    for (mut connection, (login, _)) in connections.into_iter().zip(&readers) {
        if login.version == V5 {
            connection.expect(Event::Disconnect(ReasonCode::SERVER_SHUTTING_DOWN));
        }
        connection.expect(Event::Closed);
    }
    server.finish().succeeded();

    let mut server = folder.start(&flags);
    let address = server.stderr.listening("tcp");
    Login::clean(V5, "other").open(address).publish(&Publication::new(
        "ship/log",
        "new",
        AtLeastOnce,
    ));
    for (login, _) in readers {
        let mut connection = login.resume(address);
        let payloads = [connection.receive().payload, connection.receive().payload];
        assert_eq!(payloads, [&b"unsettled"[..], b"new"], "{}", login.client_id);
    }
}

#[test]
fn an_idle_broker_writes_nothing() {
    let folder = Folder::new();
    let mut server = folder.start(LOOPBACK);
    let address = server.stderr.listening("tcp");
    let shore = testator(Login::persistent(V5, "shore")).open(address);
    let mut shore = shore.subscribed("ship/log", AtLeastOnce).subscribed("$share/a/b", AtLeastOnce);
    Login::persistent(V5, "away").open(address).subscribed("#", AtLeastOnce).disconnect();
    let mut ship = Login::persistent(V3_1_1, "ship").open(address);
    ship.publish(&Publication::new("ship/log", "", AtLeastOnce));
    shore.receive();
    // Progress is written lazily. Once that is due, an acknowledgement shows that it is on disk.
    outwait_a_keep_alive(address);
    ship.publish(&Publication::new("unheard", "", AtLeastOnce));

    let before = files(&folder);
    ship.publish(&Publication::new("ship/log", "needs no disk", AtMostOnce));
    shore.receive();
    shore.ping();
    outwait_a_keep_alive(address);
    assert_eq!(files(&folder), before);
}

/// Lets 1.5 s pass on the broker's own clock, with a client that leaves no record.
fn outwait_a_keep_alive(address: SocketAddr) {
    let mut silent = Login { keep_alive_secs: 1, ..Login::clean(V5, "silent") }.open(address);
    silent.expect(Event::Disconnect(ReasonCode::KEEP_ALIVE_TIMEOUT));
}

fn files(folder: &Folder) -> BTreeMap<PathBuf, (u64, SystemTime)> {
    let paths = folder.path("data").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let describe = |path: PathBuf| {
        let metadata = path.metadata().unwrap();
        (path, (metadata.len(), metadata.modified().unwrap()))
    };
    paths.map(describe).collect()
}
