//! The queues that a subscription reads from the log.
//!
//! Usually that is only its filter's queue, shared with every other subscription to that filter. If
//! the client may read only part of the filter, the subscription is *narrowed*: it has a *feed*, or
//! queue, for each [`Scope`] that it may read, and nothing else is kept or counted for it. When
//! rights change, a feed that is no longer allowed is closed, and stays until it has been drained.

use std::ops::Range;

use itertools::Itertools;
use mqtt_codec::FilterBuf;
use segment_store::{Offset, QueueId};

use super::{Subscription, subscription_memory_bytes};
use crate::access::Scope;

/// One of the queues of a narrowed subscription.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Feed {
    pub(crate) queue: QueueId,
    /// The topics that the queue has, or `None` if it has all of the subscription's filter.
    pub(crate) scope: Option<Scope>,
    /// The offsets at which the subscription takes messages from the queue.
    pub(crate) span: Range<Offset>,
}

impl Feed {
    /// A feed that is open from `start`. Subscriptions with the same filter and scope share its queue.
    pub(crate) fn new(filter: &FilterBuf, scope: Option<Scope>, start: Offset) -> Self {
        let queue = match &scope {
            None => QueueId::named(filter.as_str()),
            // No filter contains a null, so no filter has this queue.
            Some(scope) => {
                let parts = [filter, &scope.filter].into_iter().chain(&scope.except).format("\0");
                QueueId::named(&format!("\0scope\0{parts}"))
            }
        };
        Self { queue, scope, span: start..Offset::MAX }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.span.end == Offset::MAX
    }
}

/// A queue that a subscription reads, whether or not the subscription is narrowed.
#[derive(Debug, Clone)]
pub(crate) struct FeedView<'a> {
    pub(crate) subscription: &'a Subscription,
    pub(crate) queue: QueueId,
    pub(crate) is_scoped: bool,
    /// The offsets that both the feed and the subscription take.
    pub(crate) span: Range<Offset>,
}

impl<'a> FeedView<'a> {
    /// The one feed of a subscription that is not narrowed.
    pub(crate) fn whole(subscription: &'a Subscription, queue: QueueId) -> Self {
        Self { subscription, queue, is_scoped: false, span: subscription.span.clone() }
    }

    pub(crate) fn of(subscription: &'a Subscription, feed: &Feed) -> Self {
        let span =
            feed.span.start.max(subscription.span.start)..feed.span.end.min(subscription.span.end);
        Self { subscription, queue: feed.queue, is_scoped: feed.scope.is_some(), span }
    }

    /// The offsets that the feed takes from `checkpoint` on. A shared subscription takes none,
    /// since its group does the reading.
    pub(crate) fn owed(&self, checkpoint: Offset) -> Range<Offset> {
        let start = self.span.start.max(checkpoint);
        start..if self.subscription.is_shared() { start } else { self.span.end }
    }
}

/// The estimated heap size of a scope's feed, if it shares its route with no other.
pub(crate) fn scope_memory_bytes(scope: &Scope) -> usize {
    let except_bytes = scope.except.iter().map(|filter| filter.as_str().len()).sum::<usize>();
    subscription_memory_bytes(scope.filter.as_str()) + 2 * except_bytes
}
