//! A test rig for the forwarder. A message's first byte is its number and its packet id, and
//! packets are compared as short texts, such as `PUBACK 1`.
//!
//! The rig answers marker requests and PUBRELs for stale ids itself, and does not list them.

mod continuity;
mod forwarding;
mod hangups;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use broker_core::dispatch::{Markers, Rejection, RemoteSession};
use mqtt_client::{Error, SendError};
use mqtt_codec::QoS::{AtLeastOnce, ExactlyOnce};
use mqtt_codec::{Ack, Delivery, FilterBuf, PacketId, Property, ReasonCode, SubAck};
use segment_store::Offset;

use super::*;
use crate::bridge::Bridge;
use crate::bridge::local::Input;

const V5: Negotiated = Negotiated {
    version: Version::V5,
    has_session: true,
    is_unbroken: true,
    echoes: false,
    is_compressed: false,
    is_trunk: false,
    receive_maximum: u16::MAX,
    max_qos: ExactlyOnce,
    retains: true,
    session_expiry_secs: None,
};
const V3: Negotiated = Negotiated { version: Version::V3_1_1, ..V5 };

struct Rig {
    settings: Settings,
    plan: Plan,
    run: RunState,
    io: Recorder,
}

/// What outlasts a connection, on the local disk and in the remote session.
#[derive(Default, Clone)]
struct World {
    markers: Markers,
    subscriptions: BTreeSet<String>,
    /// Whether the answers about markers are lost.
    loses_answers: bool,
    /// If set, the remote broker gives this reason code for every marker.
    reason: Option<ReasonCode>,
}

struct Link<'a> {
    io: &'a mut Recorder,
    forwarder: Forwarder<'a>,
    status: BridgeStatus,
    now: Instant,
}

#[derive(Default)]
struct Recorder {
    world: World,
    answers: VecDeque<Packet<'static>>,
    /// The stale ids that have been released. The rig treats any id above 255 as stale.
    released_ahead: Vec<u16>,
    loses_pubcomps: bool,
    commits: usize,
    /// How many commits are durable. None means all of them.
    committed: Option<usize>,
    /// The number and cause of each incoming dead letter.
    incoming_letters: Vec<(u8, String)>,
    sent: Vec<String>,
    /// The QoS, retain flag and expiry of the last PUBLISH sent.
    last_publish: Option<(QoS, bool, Option<u32>)>,
    window: u16,
    recorded: Option<RemoteSession>,
    /// The number and attempts of each outgoing dead letter.
    letters: Vec<(u8, u32)>,
    too_large: Option<u8>,
    is_full: bool,
}

fn id(number: u8) -> PacketId {
    PacketId::new(number.into()).unwrap()
}

fn ack(number: u8) -> Ack<'static> {
    Ack::new(id(number))
}

fn puback(number: u8) -> Packet<'static> {
    Packet::PubAck(ack(number))
}

fn pubrec(number: u8) -> Packet<'static> {
    Packet::PubRec(ack(number))
}

fn pubrel(number: u8) -> Packet<'static> {
    Packet::PubRel(ack(number))
}

fn pubcomp(number: u8) -> Packet<'static> {
    Packet::PubComp(ack(number))
}

fn qos1<'a>(topic: &'a str, payload: &'a [u8]) -> Publish<'a> {
    publish(topic, AtLeastOnce, payload)
}

fn qos2<'a>(topic: &'a str, payload: &'a [u8]) -> Publish<'a> {
    publish(topic, ExactlyOnce, payload)
}

fn publish<'a>(topic: &'a str, qos: QoS, payload: &'a [u8]) -> Publish<'a> {
    let delivery = if qos == ExactlyOnce { Delivery::ExactlyOnce } else { Delivery::AtLeastOnce };
    let (topic, delivery) = (Topic::new(topic).ok(), delivery(id(payload[0])));
    Publish { topic, delivery, dup: false, retain: false, properties: Properties::EMPTY, payload }
}

fn stored_state() -> StoredState {
    let mut stored = StoredState { next_sequence: 1023, ..StoredState::default() };
    stored.session.has_own_ids = true;
    stored
}

fn connect(remote: Negotiated) -> Link<'static> {
    Box::leak(Box::new(Rig::new(|_| {}))).connect(remote)
}

