//! What a sink calls to write each message exactly once.

use std::fmt;

use segment_store::{Offset, QueueId};

use super::queues::{QueueError, Queues};
use super::rewind;
use crate::delivery::Identity;
use crate::history::Coverage;
use crate::ids::DispatcherId;
use crate::log::{Commit, Provenance};
use crate::mqtt::State;

/// One dispatcher's [`Provenance`] and its changes, from [`Queues::exactly_once`].
///
/// The destination stores each message's identity in the transaction that stores the message, and
/// passes over those that it has. It also counts transactions, and the broker remembers that count.
/// A lower one shows that the destination has been put back to an earlier state.
pub struct ExactlyOnce<'a> {
    state: &'a mut State,
    id: DispatcherId,
}

impl Queues<'_> {
    /// The exactly-once state of the dispatcher called `name`.
    pub fn exactly_once(&mut self, name: &str) -> Result<ExactlyOnce<'_>, QueueError> {
        let id = self.state.dispatching.find_dispatcher(name);
        Ok(ExactlyOnce { id: id.ok_or(QueueError::UnknownDispatcher)?, state: self.state })
    }
}

impl ExactlyOnce<'_> {
    /// Gives this run of the broker the id `random`, unless it has one. Wait for a
    /// [`receipt`](Queues::receipt) before storing any identity.
    pub fn name_epoch(&mut self, random: u64) {
        let State { cx, dispatching, .. } = &mut *self.state;
        dispatching.provenances.name_epoch(&mut cx.journal, self.id, random);
    }

    /// A copy of the provenance, or `None` before [`name_epoch`](Self::name_epoch).
    pub fn provenance(&self) -> Option<Provenance> {
        let provenance = self.state.dispatching.provenances.get(self.id);
        provenance.filter(|provenance| provenance.unnamed_from.is_none()).cloned()
    }

    /// Notes a transaction. Call it before the turns of its messages are finished.
    pub fn confirm(&mut self, commit: Commit) {
        self.state.dispatching.provenances.confirm(self.id, commit);
    }

    /// Notes that the destination has only the first `surviving` of [`Provenance::commits`], and
    /// has lost `messages`. Whatever the log or a history still has of the others is sent again,
    /// with the same identities. Returns how much of that the histories have.
    pub fn resend(&mut self, surviving: usize, messages: u64) -> Coverage {
        let State { cx, dispatching, .. } = &mut *self.state;
        if let Some(dispatcher) = dispatching.dispatchers.get_mut(self.id) {
            dispatcher.status.lost_by_destination += messages;
        }
        let lost = dispatching.provenances.forget_commits(&mut cx.journal, self.id, surviving);
        lost.map_or(Coverage::Whole, |range| rewind::resend(self.state, self.id, range))
    }

    /// The identity of the message of `queue` at `offset`, by this dispatcher's `provenance`.
    pub fn identity(&mut self, provenance: &Provenance, queue: u64, offset: u64) -> Identity {
        let offset = Offset::new(offset);
        let is_rewound = (offset < provenance.resent_below || !provenance.rewinds.is_empty())
            && (self.state.dispatching.reader(self.id, QueueId::new(queue)))
                .is_some_and(|reader| offset < reader.rewound_below());
        provenance.identity(offset, is_rewound)
    }

    /// Counts resent messages that the destination lacked, and now has again.
    pub fn count_recovered(&mut self, messages: u64) {
        if let Some(dispatcher) = self.state.dispatching.dispatchers.get_mut(self.id) {
            let status = &mut dispatcher.status;
            status.recovered = (status.recovered + messages).min(status.lost_by_destination);
        }
    }
}

impl fmt::Debug for ExactlyOnce<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExactlyOnce").field("id", &self.id).finish_non_exhaustive()
    }
}
