//! Releases *stale* QoS 2 packet ids: those that the remote broker may hold for another message.
//!
//! A broker acknowledges and drops a PUBLISH whose id it holds, as a duplicate. So the bridge sends
//! PUBREL for each stale id, and lets the core use the id only after the PUBCOMP. A resend in the
//! same session then needs no PUBREL first, which would cost it exactly-once.

use std::collections::BTreeSet;
use std::ops::Range;

use broker_core::dispatch::BridgeSession;
use mqtt_codec::{Ack, Packet, PacketId};

use super::Io;

const PACKET_IDS: u64 = u16::MAX as u64;
/// Stale ids are released in batches of this many.
const BATCH: u64 = 32;
/// How many PUBRELs are in flight at once under `is_releasing_all`.
const RELEASE_ALL_WINDOW: u64 = 1024;

/// Which ids are stale. Kept from one connection to the next.
#[derive(Default)]
pub(super) struct StaleIds {
    /// The future deliveries whose ids are stale, by sequence number (the core's count of its
    /// deliveries, which determines the id). None after a restart, when this is unknown.
    sequences: Option<Range<u64>>,
    /// Whether to release every id now, and not as each is needed.
    is_releasing_all: bool,
    /// Ids whose exchange ended since the token (see `marker`) was placed. A remote broker restored
    /// from a backup of that period has the right token, and may still hold these ids.
    pub(super) recent: BTreeSet<PacketId>,
}

pub(super) struct IdReleaser {
    /// Whether new deliveries travel at QoS 2.
    is_needed: bool,
    first_sequence: u64,
    /// The unfinished deliveries of earlier connections, and whether each is resent at QoS 2.
    resumed: Vec<(PacketId, bool)>,
    in_use: BTreeSet<PacketId>,
    asked_until: u64,
    due: Vec<PacketId>,
    unanswered: BTreeSet<PacketId>,
}

impl IdReleaser {
    pub(super) fn new(is_needed: bool, next_sequence: u64, resumed: Vec<(PacketId, bool)>) -> Self {
        Self {
            is_needed,
            first_sequence: next_sequence,
            in_use: resumed.iter().map(|(id, _)| *id).collect(),
            resumed,
            asked_until: 0,
            due: Vec::new(),
            unanswered: BTreeSet::new(),
        }
    }

    pub(super) fn count_resends(&self) -> u64 {
        self.resumed.iter().filter(|(_, is_resent)| *is_resent).count() as u64
    }

    /// Treats no id as stale, because the remote session is new.
    pub(super) fn mark_none(&self, stale: &mut StaleIds) {
        *stale = StaleIds { sequences: Some(0..0), ..StaleIds::default() };
    }

    /// Adds only the `recent` ids to the stale ones, because the remote session has our token.
    pub(super) fn mark_recent(&mut self, stale: &mut StaleIds) {
        self.due.extend(stale.recent.difference(&self.in_use));
        // Start over after a restart, or if a link without QoS 2 used ids without releasing them.
        let is_passed = |ahead: &Range<u64>| !ahead.is_empty() && ahead.start < self.first_sequence;
        if stale.sequences.as_ref().is_none_or(is_passed) {
            self.mark_unused(stale);
        }
    }

    /// Treats every id as stale, except those of unfinished deliveries.
    pub(super) fn mark_unused(&self, stale: &mut StaleIds) {
        stale.sequences = Some(self.first_sequence..self.first_sequence + PACKET_IDS);
    }

    /// Treats every id as stale, because the remote session is not recognised. `release_all` is for
    /// brokers such as Mosquitto, which would withhold a message until its id is released.
    pub(super) fn mark_all(&mut self, stale: &mut StaleIds, release_all: bool) {
        self.mark_unused(stale);
        stale.is_releasing_all |= release_all;
        let resends = self.resumed.iter().filter(|(_, is_resent)| *is_resent);
        self.due.extend(resends.map(|(id, _)| *id));
    }

    /// Sends the PUBRELs that must come before any message on this connection.
    pub(super) fn release_due(&mut self, io: &mut impl Io) {
        for id in std::mem::take(&mut self.due) {
            self.release(id, io);
        }
    }

    pub(super) fn is_answered(&self) -> bool {
        self.unanswered.is_empty()
    }

    /// Returns whether the PUBCOMP answers one of these PUBRELs, and so is not for the core.
    pub(super) fn handle_pubcomp(&mut self, id: PacketId) -> bool {
        self.unanswered.remove(&id)
    }

    /// Releases the next deliveries' stale ids. Returns the `wanted` window, cut so that the core
    /// reaches no stale id. `finished` deliveries ended on this connection.
    pub(super) fn limit_window(
        &mut self,
        stale: &mut StaleIds,
        wanted: u16,
        finished: u64,
        io: &mut impl Io,
    ) -> u16 {
        let is_open = |ahead: &&mut Range<u64>| self.is_needed && !Range::is_empty(ahead);
        let Some(range) = stale.sequences.as_mut().filter(is_open) else { return wanted };
        // Release two windows ahead, so that each PUBCOMP is back before its id is needed.
        let needed = self.first_sequence + finished + 2 * u64::from(wanted);
        self.pass_released(range);
        let all_until = if stale.is_releasing_all { range.start + RELEASE_ALL_WINDOW } else { 0 };
        let until = needed.max(all_until).next_multiple_of(BATCH).min(range.end);
        for id in (self.asked_until.max(range.start)..until).map(BridgeSession::packet_id) {
            // An unfinished delivery's id is released by that delivery's own PUBREL.
            if !self.in_use.contains(&id) && !self.unanswered.contains(&id) {
                self.release(id, io);
            }
        }
        self.asked_until = self.asked_until.max(until);
        self.pass_released(range);
        if Range::is_empty(range) {
            stale.is_releasing_all = false;
            return wanted;
        }
        let allowed = self.in_use.len() as u64 + (range.start - self.first_sequence);
        allowed.saturating_sub(finished).min(wanted.into()) as u16
    }

    fn pass_released(&self, range: &mut Range<u64>) {
        while range.start < self.asked_until
            && !self.unanswered.contains(&BridgeSession::packet_id(range.start))
        {
            range.start += 1;
        }
    }

    fn release(&mut self, id: PacketId, io: &mut impl Io) {
        // Cannot fail: a packet size limit that allowed CONNECT allows four bytes.
        let _ = io.send(&Packet::PubRel(Ack::new(id)));
        self.unanswered.insert(id);
    }
}
