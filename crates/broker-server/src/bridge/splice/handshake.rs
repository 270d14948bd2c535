//! Putting the session at the far end in order: its subscriptions, and the packet ids that it holds.

use broker_core::dispatch::FarSession;
use mqtt_codec::{
    Ack, FilterBuf, Packet, PacketId, Properties, QoS, ReasonCode, SubAck, Subscribe, Unsubscribe,
};

use super::{Ends, Shared, subscription_options};

const PACKET_IDS: u32 = u16::MAX as u32;
/// How many PUBRELs of a sweep are on their way at once.
const SWEEP_WINDOW: u32 = 4096;

pub(super) struct Handshake {
    far: FarSession,
    is_unrecorded: bool,
    is_subscribe_due: bool,
    spare_ids: [PacketId; 2],
    sweep: Option<Sweep>,
}

/// A session that this store did not start, or has been away from at another URL, may hold stale
/// QoS 2 packet ids, and would take a new message with one of them for a repeat. A clean start would end that too, along
/// with all that waits there for this broker. So every id is released instead, once.
struct Sweep {
    sent: u32,
}

impl Handshake {
    pub(super) fn new(
        shared: &mut Shared<'_>,
        mut far: FarSession,
        spare_ids: [PacketId; 2],
    ) -> Self {
        let (mapping, greeting) = (&shared.plan.mapping, shared.far);
        shared.memory.is_subscribed &= greeting.has_session && greeting.is_unbroken;
        if !greeting.has_session {
            if far.has_own_ids {
                let lost = "the far end has lost this bridge's session, and whatever waited in it";
                shared.complain(lost.into());
            }
            far.filters = mapping.remote_filters.clone();
            shared.memory.echoes = Default::default();
        }
        let is_new = std::mem::take(&mut shared.memory.has_new_id) || !greeting.has_session;
        far.has_own_ids |= is_new;
        let uses_ids = shared.plan.bridge.qos.min(greeting.max_qos) == QoS::ExactlyOnce;
        let sweep =
            (uses_ids && !far.has_own_ids && !mapping.local_filters.is_empty()).then(|| {
                tracing::info!(
                    "releasing the packet ids that an earlier store may have left at the far end"
                );
                Sweep { sent: shared.memory.swept }
            });
        let is_subscribe_due = !shared.memory.is_subscribed;
        Self { far, is_unrecorded: is_new, is_subscribe_due, spare_ids, sweep }
    }

    /// Returns whether messages may go out. While the core `is_forgetting` the packet ids of a lost
    /// session, none are asked for: a crash could bring those ids back to swallow them.
    pub(super) fn pump(
        &mut self,
        shared: &mut Shared<'_>,
        is_forgetting: bool,
        ends: &mut impl Ends,
    ) -> bool {
        if self.is_subscribe_due && !is_forgetting {
            self.is_subscribe_due = false;
            if let Err(cause) = self.subscribe(shared, ends) {
                shared.complain(format!("cannot subscribe at the far end: {cause}"));
            }
        }
        if let Some(sweep) = &mut self.sweep {
            while sweep.sent < PACKET_IDS.min(shared.memory.swept + SWEEP_WINDOW) {
                sweep.sent += 1;
                let id = PacketId::new(sweep.sent as u16).expect("the count starts at 1");
                let _ = ends.send(&Packet::PubRel(Ack::new(id)));
            }
        }
        // Before any delivery that relies on it, and so durable no later.
        if std::mem::take(&mut self.is_unrecorded) {
            ends.record(&self.far);
        }
        self.sweep.is_none() && !self.is_subscribe_due
    }

    pub(super) fn is_sweeping(&self) -> bool {
        self.sweep.is_some()
    }

    pub(super) fn handle_swept(&mut self, shared: &mut Shared<'_>) {
        shared.memory.swept += 1;
        if shared.memory.swept == PACKET_IDS {
            (self.sweep, shared.memory.swept) = (None, 0);
            (self.far.has_own_ids, self.is_unrecorded) = (true, true);
        }
    }

    pub(super) fn handle_suback(&mut self, shared: &mut Shared<'_>, ack: &SubAck<'_>) {
        let (plan, mut is_granted) = (shared.plan, true);
        for (filter, &reason) in plan.mapping.remote_filters.iter().zip(&ack.reasons) {
            let filter = filter.as_str();
            if reason.is_error() {
                is_granted = false;
                shared.complain(format!(
                    "the far end refused the subscription to {filter:?}: {reason}"
                ));
            } else if reason != ReasonCode::granted(plan.bridge.qos) {
                tracing::warn!(?filter, qos = reason.get(), "the far end sends at a lower QoS");
            }
        }
        shared.memory.is_subscribed = is_granted;
    }

    pub(super) fn handle_unsuback(&mut self, shared: &Shared<'_>) {
        (self.far.filters, self.is_unrecorded) = (shared.plan.mapping.remote_filters.clone(), true);
    }

    fn subscribe(
        &self,
        shared: &Shared<'_>,
        ends: &mut impl Ends,
    ) -> Result<(), mqtt_client::SendError> {
        let (wanted, properties) = (&shared.plan.mapping.remote_filters, Properties::EMPTY);
        let removed = self.far.filters.iter().filter(|filter| !wanted.contains(filter));
        let (packet_id, filters) =
            (self.spare_ids[0], Vec::from_iter(removed.map(FilterBuf::as_filter)));
        if !filters.is_empty() {
            ends.send(&Packet::Unsubscribe(Unsubscribe { packet_id, properties, filters }))?;
        }
        if !wanted.is_empty() {
            let options = subscription_options(shared.plan.bridge.qos, shared.far.version);
            let filters = wanted.iter().map(|filter| (filter.as_filter(), options)).collect();
            ends.send(&Packet::Subscribe(Subscribe {
                packet_id: self.spare_ids[1],
                properties,
                filters,
            }))?;
        }
        Ok(())
    }
}
