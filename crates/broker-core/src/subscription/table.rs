//! One session's subscriptions, with indexes of the few that are in an unusual state.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use mqtt_codec::QoS;
use segment_store::{Offset, QueueId, Record};

use super::{
    Feed, FeedView, RetainedCursor, Subscription, scope_memory_bytes, subscription_memory_bytes,
};

#[derive(Debug, Default)]
pub(crate) struct Subscriptions {
    by_queue: IndexMap<QueueId, Subscription, RandomState>,
    memory_bytes: usize,
    /// `None` while every index is empty, as it is for most sessions.
    indexes: Option<Box<Indexes>>,
}

/// Indexes of the subscriptions that are shared, narrowed, draining or owed retained messages.
#[derive(Debug, Default, PartialEq, Eq)]
struct Indexes {
    /// The subscriptions with a retained cursor, oldest first.
    cursors: BTreeSet<(Offset, QueueId)>,
    groups: BTreeSet<QueueId>,
    /// The subscriptions that were lowered to QoS 0 and still have a backlog to drain.
    draining: BTreeSet<QueueId>,
    /// The feeds of each narrowed subscription.
    feeds: BTreeMap<QueueId, Vec<Feed>>,
    /// Maps a feed's queue to its subscription's queue and its index in `feeds`.
    feed_owners: BTreeMap<QueueId, (QueueId, usize)>,
    /// The subscriptions with a feed that a change of rights has closed, and that has yet to drain.
    closing: BTreeSet<QueueId>,
}

impl Subscriptions {
    pub(crate) fn len(&self) -> usize {
        self.by_queue.len()
    }

    pub(crate) fn at(&self, index: usize) -> Option<&Subscription> {
        self.by_queue.get_index(index).map(|(_, subscription)| subscription)
    }

