//! What a driver may do while it sends a batch.

use std::collections::BTreeMap;
use std::time::Duration;

use super::queues::{QueueError, Queues, Receipt};
use crate::delivery::Turn;
use crate::ids::DispatcherId;
use crate::mqtt::State;

impl Queues<'_> {
    /// Makes dead letters of some of a turn's messages, given by offset with their causes, and takes
    /// them out of the turn. Send the rest once the receipt is durable.
    pub fn reject(
        &mut self,
        turn: &mut Turn,
        causes: &BTreeMap<u64, String>,
    ) -> Result<Receipt, QueueError> {
        let State { cx, dispatching, .. } = &mut *self.state;
        dispatching.reject(cx, turn, causes).map_err(|_| QueueError::Full)?;
        Ok(self.receipt())
    }

    /// Whether an unanswered turn has `waited` far longer than usual, while sound topics may be
    /// waiting for it. If so, finish it with [`Answer::Abandoned`](super::Answer::Abandoned).
    pub fn is_in_the_way(&self, turn: &Turn, waited: Duration) -> bool {
        self.state.dispatching.is_in_the_way(turn, waited, self.state.cx.clock.now())
    }

    /// Notes the outcome of a check of a dispatcher's destination, for its status.
    pub fn note_check(&mut self, dispatcher: DispatcherId, outcome: Result<(), String>) {
        let State { cx, dispatching, .. } = &mut *self.state;
        let Some(checked) = dispatching.dispatchers.get_mut(dispatcher) else { return };
        let had_failed = std::mem::replace(&mut checked.schedule.health.has_failed_check, false);
        let Err(cause) = outcome else { return };
        if !had_failed || checked.status.last_failure.as_ref() != Some(&cause) {
            tracing::warn!(dispatcher = ?checked.definition.name, ?cause, "the destination is not ready");
        }
        checked.schedule.health.has_failed_check = true;
        checked.status.note_failure(cause, cx);
    }
}
