//! The QoS 1 and 2 deliveries that a client has not finished acknowledging.
//!
//! Each delivery has an ever-growing sequence number, and its packet id is that number wrapped into
//! 1..=65535. The list stays sorted by number, and a number is used only while its id is free. An
//! entry holds no payload: a resend reads the message from the log.

use std::collections::VecDeque;

use mqtt_codec::PacketId;
use segment_store::{Offset, QueueId};

use crate::ids::{PACKET_IDS, Sequence};
use crate::log::{Delivery, Stage};

#[derive(Debug, Default)]
pub(crate) struct Inflight {
    deliveries: VecDeque<Delivery>,
    next: Sequence,
    to_resend: usize,
}

impl Inflight {
    pub(crate) fn restore(deliveries: &[Delivery], next: Sequence) -> Self {
        let to_resend =
            deliveries.iter().filter(|delivery| delivery.stage == Stage::ToResend).count();
        Self { deliveries: deliveries.iter().cloned().collect(), next, to_resend }
    }

    pub(crate) fn len(&self) -> usize {
        self.deliveries.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Delivery> {
        self.deliveries.iter()
    }

    /// The log locations of the messages that may have to be resent.
    pub(crate) fn unreceived(&self) -> impl Iterator<Item = (QueueId, Offset)> {
        let unreceived = self.iter().filter(|delivery| delivery.stage != Stage::Released);
        unreceived.filter_map(|delivery| delivery.source.location())
    }

    pub(crate) fn next_sequence(&self) -> Sequence {
        self.next
    }

    pub(crate) fn skip_sequences(&mut self, count: u64) {
        self.next.0 += count;
    }

    pub(crate) fn has_resends(&self) -> bool {
        self.to_resend > 0
    }

    /// How many deliveries may be resent now [MQTT5-3.3.4-9].
    #[inline]
    pub(crate) fn resend_room(&self, window: u16) -> usize {
        usize::from(window).saturating_sub(self.len() - self.to_resend)
    }

    /// How many new deliveries may start now. They follow the resends [MQTT-4.6.0-1].
    #[inline]
    pub(crate) fn room(&self, window: u16) -> usize {
        if self.has_resends() {
            return 0;
        }
        let ids_in_use = self.deliveries.front().map_or(0, |first| self.next.0 - first.sequence.0);
        self.resend_room(window).min(PACKET_IDS.saturating_sub(ids_in_use) as usize)
    }

    #[inline]
    pub(crate) fn push(&mut self, delivery: Delivery) {
        // In replay the oldest may be QoS 1 deliveries whose PUBACKs were never recorded. The reuse
        // of their ids proves that they were acknowledged.
        while let Some(first) = self.deliveries.front()
            && first.sequence.0 + PACKET_IDS <= delivery.sequence.0
        {
            self.remove(first.sequence);
        }
        self.next = Sequence(delivery.sequence.0 + 1);
        self.deliveries.push_back(delivery);
    }

    #[inline]
    pub(crate) fn find(&self, packet_id: PacketId) -> Option<&Delivery> {
        let first = self.deliveries.front()?.sequence;
        let (id, first_id) = (u64::from(packet_id.get()), u64::from(first.packet_id().get()));
        self.get(Sequence(first.0 + (id + PACKET_IDS - first_id) % PACKET_IDS))
    }

    #[inline]
    pub(crate) fn get(&self, sequence: Sequence) -> Option<&Delivery> {
        self.deliveries.get(self.position(sequence)?)
    }

    pub(crate) fn set_stage(&mut self, sequence: Sequence, stage: Stage) {
        if let Some(index) = self.position(sequence) {
            let old = std::mem::replace(&mut self.deliveries[index].stage, stage);
            self.to_resend += usize::from(stage == Stage::ToResend);
            self.to_resend -= usize::from(old == Stage::ToResend);
        }
    }

    #[inline]
    pub(crate) fn remove(&mut self, sequence: Sequence) {
        let removed = match self.position(sequence) {
            Some(0) => self.deliveries.pop_front(),
            other => other.and_then(|index| self.deliveries.remove(index)),
        };
        self.to_resend -= usize::from(removed.is_some_and(|old| old.stage == Stage::ToResend));
    }

    /// On disconnect, passes groups' QoS 1 messages to `give_back` and marks the rest to resend.
    pub(crate) fn suspend(&mut self, mut give_back: impl FnMut(QueueId, Offset)) {
        self.to_resend = 0;
        self.deliveries.retain_mut(|delivery| {
            if let Some((queue, offset)) = delivery.loan() {
                give_back(queue, offset);
                return false;
            }
            if delivery.stage != Stage::Released {
                delivery.stage = Stage::ToResend;
                self.to_resend += 1;
            }
            true
        });
        self.deliveries.shrink_to_fit();
    }

    pub(crate) fn shrink_if_empty(&mut self) {
        if self.deliveries.is_empty() {
            self.deliveries = VecDeque::new();
        }
    }

    #[inline]
    fn position(&self, sequence: Sequence) -> Option<usize> {
        // Clients acknowledge in order, so there is seldom a gap before the one sought.
        let guess = sequence.0.checked_sub(self.deliveries.front()?.sequence.0)? as usize;
        if self.deliveries.get(guess).is_some_and(|delivery| delivery.sequence == sequence) {
            return Some(guess);
        }
        self.deliveries.binary_search_by_key(&sequence, |delivery| delivery.sequence).ok()
    }
}