impl Rig {
    fn new(change: impl FnOnce(&mut Bridge)) -> Self {
        let mut bridge = Bridge::new("shore", "tcp://shore");
        (bridge.outbound, bridge.inbound) = (vec!["#".into()], vec!["in/#".into()]);
        change(&mut bridge);
        let (settings, io) = Default::default();
        // Most tests leave the SUBSCRIBE unanswered, which must not be taken for a lack of QoS 2.
        let run = RunState { has_qos2: Some(true), ..RunState::default() };
        Self { plan: bridge.plan(&[]).unwrap().0.pop().unwrap(), settings, run, io }
    }

    fn open(&mut self, remote: Negotiated, stored: StoredState) -> Link<'_> {
        let (now, status) = (Instant::now(), BridgeStatus::default());
        let stored = StoredState { markers: self.io.world.markers.clone(), ..stored };
        self.io = Recorder { world: self.io.world.clone(), ..Recorder::default() };
        let forwarder =
            Forwarder::new(&self.plan, &self.settings, &mut self.run, remote, stored, now);
        let mut link = Link { io: &mut self.io, forwarder, status, now };
        link.pump();
        link
    }

    /// Forgets all that is not on disk.
    fn restart(&mut self) {
        self.run = RunState { has_qos2: Some(true), ..RunState::default() };
    }

    /// As [`Self::open`], but discards the packets sent so far, such as the SUBSCRIBE.
    fn resume(&mut self, remote: Negotiated, stored: StoredState) -> Link<'_> {
        let mut link = self.open(remote, stored);
        link.take();
        link
    }

    fn connect(&mut self, remote: Negotiated) -> Link<'_> {
        self.resume(remote, stored_state())
    }
}

impl Link<'_> {
    fn deliver(&mut self, qos: QoS, numbers: impl IntoIterator<Item = u8>) -> &mut Self {
        for number in numbers {
            self.forwarder.handle_core(&Packet::Publish(publish("a", qos, &[number])), self.now);
        }
        self.pump()
    }

    fn core(&mut self, packet: Packet<'_>) -> &mut Self {
        self.forwarder.handle_core(&packet, self.now);
        self.pump()
    }

    fn remote(&mut self, packet: Packet<'_>) -> &mut Self {
        self.forwarder.handle_remote(&packet, self.now);
        self.pump()
    }

    fn outgoing(&mut self, publish: Publish<'_>) -> &mut Self {
        self.core(Packet::Publish(publish))
    }

    fn incoming(&mut self, publish: Publish<'_>) -> &mut Self {
        self.remote(Packet::Publish(publish))
    }

    fn refuse(&mut self, number: u8, reason: ReasonCode) -> &mut Self {
        self.remote(Packet::PubAck(Ack { reason, ..ack(number) }))
    }

    fn pingresp(&mut self) -> &mut Self {
        self.forwarder.handle_pingresp(self.now);
        self.pump()
    }

    fn end(&mut self, cause: &Error, after: Duration) {
        self.forwarder.handle_end(cause, self.io, self.now + after);
    }

    fn pass(&mut self, time: Duration) -> &mut Self {
        self.now += time;
        self.pump()
    }

    /// Advances the clock to the forwarder's deadline, which it must have.
    #[track_caller]
    fn wait(&mut self) -> &mut Self {
        self.pass(self.forwarder.deadline().unwrap() - self.now)
    }

    fn is_waiting(&self) -> bool {
        self.forwarder.deadline().is_some()
    }

    /// What has gone to the remote broker and to the core since the last call.
    fn take(&mut self) -> (Vec<String>, Vec<String>) {
        let mut to_core = Vec::new();
        Input(std::mem::take(self.forwarder.for_core()).0)
            .read(|packet| to_core.push(brief(&packet)));
        (std::mem::take(&mut self.io.sent), to_core)
    }

    #[track_caller]
    fn expect(&mut self, to_remote: &[&str], to_core: &[&str]) {
        let (remote, core) = self.take();
        assert_eq!(remote, to_remote, "to the remote broker");
        assert_eq!(core, to_core, "to the core");
    }

    fn status(&mut self) -> BridgeStatus {
        self.forwarder.report(&mut self.status);
        self.status.clone()
    }

    fn pump(&mut self) -> &mut Self {
        self.forwarder.pump(self.io, self.now);
        while let Some(answer) = self.io.answers.pop_front() {
            self.forwarder.handle_remote(&answer, self.now);
            self.forwarder.pump(self.io, self.now);
        }
        self
    }
}

impl Recorder {
    /// From now on, commits wait for the test.
    fn hold_commits(&mut self) {
        self.committed = Some(self.commits);
    }

