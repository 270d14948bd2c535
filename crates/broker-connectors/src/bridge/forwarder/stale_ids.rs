//! Releases *stale* QoS 2 packet ids: those that the remote broker may hold for another message.
//!
//! A broker treats a PUBLISH with a held id as a duplicate: it acknowledges it and drops it. So the
//! bridge first sends PUBREL for each stale id, and lets the core use the id only after the
//! PUBCOMP. A resend therefore never needs a release first, and stays exactly-once.

use std::collections::BTreeSet;
use std::ops::Range;

use broker_core::dispatch::BridgeSession;
use mqtt_codec::{Ack, Packet, PacketId};

use super::Io;

const PACKET_IDS: u64 = u16::MAX as u64;
/// Ids are released ahead this many at a time.
const BATCH: u64 = 32;
/// How many PUBRELs are in flight at once while every id is being released.
const RELEASE_ALL_WINDOW: u64 = 1024;

/// Which ids are stale. Kept from one connection to the next.
#[derive(Default)]
pub(super) struct StaleIds {
    /// The sequence numbers of the coming deliveries whose ids are stale. None after a restart,
    /// when it is unknown which ids were released.
    sequences: Option<Range<u64>>,
    /// Whether to release every id now, and not as each is needed.
    is_releasing_all: bool,
    /// Ids released since the token was placed. A backup taken since then passes the token check,
    /// and may still hold any of them.
    pub(super) recent: BTreeSet<PacketId>,
}

/// Sends one connection's PUBRELs for stale ids.
pub(super) struct IdReleaser {
    /// Whether new deliveries travel at QoS 2.
    is_needed: bool,
    first_sequence: u64,
    /// The deliveries from earlier connections, and whether each is to be resent at QoS 2.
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

    /// For a new session, which holds no id.
    pub(super) fn mark_none(&self, stale: &mut StaleIds) {
        *stale = StaleIds { sequences: Some(0..0), ..StaleIds::default() };
    }

    /// For a session with this store's token: only the recently released ids may be stale.
    pub(super) fn mark_recent(&mut self, stale: &mut StaleIds) {
        self.due.extend(stale.recent.difference(&self.in_use));
        // If the last connection did not use QoS 2, the core has moved past the stale range.
        let is_passed = |ahead: &Range<u64>| !ahead.is_empty() && ahead.start < self.first_sequence;
        if stale.sequences.as_ref().is_none_or(is_passed) {
            self.mark_unused(stale);
        }
    }

    /// For a session that may hold any id, but holds those in use for the right messages.
    pub(super) fn mark_unused(&self, stale: &mut StaleIds) {
        stale.sequences = Some(self.first_sequence..self.first_sequence + PACKET_IDS);
    }

    /// For a session that may hold any id for any message. `release_all` is for brokers such as
    /// Mosquitto that deliver a message only at its PUBREL, which nobody else would ever send.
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

    /// Releases ids ahead for a window of `wanted` deliveries, and returns the largest window in
    /// which the core can reach no stale id. `finished` counts this connection's ended deliveries.
    pub(super) fn limit_window(
        &mut self,
        stale: &mut StaleIds,
        wanted: u16,
        finished: u64,
        io: &mut impl Io,
    ) -> u16 {
        let is_open = |ahead: &&mut Range<u64>| self.is_needed && !Range::is_empty(ahead);
        let Some(range) = stale.sequences.as_mut().filter(is_open) else { return wanted };
        // Twice the window, so that the answers are back before the ids are needed.
        let needed = self.first_sequence + finished + 2 * u64::from(wanted);
        self.pass_released(range);
        let all_until = if stale.is_releasing_all { range.start + RELEASE_ALL_WINDOW } else { 0 };
        let until = needed.max(all_until).next_multiple_of(BATCH).min(range.end);
        for id in (self.asked_until.max(range.start)..until).map(BridgeSession::packet_id) {
            // A delivery that has the id will release it itself.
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
