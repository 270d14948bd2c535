//! A bridge's connection to the core.

use std::future::poll_fn;
use std::task::Poll;

use broker_core::Status;
use broker_core::access::{BridgeTerms, Login};
use broker_core::dispatch::{FarSession, bridge_client_id};
use bytes::BufMut;
use mqtt_codec::{
    Connect, FilterBuf, Packet, PacketId, Properties, PropertiesBuf, Property, ReasonCode,
    Subscribe, Unsubscribe, Version,
};

use super::settings::{Plan, without_query};
use super::splice::{ToCore, subscription_options};
use crate::Error;
use crate::engine::{Engine, Link};

/// It is open while the link is down too, with its window shut.
pub(super) struct Near {
    link: Link,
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
        let has_new_id = engine.queues(|queues| {
            let mut session = queues.bridge(name);
            let far = next_far_session(session.far_session(), session.exists(), plan, &drawn);
            session.set_far_session(&far);
            far.client_id == drawn
        })?;

        let mut terms = BridgeTerms::new(0);
        terms.keeps_qos0 = plan.bridge.keep_qos0;
        let link = engine.link(None, Login::Bridge(terms));
        let mut near = Self { link, releases: Vec::new(), has_new_id };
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
    /// until it has done either, and gives none once the core has closed. It is cancel safe.
    pub(super) async fn exchange(&mut self, to_core: &mut ToCore) -> Option<Vec<u8>> {
        poll_fn(|cx| {
            self.link.refresh(cx);
            let has_sent = !to_core.0.is_empty() && self.link.output.status == Status::Reading;
            if has_sent {
                self.link.receive(&std::mem::take(&mut to_core.0), cx);
            }
            let mut bytes = Vec::new();
            match &mut self.link.output.transmit {
                Some(transmit) => bytes.put(transmit),
                None if self.link.output.status == Status::Closed => return Poll::Ready(None),
                None if !has_sent => return Poll::Pending,
                None => {}
            }
            Poll::Ready(Some(bytes))
        })
        .await
    }

    /// Gives the core the last acknowledgements of a connection.
    pub(super) async fn close(&mut self, mut to_core: ToCore) {
        to_core.push(&Packet::Disconnect(Default::default()));
        while !to_core.0.is_empty() && self.exchange(&mut to_core).await.is_some() {}
    }

    /// Stands in for a far end that is away, until the core closes. With the window shut, only
    /// messages at QoS 0 come, and the bridge was told not to keep those.
    pub(super) async fn idle(&mut self) {
        while let Some(bytes) = self.exchange(&mut ToCore::default()).await {
            self.keep_releases(&bytes);
        }
    }

    async fn request(&mut self, packet: &Packet<'_>) -> Result<(), Error> {
        let mut to_core = ToCore::default();
        to_core.push(packet);
        loop {
            let bytes = self.exchange(&mut to_core).await.ok_or(Error::Stopped)?;
            self.keep_releases(&bytes);
            let outcome = packets(&bytes).find_map(|packet| match packet {
                Packet::ConnAck(ack) => Some(vec![ack.reason]),
                Packet::SubAck(ack) | Packet::UnsubAck(ack) => Some(ack.reasons),
                _ => None,
            });
            match outcome.map(|reasons| reasons.into_iter().find(|reason| reason.is_error())) {
                None => {}
                Some(None) => return Ok(()),
                Some(Some(ReasonCode::QUOTA_EXCEEDED)) => return Err(Error::Full),
                Some(Some(reason)) => return Err(Error::Refused { reason: reason.to_string() }),
            }
        }
    }

    fn keep_releases(&mut self, bytes: &[u8]) {
        self.releases.extend(packets(bytes).filter_map(|packet| match packet {
            Packet::PubRel(ack) => Some(ack.packet_id),
            _ => None,
        }));
    }
}

/// The core writes only whole packets.
pub(super) fn packets(mut bytes: &[u8]) -> impl Iterator<Item = Packet<'_>> {
    std::iter::from_fn(move || {
        let (packet, length) = Packet::decode(bytes, Version::V5, usize::MAX).ok()??;
        bytes = &bytes[length..];
        Some(packet)
    })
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
