//! A client that stops reading, and what it costs the real process and the other clients.

use std::fs;

use mqtt_codec::QoS::{self, AtLeastOnce, AtMostOnce};
use mqtt_codec::Version::{V3_1_1, V5};
use mqtt_codec::{Packet, PacketId};

use crate::mqtt::{Connection, Event, Login, Publication};
use crate::process::{Folder, LOOPBACK, Process};

const MIB: usize = 1 << 20;
const PAYLOAD_BYTES: usize = 32 << 10;
/// Messages in flight at a time. They fit within the bound, so a client that reads loses none.
const BURST: usize = 16;

struct Flood {
    server: Process,
    qos: QoS,
    messages: usize,
    publisher: Connection,
    reader: Connection,
    stalled: Connection,
    baseline_bytes: usize,
    _folder: Folder,
}

impl Flood {
    /// Publishes `total_bytes` past `stalled`, while another subscriber gets each burst before the
    /// next is sent, and the process grows by less than `bound_bytes`.
    fn run(stalled: &Login, qos: QoS, total_bytes: usize, bound_bytes: usize) -> Self {
        let folder = Folder::with("broker.toml", "mqtt.max_pending_bytes = '1MiB'");
        let mut server = folder.start(&format!("{LOOPBACK} --config broker.toml"));
        let address = server.stderr.listening("tcp");
        let mut flood = Self {
            publisher: Login::clean(V5, "publisher").open(address),
            reader: Login::clean(V5, "reader").open(address).subscribed("flood", qos),
            stalled: stalled.open(address).subscribed("#", qos),
            baseline_bytes: anonymous_bytes(&server),
            messages: total_bytes / PAYLOAD_BYTES,
            server,
            qos,
            _folder: folder,
        };
        for first in (0..flood.messages).step_by(BURST) {
            let burst: Vec<_> =
                (first..first + BURST).map(|number| flood.message(number)).collect();
            burst.iter().for_each(|message| flood.publisher.send(&message.packet()));
            for message in burst {
                assert!(flood.reader.receive().payload == message.payload);
                if qos == AtLeastOnce {
                    flood.publisher.expect(Event::PubAck(message.id));
                }
            }
            flood.check_memory(bound_bytes);
        }
        flood
    }

    fn message(&self, number: usize) -> Publication {
        let payload = (number as u32).to_be_bytes().repeat(PAYLOAD_BYTES / 4);
        let id = PacketId::new((number % BURST) as u16 + 1).unwrap();
        Publication { id, ..Publication::new("flood", payload, self.qos) }
    }

    #[track_caller]
    fn check_memory(&self, bound_bytes: usize) {
        let growth = anonymous_bytes(&self.server).saturating_sub(self.baseline_bytes);
        assert!(growth < bound_bytes, "the process grew by {} MiB", growth / MIB);
    }

    fn drain(mut self, bound_bytes: usize) {
        for number in 0..self.messages {
            let received = self.stalled.receive();
            assert!(received.payload == self.message(number).payload, "message {number}");
            if number % BURST == 0 {
                self.check_memory(bound_bytes);
            }
        }
        self.stalled.ping();
    }
}

/// Resident memory that no file backs, which leaves out the mapped log.
pub(crate) fn anonymous_bytes(server: &Process) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", server.pid().as_raw_pid())).unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"));
    kib.unwrap().trim().parse::<usize>().unwrap() << 10
}

#[test]
fn at_qos_0_the_excess_is_dropped_and_logged_and_a_reply_still_gets_through() {
    let mut flood = Flood::run(&Login::clean(V3_1_1, "stalled"), AtMostOnce, 256 * MIB, 8 * MIB);
    assert!(flood.server.stderr.wait_for("reads too slowly").contains("stalled"));

    flood.stalled.queue_unsubscribe("#");
    flood.stalled.flush();
    let mut numbers = Vec::new();
    loop {
        match flood.stalled.next() {
            Event::Publish(message) => numbers.push(*message.payload.first_chunk::<4>().unwrap()),
            event => break assert_eq!(event, Event::UnsubAck),
        }
    }
    assert!(numbers.is_sorted_by(|a, b| a < b));
    assert!((MIB / PAYLOAD_BYTES..flood.messages).contains(&numbers.len()), "{}", numbers.len());

    flood.stalled.send(&Packet::Disconnect(Default::default()));
    let dropped = flood.messages - numbers.len();
    flood.server.stderr.wait_for(&format!("dropped={dropped} "));
}

#[test]
fn at_qos_1_a_persistent_session_costs_disk_and_then_gets_everything() {
    let bound_bytes = 16 * MIB;
    Flood::run(&Login::persistent(V5, "stalled"), AtLeastOnce, 192 * MIB, bound_bytes)
        .drain(bound_bytes);
}

#[test]
fn at_qos_1_a_clean_session_costs_disk_and_then_gets_everything() {
    // Nothing waits for the disk here, so up to 16 MiB may be on its way there, in two buffers.
    let bound_bytes = 48 * MIB;
    Flood::run(&Login::clean(V3_1_1, "stalled"), AtLeastOnce, 256 * MIB, bound_bytes)
        .drain(bound_bytes);
}

#[test]
fn it_does_not_hold_up_a_stop() {
    let flood = Flood::run(&Login::clean(V5, "stalled"), AtMostOnce, 32 * MIB, 8 * MIB);
    flood.server.stop();
}
