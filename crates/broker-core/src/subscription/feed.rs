//! The queues that a subscription reads from the log.
//!
//! Usually that is only its filter's queue, shared with every other subscription to that filter. If
//! the client may read only part of the filter, the subscription is *narrowed*: it has a *feed*, or
//! queue, for each [`Scope`] that it may read, and nothing else is kept or counted for it. When
//! rights change, a feed that is no longer allowed is closed, and stays until it has been drained.
//!
//! A subscription that began with a replay always has feeds, which no plain subscription shares.
//! They also take QoS 0 messages, and those must not pile up in the queue of an absent session.

use std::ops::Range;

use itertools::Itertools;
use mqtt_codec::FilterBuf;
use segment_store::{Offset, QueueId};

use super::{Subscription, subscription_memory_bytes};
use crate::access::Scope;
use crate::ids::private_queue;

const REPLAY: &str = "replay";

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
            Some(scope) => scoped_queue("scope", filter, scope),
        };
        Self { queue, scope, span: start..Offset::MAX }
    }

    /// As [`Self::new`], for a subscription that began with a replay.
    pub(crate) fn for_replay(filter: &FilterBuf, scope: Option<Scope>, start: Offset) -> Self {
        let scope = scope.unwrap_or_else(|| Scope::new(filter.clone(), Vec::new()));
        let queue = scoped_queue(REPLAY, filter, &scope);
        Self { queue, scope: Some(scope), span: start..Offset::MAX }
    }

    /// Whether this feed of a subscription to `filter` came from [`Self::for_replay`].
    pub(crate) fn is_for_replay(&self, filter: &FilterBuf) -> bool {
        self.scope.as_ref().is_some_and(|scope| self.queue == scoped_queue(REPLAY, filter, scope))
    }

    pub(crate) fn is_open(&self) -> bool {
        self.span.end == Offset::MAX
    }
}

fn scoped_queue(kind: &str, filter: &FilterBuf, scope: &Scope) -> QueueId {
    let mut parts = [filter, &scope.filter].into_iter().chain(&scope.except);
    private_queue(kind, &parts.join("\0"))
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
