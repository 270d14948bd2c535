//! A message's first byte is its number and its packet id. Packets are compared as short texts.
//!
//! Markers and the ids that are released ahead are answered by the rig, and left out of the texts.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use broker_core::Settings;
use broker_core::dispatch::{FarSession, Markers, Rejection};
use mqtt_client::{Error, SendError};
use mqtt_codec::{
    Ack, Delivery, Packet, PacketId, Properties, Property, Publish, QoS, ReasonCode, SubAck, Topic,
    Version,
};
use segment_store::Offset;

use crate::bridge::near::Input;
use crate::bridge::settings::Plan;
use crate::bridge::splice::{Commit, Ends, Greeting, Memory, NoLetter, Resumption, Splice};
use crate::bridge::{Bridge, BridgeStatus};

pub(super) const V5: Greeting = Greeting {
    version: Version::V5,
    has_session: true,
    is_unbroken: true,
    echoes: false,
    is_compressed: false,
    receive_maximum: u16::MAX,
    max_qos: QoS::ExactlyOnce,
    retains: true,
};
pub(super) const V3: Greeting = Greeting { version: Version::V3_1_1, ..V5 };

pub(super) struct Rig {
    pub(super) own: Settings,
    plan: Plan,
    memory: Memory,
    pub(super) world: World,
}

/// What outlasts a connection, on the local disk and in the remote session.
#[derive(Default, Clone)]
pub(super) struct World {
    pub(super) markers: Markers,
    pub(super) subscriptions: BTreeSet<String>,
    /// Whether the answers about markers are lost.
    pub(super) loses_answers: bool,
    /// What the remote broker says to every filter, in place of the truth.
    pub(super) reason: Option<ReasonCode>,
}

pub(super) struct Link<'a> {
    pub(super) ends: Recorder<'a>,
    splice: Splice<'a>,
    status: BridgeStatus,
    now: Instant,
}

pub(super) struct Recorder<'a> {
    pub(super) world: &'a mut World,
    answers: VecDeque<Packet<'static>>,
    /// The ids above 255 that have been released, and whether those go unanswered.
    pub(super) released_ahead: Vec<u16>,
    pub(super) loses_pubcomps: bool,
    commits: usize,
    /// How many commits have been made. With none, all have.
    pub(super) committed: Option<usize>,
    /// Each one's number and cause.
    pub(super) incoming_letters: Vec<(u8, String)>,
    sent: Vec<String>,
    last_publish: Option<(QoS, bool, Option<u32>)>,
    pub(super) window: u16,
    pub(super) recorded: Option<FarSession>,
    /// Each one's number and attempts.
    pub(super) letters: Vec<(u8, u32)>,
    pub(super) too_large: Option<u8>,
    pub(super) is_full: bool,
}

pub(super) fn id(number: u8) -> PacketId {
    PacketId::new(number.into()).unwrap()
}

pub(super) fn ack(number: u8) -> Ack<'static> {
    Ack::new(id(number))
}

pub(super) fn publish<'a>(topic: &'a str, qos: QoS, payload: &'a [u8]) -> Publish<'a> {
    let delivery =
        if qos == QoS::ExactlyOnce { Delivery::ExactlyOnce } else { Delivery::AtLeastOnce };
    let (topic, delivery) = (Topic::new(topic).ok(), delivery(id(payload[0])));
    Publish { topic, delivery, dup: false, retain: false, properties: Properties::EMPTY, payload }
}

pub(super) fn resumption() -> Resumption {
    let mut far = FarSession::default();
    far.has_own_ids = true;
    Resumption {
        far,
        markers: Markers::default(),
        prefixes: Default::default(),
        receipts: Vec::new(),
        releases: Vec::new(),
        deliveries: Vec::new(),
        next_sequence: 1023,
        log_end: Offset::ZERO,
    }
}

impl Rig {
    pub(super) fn new(change: impl FnOnce(&mut Bridge)) -> Self {
        let mut bridge = Bridge::new("shore", "tcp://shore");
        (bridge.outbound, bridge.inbound) = (vec!["#".into()], vec!["in/#".into()]);
        change(&mut bridge);
        Self {
            own: Settings::default(),
            plan: bridge.plan().unwrap(),
            memory: Memory::new(&bridge),
            world: World::default(),
        }
    }

    pub(super) fn greet(&mut self, far: Greeting, resumption: Resumption) -> Link<'_> {
        let (now, status) = (Instant::now(), BridgeStatus::default());
        let resumption = Resumption { markers: self.world.markers.clone(), ..resumption };
        let ends = Recorder::new(&mut self.world);
        let splice = Splice::new(&self.plan, &self.own, &mut self.memory, far, resumption, now);
        let mut link = Link { ends, splice, status, now };
        link.pump();
        link
    }

    /// Forgets all that is not on disk.
    pub(super) fn restart(&mut self) {
        self.memory = Memory::new(&self.plan.bridge);
    }

    /// As [`Self::greet`], past the SUBSCRIBE.
    pub(super) fn connect(&mut self, far: Greeting, resumption: Resumption) -> Link<'_> {
        let mut link = self.greet(far, resumption);
        link.take();
        link
    }
}

