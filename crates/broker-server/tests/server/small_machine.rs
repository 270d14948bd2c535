//! The real process with little memory, under loads that would each take more than it has.

use std::io::Write;
use std::net::SocketAddr;
use std::thread;

use mqtt_codec::QoS::{AtLeastOnce, AtMostOnce};
use mqtt_codec::Version::{V3_1_1, V5};
use mqtt_codec::{QoS, ReasonCode};

use crate::mqtt::{Connection, Event, Login, Publication};
use crate::process::{Folder, LOOPBACK, Process};
use crate::slow_client::anonymous_bytes;

const MIB: usize = 1 << 20;

/// With 256 MiB for its data, and default settings.
fn start_small(folder: &Folder) -> (Process, SocketAddr) {
    let mut server = Process::spawn(&mut folder.command_after("ulimit -d 262144", LOOPBACK));
    let address = server.stderr.listening("tcp");
    (server, address)
}

/// Its bytes depend on their place, so that a misplaced piece shows.
fn file(topic: usize, bytes: usize, qos: QoS) -> Publication {
    let period = Vec::from_iter((topic..topic + 251).map(|byte| byte as u8));
    let mut payload = period.repeat(bytes.div_ceil(period.len()));
    payload.truncate(bytes);
    Publication::new(&topic.to_string(), payload, qos)
}

fn device(index: usize) -> Login {
    Login::persistent(V3_1_1, &format!("device-{index}"))
}

/// Leaves `count` sessions that are each owed `messages` files, and has them all return at once.
fn return_to_backlogs(
    address: SocketAddr,
    count: usize,
    messages: usize,
    bytes: usize,
) -> Vec<Connection> {
    let mut publisher = Login::clean(V5, "publisher").open(address);
    for index in 0..count {
        device(index).open(address).subscribed(&index.to_string(), AtLeastOnce).disconnect();
        let file = file(index, bytes, AtLeastOnce);
        (0..messages).for_each(|_| publisher.publish(&file));
    }
    Vec::from_iter((0..count).map(|index| device(index).resume(address)))
}

#[test]
fn a_limit_on_address_space_leaves_room_for_a_large_message() {
    let folder = Folder::new();
    let mut server = Process::spawn(&mut folder.command_after("ulimit -v 262144", LOOPBACK));
    let mut devices = return_to_backlogs(server.stderr.listening("tcp"), 1, 1, 8 * MIB);
    assert!(devices[0].receive().payload == file(0, 8 * MIB, AtLeastOnce).payload);
    server.stop();
}

#[test]
fn stalled_subscribers_at_qos_0_do_not_exhaust_it() {
    let folder = Folder::new();
    let (server, address) = start_small(&folder);
    let stall = |index: usize| {
        Login::clean(V5, &index.to_string())
            .open(address)
            .subscribed(&index.to_string(), AtMostOnce)
    };
    let _stalled = Vec::from_iter((0..40).map(stall));
    let mut publisher = Login::clean(V5, "publisher").open(address);
    for index in 0..40 {
        let message = file(index, 10_000, AtMostOnce);
        (0..1200).for_each(|_| publisher.publish(&message));
    }
    publisher.ping();
    server.stop();
}

#[test]
fn uploads_that_it_cannot_hold_are_refused_and_those_that_it_can_are_stored() {
    let folder = Folder::new();
    let (server, address) = start_small(&folder);
    drop(device(0).open(address).subscribed("0", AtLeastOnce));
    let upload = |bytes: usize, name: usize| {
        let (mut uploader, mut packet) =
            (Login::clean(V5, &name.to_string()).open(address), Vec::new());
        file(0, bytes, AtLeastOnce).packet().encode(V5, &mut packet).unwrap();
        // The broker may hang up before it has all been written.
        let _ = uploader.stream.write_all(&packet);
        uploader.next()
    };
    let at_once = |bytes| {
        thread::scope(|scope| {
            [1, 2, 3]
                .map(|name| scope.spawn(move || upload(bytes, name)))
                .map(|thread| thread.join().unwrap())
        })
    };
    for outcome in at_once(60 * MIB) {
        assert!(
            matches!(outcome, Event::Disconnect(ReasonCode::PACKET_TOO_LARGE) | Event::Closed),
            "{outcome:?}"
        );
    }
    let stored =
        at_once(20 * MIB).iter().filter(|outcome| matches!(outcome, Event::PubAck(_))).count();
    assert!(stored > 0);
    let mut reader = device(0).resume(address);
    (0..stored).for_each(|_| assert_eq!(reader.receive().payload.len(), 20 * MIB));
    server.stop();
}

#[test]
fn sessions_that_all_return_to_a_backlog_at_once_all_get_it() {
    let folder = Folder::new();
    let (server, address) = start_small(&folder);
    for (index, mut device) in
        return_to_backlogs(address, 40, 40, 200 << 10).into_iter().enumerate()
    {
        let expected = file(index, 200 << 10, AtLeastOnce).payload;
        (0..40).for_each(|_| assert!(device.receive().payload == expected));
    }
    server.stop();
}

#[test]
fn large_files_wait_on_disk_for_readers_that_take_their_time() {
    let folder = Folder::with("broker.toml", "mqtt.max_total_pending_bytes = '32MiB'");
    let mut server = folder.start(&format!("{LOOPBACK} --config broker.toml"));
    let address = server.stderr.listening("tcp");
    let (devices, mut most_bytes) = (return_to_backlogs(address, 30, 1, 16 * MIB), 0);
    for (index, mut device) in devices.into_iter().enumerate() {
        assert!(device.receive().payload == file(index, 16 * MIB, AtLeastOnce).payload);
        most_bytes = anonymous_bytes(&server).max(most_bytes);
    }
    assert!(most_bytes < 100 * MIB, "{} MiB of heap, for files of 480 MiB", most_bytes / MIB);
    server.stop();
}
