//! A bridge's connection to the core.

use std::future::poll_fn;
use std::task::Poll;

use broker_core::Status;
use broker_core::access::{BridgeTerms, Login};
use broker_core::dispatch::{BridgeSession, FarSession, bridge_client_id};
use broker_runtime::Error;
use broker_runtime::engine::{Engine, Link};
use bytes::BufMut;
use mqtt_codec::{
    Connect, FilterBuf, Packet, PacketId, Properties, PropertiesBuf, Property, ReasonCode,
    Subscribe, Unsubscribe, Version,
};

use super::settings::{Plan, without_query};
use super::splice::{ToCore, disown, subscription_options};

/// How many of its latest prefixes a bridge remembers on each side.
const MAX_PREFIXES: usize = 8;

/// It is open while the link is down too, with its window shut.
pub(super) struct Near {
    link: Link,
    /// What the core has sent and the bridge has not read. A packet may come in pieces.
    input: Input,
    /// The deliveries that the core has sent PUBREL for while there was no far end to tell.
    pub(super) releases: Vec<PacketId>,
    /// Whether opening it drew the client id for the far end.
    pub(super) has_new_id: bool,
}

impl Near {
    /// Resumes the bridge's session or starts one, and waits for its subscriptions to be durable.
    pub(super) async fn open(engine: &Engine, plan: &Plan) -> Result<Self, Error> {
        let (name, client_id) = (&plan.bridge.name, bridge_client_id(&plan.bridge.name));
        let drawn = format!("bridge{:016x}", crate::dispatcher::random_seed());
        let has_new_id = engine
            .queues(|queues| record_settings(&mut queues.bridge(name), plan, &drawn) == drawn)?;

        let mut terms = BridgeTerms::new(0);
        terms.keeps_qos0 = plan.bridge.keep_qos0;
        let link = engine.link(None, Login::Bridge(terms));
        let mut near = Self { link, input: Input::default(), releases: Vec::new(), has_new_id };
        let mut properties = PropertiesBuf::new();
        properties.push(Property::SessionExpiryInterval(u32::MAX)).expect("any number fits");
        near.request(&Packet::Connect(Box::new(Connect {
            version: Version::V5,
            bridge: false,
            clean_start: false,
            keep_alive_secs: 0,
            client_id: &client_id,
            will: None,
            username: None,
            password: None,
            properties: properties.as_properties(),
        })))
        .await?;

        // Replayed dead letters come on the topic that is the client id.
        let mut wanted = plan.mapping.local_filters.clone();
        wanted.push(client_id.parse().expect("a bridge's name has no wildcard"));
        let drained = engine.queues(|queues| queues.bridge(name).take_only(&wanted))?;
        let (packet_id, properties) = (PacketId::FIRST, Properties::EMPTY);
        if !drained.is_empty() {
            let filters = drained.iter().map(FilterBuf::as_filter).collect();
            near.request(&Packet::Unsubscribe(Unsubscribe { packet_id, properties, filters }))
                .await?;
        }
        let options = subscription_options(plan.bridge.qos, Version::V5);
        let filters = wanted.iter().map(|filter| (filter.as_filter(), options)).collect();
        near.request(&Packet::Subscribe(Subscribe { packet_id, properties, filters })).await?;
        Ok(near)
    }

    /// Gives the core what is in `to_core` if it is reading, and takes what it has to say. It waits
    /// until it has done either, and returns whether the core is still open. It is cancel safe.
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

