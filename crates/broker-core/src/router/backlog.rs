//! Where in the log a session's backlog lies.

use std::ops::Range;

use segment_store::{Offset, QueueId};

use super::Router;
use crate::session::{Subscription, Subscriptions};

impl Router {
    /// Whether the log may hold messages that `subscription` takes from `checkpoint` on.
    pub(crate) fn has_backlog(&self, subscription: &Subscription, checkpoint: Offset) -> bool {
        let owed = subscription.owed(checkpoint);
        !owed.is_empty()
            && self.find(&subscription.filter).is_some_and(|id| self[id].end > owed.start)
    }

    /// The next stretch of the log, from `checkpoint` on, that a session with `subscriptions` may be
    /// owed messages of, and the queues to read in it. A queue joins in only where its subscription
    /// starts, since it may be long before that.
    pub(crate) fn next_backlog(
        &self,
        subscriptions: &Subscriptions,
        checkpoint: Offset,
    ) -> Option<(Vec<QueueId>, Range<Offset>)> {
        let waiting = subscriptions.iter().filter(|(_, own)| self.has_backlog(own, checkpoint));
        let starts: Vec<_> =
            waiting.map(|(queue, own)| (own.owed(checkpoint).start, queue)).collect();
        let (start, _) = *starts.iter().min()?;
        let end = starts.iter().map(|(from, _)| *from).filter(|from| *from > start).min();
        let queues = starts.iter().filter(|(from, _)| *from == start).map(|(_, queue)| *queue);
        Some((queues.collect(), start..end.unwrap_or(Offset::MAX)))
    }
}