impl Link<'_> {
    pub(super) fn deliver(&mut self, qos: QoS, numbers: impl IntoIterator<Item = u8>) -> &mut Self {
        for number in numbers {
            self.splice.handle_core(&Packet::Publish(publish("a", qos, &[number])), self.now);
        }
        self.pump()
    }

    pub(super) fn core(&mut self, packet: Packet<'_>) -> &mut Self {
        self.splice.handle_core(&packet, self.now);
        self.pump()
    }

    pub(super) fn far(&mut self, packet: Packet<'_>) -> &mut Self {
        self.splice.handle_far(&packet, self.now);
        self.pump()
    }

    pub(super) fn refuse(&mut self, number: u8, reason: ReasonCode) -> &mut Self {
        self.far(Packet::PubAck(Ack { reason, ..ack(number) }))
    }

    pub(super) fn confirmed(&mut self) -> &mut Self {
        self.splice.handle_confirmed(self.now);
        self.pump()
    }

    pub(super) fn end(&mut self, cause: &Error, after: Duration) {
        self.splice.handle_end(cause, &mut self.ends, self.now + after);
    }

    pub(super) fn has_room(&self) -> bool {
        self.splice.has_room()
    }

    pub(super) fn pass(&mut self, time: Duration) -> &mut Self {
        self.now += time;
        self.pump()
    }

    /// Until the deadline, which there must be.
    #[track_caller]
    pub(super) fn wait(&mut self) -> &mut Self {
        self.pass(self.splice.deadline().unwrap() - self.now)
    }

    pub(super) fn now(&self) -> Instant {
        self.now
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.splice.deadline().is_some()
    }

    /// What has gone to the far end and to the core since the last call.
    pub(super) fn take(&mut self) -> (Vec<String>, Vec<String>) {
        let mut to_core = Vec::new();
        Input(std::mem::take(self.splice.for_core()).0).read(|packet| to_core.push(brief(&packet)));
        (std::mem::take(&mut self.ends.sent), to_core)
    }

    #[track_caller]
    pub(super) fn expect(&mut self, to_far: &[&str], to_core: &[&str]) {
        let (far, core) = self.take();
        assert_eq!(far, to_far, "to the far end");
        assert_eq!(core, to_core, "to the core");
    }

    pub(super) fn status(&mut self) -> BridgeStatus {
        self.splice.report(&mut self.status);
        self.status.clone()
    }

    pub(super) fn pump(&mut self) -> &mut Self {
        self.splice.pump(&mut self.ends, self.now);
        while let Some(answer) = self.ends.answers.pop_front() {
            self.splice.handle_far(&answer, self.now);
            self.splice.pump(&mut self.ends, self.now);
        }
        self
    }
}

impl<'a> Recorder<'a> {
    fn new(world: &'a mut World) -> Self {
        Self {
            world,
            answers: VecDeque::new(),
            released_ahead: Vec::new(),
            loses_pubcomps: false,
            commits: 0,
            committed: None,
            incoming_letters: Vec::new(),
            sent: Vec::new(),
            last_publish: None,
            window: 0,
            recorded: None,
            letters: Vec::new(),
            too_large: None,
            is_full: false,
        }
    }

    /// From now on, commits wait for the test.
    pub(super) fn hold_commits(&mut self) {
        self.committed = Some(self.commits);
    }

    /// Returns whether the packet is one that the rig answers.
    fn answer(&mut self, packet: &Packet<'_>) -> bool {
        let World { subscriptions, loses_answers, reason, .. } = self.world;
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

    /// Its QoS, retain flag and expiry.
    pub(super) fn last_publish(&self) -> (QoS, bool, Option<u32>) {
        self.last_publish.unwrap()
    }
}

impl Ends for Recorder<'_> {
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

    fn confirm(&mut self) {
        self.sent.push("PINGREQ".into());
    }

    fn set_window(&mut self, window: u16) {
        self.window = window;
    }

    fn spare_ids(&mut self) -> [PacketId; 4] {
        [255, 254, 253, 252].map(id)
    }

    fn record(&mut self, far: &FarSession, markers: &Markers) {
        (self.recorded, self.world.markers) = (Some(far.clone()), markers.clone());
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

    fn set_aside_incoming(&mut self, rejection: Rejection<'_>) -> Result<(), NoLetter> {
        if self.is_full {
            return Err(NoLetter::NoRoomYet);
        }
        self.incoming_letters.push((rejection.payload[0], rejection.cause.into()));
        Ok(())
    }

    fn set_aside(&mut self, rejection: Rejection<'_>, _: Option<PacketId>) -> bool {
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
