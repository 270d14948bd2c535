//! One session's subscriptions, with indexes of the few that need attention.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use mqtt_codec::QoS;
use segment_store::{Offset, QueueId, Record};

use super::{
    Feed, FeedView, RetainedCursor, Subscription, scope_memory_bytes, subscription_memory_bytes,
};

/// One session's subscriptions, by queue.
#[derive(Debug, Default)]
pub(crate) struct Subscriptions {
    by_queue: IndexMap<QueueId, Subscription, RandomState>,
    memory_bytes: usize,
    /// None while all of these are empty, as they are for most sessions.
    special: Option<Box<Special>>,
}

/// The subscriptions that need looking after.
#[derive(Debug, Default, PartialEq, Eq)]
struct Special {
    /// Those with a retained cursor, in the order that they were made.
    cursors: BTreeSet<(Offset, QueueId)>,
    groups: BTreeSet<QueueId>,
    /// Those at QoS 0 that are still paced.
    draining: BTreeSet<QueueId>,
    /// The feeds of those that are narrowed.
    feeds: BTreeMap<QueueId, Vec<Feed>>,
    /// For the queue of each of those feeds: its subscription's queue, and its index among them.
    feed_owners: BTreeMap<QueueId, (QueueId, usize)>,
    /// Those that have a closed feed.
    closing: BTreeSet<QueueId>,
}

impl Subscriptions {
    pub(crate) fn len(&self) -> usize {
        self.by_queue.len()
    }

    pub(crate) fn at(&self, index: usize) -> Option<&Subscription> {
        self.by_queue.get_index(index).map(|(_, own)| own)
    }

    pub(crate) fn get(&self, queue: QueueId) -> Option<&Subscription> {
        self.by_queue.get(&queue)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (QueueId, &Subscription)> {
        self.by_queue.iter().map(|(queue, subscription)| (*queue, subscription))
    }

    /// About what they take of the heap.
    pub(crate) fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    /// The feed that reads `queue`, if there is one.
    #[inline]
    pub(crate) fn feed(&self, queue: QueueId) -> Option<FeedView<'_>> {
        if let Some(special) = &self.special {
            if let Some(&(owner, index)) = special.feed_owners.get(&queue) {
                return Some(FeedView::of(self.get(owner)?, &special.feeds[&owner][index]));
            }
            if special.feeds.contains_key(&queue) {
                return None;
            }
        }
        Some(FeedView::whole(self.get(queue)?, queue))
    }

