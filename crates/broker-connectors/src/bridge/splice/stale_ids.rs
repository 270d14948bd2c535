//! Releasing the QoS 2 packet ids that the remote broker may hold for some other message.
//!
//! A broker takes a PUBLISH under a held id for a repeat: it acknowledges it and drops it. So while
//! ids are in doubt, a PUBREL goes ahead for each, and the core may give an id to a delivery only
//! once its PUBCOMP has come. A resend therefore never needs one, and stays exactly-once.

use std::collections::BTreeSet;
use std::ops::Range;

use broker_core::dispatch::BridgeSession;
use mqtt_codec::{Ack, Packet, PacketId};

use super::Ends;

const PACKET_IDS: u64 = u16::MAX as u64;
/// Ids are released ahead this many at a time.
const BATCH: u64 = 32;
/// How many PUBRELs of a sweep are on their way at once.
const SWEEP_WINDOW: u64 = 1024;

/// Which ids are in doubt, from one connection to the next.
#[derive(Default)]
pub(super) struct Doubt {
    /// The numbers of the coming deliveries whose ids have yet to be released. None in a new run,
    /// which cannot know how far the last one came.
    sequences: Option<Range<u64>>,
    /// Whether to release them all now, and not as they are needed.
    is_sweep_due: bool,
    /// Ids released since the token was placed. A backup from since then has the token, and may
    /// hold any of them.
    recent: BTreeSet<PacketId>,
}

/// One connection's own PUBRELs.
pub(super) struct StaleIds {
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

impl Doubt {
    pub(super) fn note_released(&mut self, id: PacketId) {
        self.recent.insert(id);
    }

    pub(super) fn note_token_placed(&mut self) {
        self.recent.clear();
    }
}

impl StaleIds {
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

    /// How many QoS 2 messages are to be resent.
    pub(super) fn count_resends(&self) -> u64 {
        self.resumed.iter().filter(|(_, is_resent)| *is_resent).count() as u64
    }

    /// The session is new, and holds no id.
    pub(super) fn doubt_none(&self, doubt: &mut Doubt) {
        *doubt = Doubt { sequences: Some(0..0), ..Doubt::default() };
    }

    /// The session has this store's token.
    pub(super) fn doubt_recent(&mut self, doubt: &mut Doubt) {
        self.due.extend(doubt.recent.difference(&self.in_use));
        // The core has passed them if the last connection did not use QoS 2.
        let is_passed = |ahead: &Range<u64>| !ahead.is_empty() && ahead.start < self.first_sequence;
        if doubt.sequences.as_ref().is_none_or(is_passed) {
            self.doubt_unused(doubt);
        }
    }

    /// The session may hold any id, but those in use are taken to be held for their own messages.
    pub(super) fn doubt_unused(&self, doubt: &mut Doubt) {
        doubt.sequences = Some(self.first_sequence..self.first_sequence + PACKET_IDS);
    }

    /// The session may hold any id for any message. A broker that passes a message on only at its
    /// PUBREL, as Mosquitto does, `needs_sweep` to deliver those that nobody else will release.
    pub(super) fn doubt_all(&mut self, doubt: &mut Doubt, needs_sweep: bool) {
        self.doubt_unused(doubt);
        doubt.is_sweep_due |= needs_sweep;
        let resends = self.resumed.iter().filter(|(_, is_resent)| *is_resent);
        self.due.extend(resends.map(|(id, _)| *id));
    }

    /// Sends the PUBRELs that must come before any message on this connection.
    pub(super) fn release_due(&mut self, ends: &mut impl Ends) {
        for id in std::mem::take(&mut self.due) {
            self.release(id, ends);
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
    /// which the core can reach no doubted id. The core has been told that `finished` have ended.
    pub(super) fn limit_window(
        &mut self,
        doubt: &mut Doubt,
        wanted: u16,
        finished: u64,
        ends: &mut impl Ends,
    ) -> u16 {
        let is_open = |ahead: &&mut Range<u64>| self.is_needed && !Range::is_empty(ahead);
        let Some(doubted) = doubt.sequences.as_mut().filter(is_open) else { return wanted };
        // Twice the window, so that the answers are back before the ids are needed.
        let needed = self.first_sequence + finished + 2 * u64::from(wanted);
        self.pass_released(doubted);
        let swept = if doubt.is_sweep_due { doubted.start + SWEEP_WINDOW } else { 0 };
        let until = needed.max(swept).next_multiple_of(BATCH).min(doubted.end);
        for id in (self.asked_until.max(doubted.start)..until).map(BridgeSession::packet_id) {
            // A delivery that has the id will release it itself.
            if !self.in_use.contains(&id) && !self.unanswered.contains(&id) {
                self.release(id, ends);
            }
        }
        self.asked_until = self.asked_until.max(until);
        self.pass_released(doubted);
        if Range::is_empty(doubted) {
            doubt.is_sweep_due = false;
            return wanted;
        }
        let allowed = self.in_use.len() as u64 + (doubted.start - self.first_sequence);
        allowed.saturating_sub(finished).min(wanted.into()) as u16
    }

    fn pass_released(&self, doubted: &mut Range<u64>) {
        while doubted.start < self.asked_until
            && !self.unanswered.contains(&BridgeSession::packet_id(doubted.start))
        {
            doubted.start += 1;
        }
    }

    fn release(&mut self, id: PacketId, ends: &mut impl Ends) {
        // No limit is so low that it refuses four bytes and allows a CONNECT.
        let _ = ends.send(&Packet::PubRel(Ack::new(id)));
        self.unanswered.insert(id);
    }
}
