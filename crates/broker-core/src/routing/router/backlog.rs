//! Which of a session's queues may have messages waiting in the log.

use std::ops::Range;

use segment_store::{Offset, QueueId};

use super::Router;
use crate::subscription::{FeedView, Subscriptions};

/// A queue in which messages may wait for a reader.
#[derive(Debug, Clone, Copy)]
pub(crate) struct QueueBacklog {
    pub(crate) queue: QueueId,
    pub(crate) start: Offset,
    /// The reader needs nothing from this offset on. [`Offset::MAX`] while it takes new messages.
    pub(crate) closed_at: Offset,
}

impl QueueBacklog {
    pub(crate) fn within(queue: QueueId, range: Range<Offset>) -> Option<Self> {
        (!range.is_empty()).then_some(Self { queue, start: range.start, closed_at: range.end })
    }
}

impl Router {
    /// The offsets from `checkpoint` on at which messages may wait for `feed`.
    pub(crate) fn backlog(&self, feed: &FeedView<'_>, checkpoint: Offset) -> Option<Range<Offset>> {
        let owed = Some(feed.owed(checkpoint)).filter(|owed| !owed.is_empty())?;
        let route = match feed.is_scoped {
            true => self.scopes.get(&feed.queue)?.id,
            false => self.find(&feed.subscription.filter)?,
        };
        Some(owed.start..owed.end.min(self[route].end)).filter(|range| !range.is_empty())
    }

    pub(crate) fn backlogs(
        &self,
        subscriptions: &Subscriptions,
        checkpoint: Offset,
    ) -> Vec<QueueBacklog> {
        let describe = |feed: FeedView<'_>| {
            let start = self.backlog(&feed, checkpoint)?.start;
            Some(QueueBacklog { queue: feed.queue, start, closed_at: feed.span.end })
        };
        subscriptions.feeds().filter_map(describe).collect()
    }
}
