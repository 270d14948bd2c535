//! A bridge's in-process connection to the core.

use std::future::poll_fn;
use std::task::Poll;

use broker_core::Status;
use broker_core::access::{BridgeOptions, Login};
use broker_core::dispatch::bridge_client_id;
use broker_runtime::Error;
use broker_runtime::engine::{Engine, Link};
use bytes::BufMut;
use mqtt_codec::{
    Connect, FilterBuf, Packet, PacketId, Properties, PropertiesBuf, Property, ReasonCode,
    Subscribe, Unsubscribe, Version,
};

use super::forwarder::{ToCore, subscription_options};
use super::remote_session::record_settings;
use super::settings::Plan;

/// Stays open while the remote broker is unreachable, with a delivery window of zero.
pub(super) struct Local {
    link: Link,
    /// What the core has sent and the bridge has not read. A packet may come in pieces.
    pub(super) input: Input,
    /// PUBRELs from the core that came while there was no remote connection to forward them to.
    pub(super) releases: Vec<PacketId>,
    /// Whether `open` generated the client id for the remote broker.
    pub(super) has_new_id: bool,
}

impl Local {
    /// Resumes the bridge's session or starts one, and waits for its subscriptions to be durable.
    pub(super) async fn open(engine: &Engine, plan: &Plan) -> Result<Self, Error> {
        let (name, client_id) = (&plan.bridge.name, bridge_client_id(&plan.bridge.name));
        let random_id = format!("bridge{:016x}", crate::dispatcher::random_seed());
        let has_new_id = engine.queues(|queues| {
            record_settings(&mut queues.bridge(name), plan, &random_id) == random_id
        })?;

        let mut options = BridgeOptions::new(0);
        options.keeps_qos0 = plan.bridge.keep_qos0;
        let link = engine.link(None, Login::Bridge(options));
        let mut local = Self { link, input: Input::default(), releases: Vec::new(), has_new_id };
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

        // Replayed dead letters arrive on a topic named after the bridge's client id.
        let mut wanted = plan.mapping.local_filters.clone();
        wanted.push(client_id.parse().expect("a bridge's name has no wildcard"));
        let drained = engine.queues(|queues| queues.bridge(name).take_only(&wanted))?;
        let (packet_id, properties) = (PacketId::FIRST, Properties::EMPTY);
        if !drained.is_empty() {
            let filters = drained.iter().map(FilterBuf::as_filter).collect();
            let unsubscribe = Unsubscribe { packet_id, properties, filters };
            local.request(&Packet::Unsubscribe(unsubscribe)).await?;
        }
        let options = subscription_options(plan.bridge.qos, Version::V5);
        let filters = wanted.iter().map(|filter| (filter.as_filter(), options)).collect();
        local.request(&Packet::Subscribe(Subscribe { packet_id, properties, filters })).await?;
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
            let Some(reasons) = self.read_answer() else { continue };
            return match reasons.into_iter().find(|reason| reason.is_error()) {
                None => Ok(()),
                Some(ReasonCode::QUOTA_EXCEEDED) => Err(Error::Full),
                Some(reason) => Err(Error::refused(reason)),
            };
        }
        Err(Error::Stopped)
    }

    /// Saves any PUBRELs, and returns the reason codes of a CONNACK, SUBACK or UNSUBACK.
    fn read_answer(&mut self) -> Option<Vec<ReasonCode>> {
        let mut reasons = None;
        self.input.read(|packet| match packet {
            Packet::PubRel(ack) => self.releases.push(ack.packet_id),
            Packet::ConnAck(ack) => reasons = Some(vec![ack.reason]),
            Packet::SubAck(ack) | Packet::UnsubAck(ack) => reasons = Some(ack.reasons),
            _ => {}
        });
        reasons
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
    use mqtt_codec::{Ack, Delivery, Publish, Topic};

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
