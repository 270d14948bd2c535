//! A message's first byte is its number and its packet id. Packets are compared as short texts.

use std::time::{Duration, Instant};

use broker_core::Settings;
use broker_core::dispatch::{FarSession, Rejection};
use mqtt_client::{Error, SendError};
use mqtt_codec::{
    Ack, Delivery, Packet, PacketId, Properties, Property, Publish, QoS, ReasonCode, Topic, Version,
};

use crate::bridge::near::packets;
use crate::bridge::settings::Plan;
use crate::bridge::splice::{Ends, Greeting, Memory, Resumption, Splice};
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
}

pub(super) struct Link<'a> {
    pub(super) ends: Recorder,
    splice: Splice<'a>,
    status: BridgeStatus,
    now: Instant,
}

#[derive(Default)]
pub(super) struct Recorder {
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
    Resumption { far, receipts: Vec::new(), releases: Vec::new(), spare_ids: [id(254), id(255)] }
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
        }
    }

    pub(super) fn greet(&mut self, far: Greeting, resumption: Resumption) -> Link<'_> {
        let (now, (ends, status)) = (Instant::now(), Default::default());
        let splice = Splice::new(&self.plan, &self.own, &mut self.memory, far, resumption, now);
        let mut link = Link { ends, splice, status, now };
        link.pump();
        link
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
        let to_core = std::mem::take(self.splice.for_core());
        (std::mem::take(&mut self.ends.sent), packets(&to_core.0).map(|own| brief(&own)).collect())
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

    fn pump(&mut self) -> &mut Self {
        self.splice.pump(&mut self.ends, self.now);
        self
    }
}

impl Recorder {
    /// Its QoS, retain flag and expiry.
    pub(super) fn last_publish(&self) -> (QoS, bool, Option<u32>) {
        self.last_publish.unwrap()
    }
}

impl Ends for Recorder {
    fn send(&mut self, packet: &Packet<'_>) -> Result<(), SendError> {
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

    fn record(&mut self, far: &FarSession) {
        self.recorded = Some(far.clone());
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
        other => panic!("a bridge does not send {other}"),
    };
    format!("{} {detail}", packet.name())
}