    pub(crate) fn get(&self, queue: QueueId) -> Option<&Subscription> {
        self.by_queue.get(&queue)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (QueueId, &Subscription)> {
        self.by_queue.iter().map(|(queue, subscription)| (*queue, subscription))
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    #[inline]
    pub(crate) fn feed(&self, queue: QueueId) -> Option<FeedView<'_>> {
        if let Some(indexes) = &self.indexes {
            if let Some(&(owner, index)) = indexes.feed_owners.get(&queue) {
                return Some(FeedView::of(self.get(owner)?, &indexes.feeds[&owner][index]));
            }
            if indexes.feeds.contains_key(&queue) {
                return None;
            }
        }
        Some(FeedView::whole(self.get(queue)?, queue))
    }

    pub(crate) fn feeds(&self) -> impl Iterator<Item = FeedView<'_>> {
        self.iter().flat_map(|(queue, subscription)| self.views(queue, subscription))
    }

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
        self.indexes.as_ref()?.feeds.get(&queue).map(Vec::as_slice)
    }

    /// Every narrowed subscription, with its feeds.
    pub(crate) fn narrowed(&self) -> impl Iterator<Item = (QueueId, &[Feed])> {
        let all = self.indexes.iter().flat_map(|indexes| &indexes.feeds);
        all.map(|(queue, feeds)| (*queue, feeds.as_slice()))
    }

    pub(crate) fn closing(&self) -> impl Iterator<Item = QueueId> {
        self.indexes.iter().flat_map(|indexes| &indexes.closing).copied()
    }

    /// Whether `record`, a message at `qos`, is part of the session's backlog.
    pub(crate) fn is_waiting(&self, record: Record<'_>, qos: QoS) -> bool {
        let mut feeds = record.queues().filter_map(|queue| self.feed(queue));
        feeds.any(|feed| record.offset() < feed.span.end && feed.subscription.takes_stored(qos))
    }

    /// Whether QoS 0 messages in any of `queues` wait for the session.
    pub(crate) fn keep_qos0_in(&self, queues: &[QueueId]) -> bool {
        let mut feeds = queues.iter().filter_map(|queue| self.feed(*queue));
        feeds.any(|feed| feed.subscription.takes_stored(QoS::AtMostOnce))
    }

    /// Whether `record` comes through a subscription that began with a replay.
    pub(crate) fn is_for_replay(&self, record: Record<'_>) -> bool {
        record
            .queues()
            .filter_map(|queue| self.feed(queue))
            .any(|feed| feed.subscription.is_replay())
    }

    /// The queues of the shared groups that the session belongs to.
    pub(crate) fn groups(&self) -> impl Iterator<Item = QueueId> {
        self.indexes.iter().flat_map(|indexes| &indexes.groups).copied()
    }

    #[inline]
    pub(crate) fn has_cursor(&self) -> bool {
        self.indexes.as_ref().is_some_and(|indexes| !indexes.cursors.is_empty())
    }

    /// A subscription that was lowered to QoS 0 while its session was behind.
    pub(crate) fn next_draining(&self) -> Option<&Subscription> {
        self.get(*self.indexes.as_ref()?.draining.first()?)
    }

    /// The oldest subscription that is owed retained messages.
    pub(crate) fn next_cursor(&self) -> Option<(&Subscription, &RetainedCursor)> {
        let subscription = self.get(self.indexes.as_ref()?.cursors.first()?.1)?;
        Some((subscription, subscription.retained.as_deref()?))
    }

    /// The offset from which messages wait behind retained ones, or `Offset::MAX` if none is owed.
    pub(crate) fn retained_from(&self) -> Offset {
        self.next_cursor().map_or(Offset::MAX, |(_, cursor)| cursor.as_of)
    }

    /// Adds a subscription. If it replaces another, it takes over that one's feeds.
    pub(crate) fn insert(&mut self, subscription: Subscription) {
        let queue = subscription.queue();
        self.remove_entry(queue);
        self.memory_bytes += subscription_memory_bytes(subscription.filter.as_str());
        if let Some(cursor) = &subscription.retained {
            self.indexes.get_or_insert_default().cursors.insert((cursor.as_of, queue));
        }
        if subscription.is_shared() {
            self.indexes.get_or_insert_default().groups.insert(queue);
        }
        if subscription.is_paced()
            && subscription.options.qos == QoS::AtMostOnce
            && !subscription.is_replay()
        {
            self.indexes.get_or_insert_default().draining.insert(queue);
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
        if let Some(indexes) = &mut self.indexes {
            for old in indexes.feeds.remove(&queue).unwrap_or_default() {
                indexes.feed_owners.remove(&old.queue);
                self.memory_bytes -= old.scope.as_ref().map_or(0, scope_memory_bytes);
            }
            indexes.closing.remove(&queue);
        }
        if let Some(feeds) = feeds.filter(|_| self.by_queue.contains_key(&queue)) {
            let indexes = self.indexes.get_or_insert_default();
            self.memory_bytes +=
                feeds.iter().flat_map(|feed| &feed.scope).map(scope_memory_bytes).sum::<usize>();
            let owners = feeds.iter().enumerate().map(|(index, feed)| (feed.queue, (queue, index)));
            indexes.feed_owners.extend(owners);
            indexes.closing.extend((!feeds.iter().all(Feed::is_open)).then_some(queue));
            indexes.feeds.insert(queue, feeds);
        }
        self.indexes.take_if(|indexes| **indexes == Indexes::default());
    }

    fn remove_entry(&mut self, queue: QueueId) {
        let Some(old) = self.by_queue.swap_remove(&queue) else { return };
        self.memory_bytes -= subscription_memory_bytes(old.filter.as_str());
        let Some(indexes) = &mut self.indexes else { return };
        indexes.groups.remove(&queue);
        indexes.draining.remove(&queue);
        if let Some(cursor) = old.retained {
            indexes.cursors.remove(&(cursor.as_of, queue));
        }
        self.indexes.take_if(|indexes| **indexes == Indexes::default());
    }
}