    /// The feeds of every subscription.
    pub(crate) fn feeds(&self) -> impl Iterator<Item = FeedView<'_>> {
        self.iter().flat_map(|(queue, subscription)| self.views(queue, subscription))
    }

    /// The feeds of the subscription to `queue`.
    pub(crate) fn feeds_of(&self, queue: QueueId) -> impl Iterator<Item = FeedView<'_>> {
        self.get(queue).into_iter().flat_map(move |subscription| self.views(queue, subscription))
    }

    fn views<'a>(
        &'a self,
        queue: QueueId,
        subscription: &'a Subscription,
    ) -> impl Iterator<Item = FeedView<'a>> {
        let narrowed = self.narrowing(queue);
        let whole = narrowed.is_none().then(|| FeedView::whole(subscription, queue));
        let feeds = narrowed.unwrap_or_default().iter();
        whole.into_iter().chain(feeds.map(move |feed| FeedView::of(subscription, feed)))
    }

    /// The feeds of the subscription to `queue`, if it is narrowed.
    pub(crate) fn narrowing(&self, queue: QueueId) -> Option<&[Feed]> {
        self.special.as_ref()?.feeds.get(&queue).map(Vec::as_slice)
    }

    /// Every narrowed subscription, with its feeds.
    pub(crate) fn narrowed(&self) -> impl Iterator<Item = (QueueId, &[Feed])> {
        let all = self.special.iter().flat_map(|special| &special.feeds);
        all.map(|(queue, feeds)| (*queue, feeds.as_slice()))
    }

    /// The subscriptions that have a closed feed.
    pub(crate) fn closing(&self) -> impl Iterator<Item = QueueId> {
        self.special.iter().flat_map(|special| &special.closing).copied()
    }

    /// Whether `record`, a message at `qos`, is part of the session's backlog.
    pub(crate) fn is_waiting(&self, record: Record<'_>, qos: QoS) -> bool {
        let mut feeds = record.queues().filter_map(|queue| self.feed(queue));
        feeds
            .any(|feed| record.offset() < feed.span.end && feed.subscription.wanted().waits_at(qos))
    }

    /// Whether QoS 0 messages in any of `queues` wait for the session.
    pub(crate) fn keep_qos0_in(&self, queues: &[QueueId]) -> bool {
        let mut feeds = queues.iter().filter_map(|queue| self.feed(*queue));
        feeds.any(|feed| feed.subscription.wanted().waits_at(QoS::AtMostOnce))
    }

    /// The queues of the shared groups that the session belongs to.
    pub(crate) fn groups(&self) -> impl Iterator<Item = QueueId> {
        self.special.iter().flat_map(|special| &special.groups).copied()
    }

    #[inline]
    pub(crate) fn has_cursor(&self) -> bool {
        self.special.as_ref().is_some_and(|special| !special.cursors.is_empty())
    }

    /// A subscription that was lowered to QoS 0 while its session was behind.
    pub(crate) fn next_draining(&self) -> Option<&Subscription> {
        self.get(*self.special.as_ref()?.draining.first()?)
    }

    /// The oldest subscription that is owed retained messages.
    pub(crate) fn next_cursor(&self) -> Option<(&Subscription, &RetainedCursor)> {
        let subscription = self.get(self.special.as_ref()?.cursors.first()?.1)?;
        Some((subscription, subscription.retained.as_deref()?))
    }

    /// A subscription that replaces another takes over its feeds.
    pub(crate) fn insert(&mut self, subscription: Subscription) {
        let queue = subscription.queue();
        self.remove_entry(queue);
        self.memory_bytes += subscription_memory_bytes(subscription.filter.as_str());
        if let Some(cursor) = &subscription.retained {
            self.special.get_or_insert_default().cursors.insert((cursor.as_of, queue));
        }
        if subscription.is_shared() {
            self.special.get_or_insert_default().groups.insert(queue);
        }
        if subscription.is_paced() && subscription.options.qos == QoS::AtMostOnce {
            self.special.get_or_insert_default().draining.insert(queue);
        }
        if self.by_queue.is_empty() {
            // Most devices have one subscription, and there are many devices.
            self.by_queue.reserve_exact(1);
        }
        self.by_queue.insert(queue, subscription);
    }

    pub(crate) fn remove(&mut self, queue: QueueId) {
        self.set_feeds(queue, None);
        self.remove_entry(queue);
    }

    pub(crate) fn set_feeds(&mut self, queue: QueueId, feeds: Option<Vec<Feed>>) {
        if let Some(special) = &mut self.special {
            for old in special.feeds.remove(&queue).unwrap_or_default() {
                special.feed_owners.remove(&old.queue);
                self.memory_bytes -= old.scope.as_ref().map_or(0, scope_memory_bytes);
            }
            special.closing.remove(&queue);
        }
        if let Some(feeds) = feeds.filter(|_| self.by_queue.contains_key(&queue)) {
            let special = self.special.get_or_insert_default();
            self.memory_bytes +=
                feeds.iter().flat_map(|feed| &feed.scope).map(scope_memory_bytes).sum::<usize>();
            let owners = feeds.iter().enumerate().map(|(index, feed)| (feed.queue, (queue, index)));
            special.feed_owners.extend(owners);
            special.closing.extend((!feeds.iter().all(Feed::is_open)).then_some(queue));
            special.feeds.insert(queue, feeds);
        }
        self.special.take_if(|special| **special == Special::default());
    }

    fn remove_entry(&mut self, queue: QueueId) {
        let Some(old) = self.by_queue.swap_remove(&queue) else { return };
        self.memory_bytes -= subscription_memory_bytes(old.filter.as_str());
        let Some(special) = &mut self.special else { return };
        special.groups.remove(&queue);
        special.draining.remove(&queue);
        if let Some(cursor) = old.retained {
            special.cursors.remove(&(cursor.as_of, queue));
        }
        self.special.take_if(|special| **special == Special::default());
    }
}
