//! A lane's in-process connection to the core.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use broker_core::Status;
use broker_core::access::{BridgeOptions, Login};
use broker_core::dispatch::{QueueError, bridge_client_id};
use broker_runtime::Error;
use broker_runtime::engine::{Engine, Link};
use bytes::BufMut;
use futures_util::future::try_join_all;
use mqtt_codec::{Connect, Packet, PacketId, PropertiesBuf, Property, ReasonCode, Version};

use super::forwarder::ToCore;
use super::remote::Caller;
use super::remote_session::record_settings;

/// Stays open while the remote broker is unreachable, with a delivery window of zero.
pub(super) struct Local {
    link: Link,
    /// What the core has sent and the bridge has not read. A packet may come in pieces.
    pub(super) input: Input,
    /// PUBRELs from the core that came while there was no remote connection to forward them to.
    pub(super) releases: Vec<PacketId>,
}

impl Local {
    /// Opens the session of a lane that has had its subscriptions in this run.
    pub(super) async fn open(engine: &Engine, lane: &Arc<Caller>) -> Result<Self, Error> {
        Ok(Self::open_all(engine, std::slice::from_ref(lane)).await?.remove(0))
    }

    /// Resumes the lanes' sessions or starts them, and waits for their subscriptions to be durable.
    pub(super) async fn open_all(
        engine: &Engine,
        lanes: &[Arc<Caller>],
    ) -> Result<Vec<Self>, Error> {
        let locals = try_join_all(lanes.iter().map(|lane| Self::connect(engine, lane))).await?;
        let intakes = Vec::from_iter(lanes.iter().map(|lane| lane.plan.intake()));
        match engine.queues(|queues| queues.set_intakes(&intakes).map(|()| queues.receipt()))? {
            Ok(receipt) => engine.durable(receipt).await.map(|()| locals),
            Err(QueueError::Full) => Err(Error::Full),
            Err(_) => Err(Error::Stopped),
        }
    }

    async fn connect(engine: &Engine, lane: &Caller) -> Result<Self, Error> {
        let (plan, client_id) = (&lane.plan, bridge_client_id(&lane.plan.key));
        engine.queues(|queues| {
            record_settings(&mut queues.bridge(&plan.key), plan, &lane.client_id)
        })?;
        let mut options = BridgeOptions::new(0);
        options.keeps_qos0 = plan.bridge.keep_qos0 || plan.lane.latest_only;
        let link = engine.link(None, Login::Bridge(options));
        let mut local = Self { link, input: Input::default(), releases: Vec::new() };
        let mut properties = PropertiesBuf::new();
        properties.push(Property::SessionExpiryInterval(u32::MAX)).expect("any number fits");
        let connect = Connect {
            version: Version::V5,
            bridge: false,
            clean_start: false,
            keep_alive_secs: 0,
            client_id: &client_id,
            will: None,
            username: None,
            password: None,
            properties: properties.as_properties(),
        };
        local.request(&Packet::Connect(Box::new(connect))).await?;
        Ok(local)
    }

    /// Writes `to_core` if the core is reading, and collects the core's output. Waits until either
    /// has happened, and returns whether the connection is still open. Cancel safe.
    pub(super) async fn exchange(&mut self, to_core: &mut ToCore) -> bool {
        poll_fn(|cx| {
            self.link.refresh(cx);
            let has_sent = !to_core.0.is_empty() && self.link.output.status == Status::Reading;
            if has_sent {
                self.link.receive(&std::mem::take(&mut to_core.0), cx);
            }
            match &mut self.link.output.transmit {
                Some(transmit) => self.input.0.put(transmit),
                None if self.link.output.status == Status::Closed => return Poll::Ready(false),
                None if !has_sent => return Poll::Pending,
                None => {}
            }
            Poll::Ready(true)
        })
        .await
    }

    pub(super) async fn close(&mut self, mut to_core: ToCore) {
        to_core.push(&Packet::Disconnect(Default::default()));
        while !to_core.0.is_empty() && self.exchange(&mut to_core).await {}
    }

    /// Reads from the core while the remote broker is unreachable, until the core closes. With a
    /// window of zero only QoS 0 messages come (if `keep_qos0` is off), and they are dropped.
    pub(super) async fn idle(&mut self) {
        while self.exchange(&mut ToCore::default()).await {
            self.read_answer();
        }
    }

    async fn request(&mut self, packet: &Packet<'_>) -> Result<(), Error> {
        let mut to_core = ToCore::default();
        to_core.push(packet);
        while self.exchange(&mut to_core).await {
            let Some(reason) = self.read_answer() else { continue };
            return match Some(reason).filter(|reason| reason.is_error()) {
                None => Ok(()),
                Some(ReasonCode::QUOTA_EXCEEDED) => Err(Error::Full),
                Some(reason) => Err(Error::refused(reason)),
            };
        }
        Err(Error::Stopped)
    }

    /// Saves any PUBRELs, and returns the reason code of a CONNACK.
    fn read_answer(&mut self) -> Option<ReasonCode> {
        let mut reason = None;
        self.input.read(|packet| match packet {
            Packet::PubRel(ack) => self.releases.push(ack.packet_id),
            Packet::ConnAck(ack) => reason = Some(ack.reason),
            _ => {}
        });
        reason
    }
}

/// A stream of MQTT 5 packets.
#[derive(Default)]
pub(super) struct Input(pub(super) Vec<u8>);

impl Input {
    pub(super) fn read(&mut self, mut handle: impl FnMut(Packet<'_>)) {
        let mut rest = &self.0[..];
        while let Some((packet, length)) =
            Packet::decode(rest, Version::V5, usize::MAX).expect("the core writes valid packets")
        {
            handle(packet);
            rest = &rest[length..];
        }
        // Copy only once a packet is consumed, so that a long one is not recopied for each piece.
        if rest.len() < self.0.len() {
            self.0 = rest.to_vec();
        }
    }
}

#[cfg(test)]
mod tests {
    use mqtt_codec::{Ack, Delivery, Properties, Publish, Topic};

    use super::*;

    #[test]
    fn packets_are_read_whole_however_the_core_divides_them() {
        let publish = Packet::Publish(Publish {
            topic: Topic::new("a").ok(),
            delivery: Delivery::AtLeastOnce(PacketId::FIRST),
            dup: false,
            retain: false,
            properties: Properties::EMPTY,
            payload: &[7; 300],
        });
        let sent = [publish.clone(), Packet::PubRel(Ack::new(PacketId::FIRST)), publish];
        let mut stream = ToCore::default();
        sent.iter().for_each(|packet| stream.push(packet));
        for piece_bytes in 1..=stream.0.len() {
            let (mut input, mut expected) = (Input::default(), sent.iter());
            for piece in stream.0.chunks(piece_bytes) {
                input.0.extend(piece);
                input.read(|packet| assert_eq!(Some(&packet), expected.next()));
            }
            assert!(expected.next().is_none() && input.0.is_empty(), "{piece_bytes}");
        }
    }
}