    /// Lends `handle` each packet that has come in full.
    pub(super) fn read(&mut self, handle: impl FnMut(Packet<'_>)) {
        self.input.read(handle);
    }

    /// Gives the core the last acknowledgements of a connection.
    pub(super) async fn close(&mut self, mut to_core: ToCore) {
        to_core.push(&Packet::Disconnect(Default::default()));
        while !to_core.0.is_empty() && self.exchange(&mut to_core).await {}
    }

    /// Stands in for a far end that is away, until the core closes. With the window shut, only
    /// messages at QoS 0 come, and the bridge was told not to keep those.
    pub(super) async fn idle(&mut self) {
        while self.exchange(&mut ToCore::default()).await {
            self.read_answer();
        }
    }

    async fn request(&mut self, packet: &Packet<'_>) -> Result<(), Error> {
        let mut to_core = ToCore::default();
        to_core.push(packet);
        loop {
            if !self.exchange(&mut to_core).await {
                return Err(Error::Stopped);
            }
            let outcome = self.read_answer();
            match outcome.map(|reasons| reasons.into_iter().find(|reason| reason.is_error())) {
                None => {}
                Some(None) => return Ok(()),
                Some(Some(ReasonCode::QUOTA_EXCEEDED)) => return Err(Error::Full),
                Some(Some(reason)) => return Err(Error::refused(reason)),
            }
        }
    }

    /// Keeps the PUBRELs that have come, and gives the reasons in a CONNACK, SUBACK or UNSUBACK.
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
    /// Lends `handle` each whole packet, and keeps the start of the next.
    pub(super) fn read(&mut self, mut handle: impl FnMut(Packet<'_>)) {
        let mut rest = &self.0[..];
        while let Some((packet, length)) =
            Packet::decode(rest, Version::V5, usize::MAX).expect("the core writes valid packets")
        {
            handle(packet);
            rest = &rest[length..];
        }
        // A long packet is gathered in place, and its memory is freed once it has been read.
        if rest.len() < self.0.len() {
            self.0 = rest.to_vec();
        }
    }
}

/// Records this run's settings, and returns the client id for the remote broker.
fn record_settings(session: &mut BridgeSession<'_>, plan: &Plan, drawn: &str) -> String {
    let old = session.far_session();
    let far = next_far_session(old.clone(), session.exists(), plan, drawn);
    if old.has_own_ids && old.client_id != far.client_id {
        tracing::warn!(
            bridge = ?plan.bridge.name,
            earlier_client_id = ?old.client_id,
            "client_id has changed, and the far end keeps the earlier session with what waits in \
             it; unless another bridge has that id, go back to it to fetch those messages, and then \
             drop that session at the far end",
        );
    }
    if old.has_own_ids && old.url != far.url {
        tracing::warn!(
            bridge = ?plan.bridge.name,
            earlier_url = %old.url,
            client_id = ?old.client_id,
            "url has changed; if it leads to another broker, the earlier one keeps this bridge's \
             session with what waits in it, so go back to fetch those messages, and then drop that \
             session there",
        );
    }
    if !session.exists() {
        let mut markers = session.markers();
        disown(&mut markers.tokens);
        session.set_markers(&markers);
    }
    session.set_far_session(&far);
    let mut prefixes = session.prefixes();
    remember(&mut prefixes.local, &plan.bridge.local_prefix);
    remember(&mut prefixes.remote, &plan.bridge.remote_prefix);
    session.set_prefixes(&prefixes);
    far.client_id
}

fn remember(prefixes: &mut Vec<String>, latest: &str) {
    prefixes.retain(|prefix| prefix != latest);
    prefixes.push(latest.into());
    prefixes.drain(..prefixes.len().saturating_sub(MAX_PREFIXES));
}

/// What must be on record before the far end hears of this run's settings.
fn next_far_session(
    mut far: FarSession,
    has_session: bool,
    plan: &Plan,
    drawn: &str,
) -> FarSession {
    let kept = Some(far.client_id.as_str()).filter(|id| !id.is_empty());
    let client_id = plan.bridge.client_id.as_deref().or(kept).unwrap_or(drawn).to_owned();
    let url = without_query(&plan.options.url);
    // A new session numbers its deliveries from the start again, and another broker has not heard
    // the PUBRELs that went to the last.
    far.has_own_ids &= has_session && url == far.url && client_id == far.client_id;
    (far.url, far.client_id) = (url, client_id);
    far.filters.retain(|filter| !plan.mapping.remote_filters.contains(filter));
    far.filters.extend(plan.mapping.remote_filters.iter().cloned());
    far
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
