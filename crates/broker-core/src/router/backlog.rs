//! Which of a session's subscriptions may have messages waiting in the log.

use std::ops::Range;

use segment_store::{Offset, QueueId};

use super::Router;
use crate::session::{Subscription, Subscriptions};

impl Router {
    /// Where the log may hold messages that `subscription` takes from `checkpoint` on.
    pub(crate) fn backlog(
        &self,
        subscription: &Subscription,
        checkpoint: Offset,
    ) -> Option<Range<Offset>> {
        let owed = Some(subscription.owed(checkpoint)).filter(|owed| !owed.is_empty())?;
        let end = self[self.find(&subscription.filter)?].end;
        (owed.start < end).then_some(owed.start..end)
    }

    pub(crate) fn has_backlog(&self, subscription: &Subscription, checkpoint: Offset) -> bool {
        self.backlog(subscription, checkpoint).is_some()
    }

    /// The queue of each subscription that has a backlog, after where that starts.
    pub(crate) fn backlogs(
        &self,
        subscriptions: &Subscriptions,
        checkpoint: Offset,
    ) -> Vec<(Offset, QueueId)> {
        let start = |(queue, own)| Some((self.backlog(own, checkpoint)?.start, queue));
        subscriptions.iter().filter_map(start).collect()
    }
}