    /// Returns whether the packet is one that the rig answers.
    fn answer(&mut self, packet: &Packet<'_>) -> bool {
        let World { subscriptions, loses_answers, reason, .. } = &mut self.world;
        let (packet_id, filters, is_subscribe) = match packet {
            Packet::PubRel(ack) if ack.packet_id.get() > 255 => {
                self.released_ahead.push(ack.packet_id.get());
                let answer = Packet::PubComp(Ack::new(ack.packet_id));
                self.answers.extend((!self.loses_pubcomps).then_some(answer));
                return true;
            }
            Packet::Subscribe(request) => {
                (request.packet_id, request.filters.iter().map(|pair| pair.0).collect(), true)
            }
            Packet::Unsubscribe(request) => (request.packet_id, request.filters.clone(), false),
            _ => return false,
        };
        if !filters[0].as_str().starts_with("_holdfast/") {
            return false;
        }
        let reasons = Vec::from_iter(filters.iter().map(|filter| match *reason {
            Some(reason) => reason,
            None if is_subscribe => {
                subscriptions.insert(filter.as_str().into());
                ReasonCode::SUCCESS
            }
            None if subscriptions.remove(filter.as_str()) => ReasonCode::SUCCESS,
            None => ReasonCode::NO_SUBSCRIPTION_EXISTED,
        }));
        let ack = SubAck { packet_id, properties: Properties::EMPTY, reasons };
        let answer = if is_subscribe { Packet::SubAck(ack) } else { Packet::UnsubAck(ack) };
        self.answers.extend((!*loses_answers).then_some(answer));
        true
    }
}

impl Io for Recorder {
    fn send(&mut self, packet: &Packet<'_>) -> Result<(), SendError> {
        if self.answer(packet) {
            return Ok(());
        }
        if let Packet::Publish(publish) = packet {
            if self.too_large == Some(publish.payload[0]) {
                return Err(SendError::TooLarge { bytes: 2, limit_bytes: 1 });
            }
            let expiry = publish.properties.iter().find_map(|property| match property {
                Property::MessageExpiryInterval(secs) => Some(secs),
                _ => None,
            });
            self.last_publish = Some((publish.delivery.qos(), publish.retain, expiry));
        }
        self.sent.push(brief(packet));
        Ok(())
    }

    fn ping(&mut self) {
        self.sent.push("PINGREQ".into());
    }

    fn set_window(&mut self, window: u16) {
        self.window = window;
    }

    fn spare_ids(&mut self) -> [PacketId; SPARE_IDS] {
        std::array::from_fn(|back| id(255 - back as u8))
    }

    fn admit(&mut self, _: usize, _: usize) -> Admission {
        Admission::Now
    }

    fn note_sent(&mut self, _: usize, _: Instant) {}

    fn note_in_flight(&mut self, _: usize, _: Instant) {}

    fn cede(&mut self, _: &[FilterBuf]) {}

    fn record(&mut self, remote: &RemoteSession, markers: &Markers) {
        (self.recorded, self.world.markers) = (Some(remote.clone()), markers.clone());
    }

    fn commit(&mut self) -> Commit {
        self.commits += 1;
        Commit(self.commits)
    }

    fn is_committed(&self, commit: Commit) -> bool {
        self.committed.is_none_or(|committed| commit.0 <= committed)
    }

    fn count_stored_before(&mut self, _: &[PacketId], _: Offset) -> usize {
        0
    }

    fn dead_letter_incoming(&mut self, rejection: Rejection<'_>) -> Result<(), LetterError> {
        if self.is_full {
            return Err(LetterError::NoRoomYet);
        }
        self.incoming_letters.push((rejection.payload[0], rejection.cause.into()));
        Ok(())
    }

    fn dead_letter(&mut self, rejection: Rejection<'_>, _: Option<PacketId>) -> bool {
        self.letters.extend((!self.is_full).then_some((rejection.payload[0], rejection.attempts)));
        !self.is_full
    }
}

fn brief(packet: &Packet<'_>) -> String {
    let detail = match packet {
        Packet::Publish(publish) => publish.payload[0].to_string(),
        Packet::PubAck(ack) | Packet::PubRec(ack) | Packet::PubRel(ack) | Packet::PubComp(ack) => {
            ack.packet_id.to_string()
        }
        Packet::Subscribe(request) => request.filters[0].0.as_str().into(),
        Packet::Unsubscribe(request) => request.filters[0].as_str().into(),
        other => panic!("a bridge does not send {other}"),
    };
    format!("{} {detail}", packet.name())
}
