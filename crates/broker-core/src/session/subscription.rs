//! A session's subscriptions, and what each is still owed from the log.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::ops::Range;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use mqtt_codec::{FilterBuf, QoS, SubscribeOptions};
use segment_store::{Offset, QueueId, Record};

use super::{Feed, FeedView};
use crate::fetch::Position;
use crate::message::Wish;
use crate::retained::RetainedCursor;
use crate::router::Keeps;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Subscription {
    pub(crate) filter: FilterBuf,
    pub(crate) options: SubscribeOptions,
    pub(crate) id: Option<NonZeroU32>,
    /// For a bridge: messages at this QoS or above are sent at the subscription's own.
    pub(crate) raises_from: Option<QoS>,
    /// The part of the filter's queue that this subscription takes: all from when it was made. At
    /// QoS 0 it is empty, and messages come live or not at all, once any backlog has drained.
    pub(crate) span: Range<Offset>,
    /// The retained messages that it has yet to be sent.
    pub(crate) retained: Option<Box<RetainedCursor>>,
}

impl Subscription {
    pub(crate) fn queue(&self) -> QueueId {
        QueueId::named(self.filter.as_str())
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.filter.as_filter().shared().is_some()
    }

    pub(crate) fn wish(&self) -> Wish {
        Wish { options: self.options, id: self.id, raises_from: self.raises_from }
    }

    pub(crate) fn keeps(&self, is_session_persistent: bool) -> Keeps {
        match self.raises_from {
            _ if !is_session_persistent || self.options.qos == QoS::AtMostOnce => Keeps::Nothing,
            Some(QoS::AtMostOnce) => Keeps::Everything,
            _ => Keeps::Acknowledged,
        }
    }

    /// Whether QoS 1 and 2 messages wait in the log for it when its client has no room.
    pub(crate) fn is_paced(&self) -> bool {
        !self.span.is_empty()
    }

    /// The span of a subscription at `qos` that replaces `old`. What was waiting for the old one
    /// still arrives [MQTT-3.8.4-3], and new messages queue behind it.
    pub(crate) fn span(
        old: Option<&Self>,
        qos: QoS,
        position: Position,
        now: Offset,
    ) -> Range<Offset> {
        match old.filter(|old| old.is_paced()) {
            Some(old) if qos > QoS::AtMostOnce || position != Position::Live => old.span.clone(),
            _ => now..if qos > QoS::AtMostOnce { Offset::MAX } else { now },
        }
    }

    /// The offsets from `checkpoint` on that this subscription takes, if it is not narrowed.
    pub(crate) fn owed(&self, checkpoint: Offset) -> Range<Offset> {
        FeedView::whole(self, self.queue()).owed(checkpoint)
    }
}

/// About what a subscription to `filter` takes of the heap, with a route of its own.
pub(crate) fn subscription_memory_bytes(filter: &str) -> usize {
    // Each level of a wildcard filter is a node of the router's trie, with a copy of its text.
    let levels = if filter.contains(['+', '#']) { filter.split('/').count() } else { 0 };
    300 + 2 * filter.len() + 100 * levels
}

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
        feeds.any(|feed| record.offset() < feed.span.end && feed.subscription.wish().waits_at(qos))
    }

    /// Whether QoS 0 messages in any of `queues` wait for the session.
    pub(crate) fn keep_qos0_in(&self, queues: &[QueueId]) -> bool {
        let mut feeds = queues.iter().filter_map(|queue| self.feed(*queue));
        feeds.any(|feed| feed.subscription.wish().waits_at(QoS::AtMostOnce))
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
    pub(super) fn insert(&mut self, subscription: Subscription) {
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

    pub(super) fn remove(&mut self, queue: QueueId) {
        self.set_feeds(queue, None);
        self.remove_entry(queue);
    }

    pub(super) fn set_feeds(&mut self, queue: QueueId, feeds: Option<Vec<Feed>>) {
        if let Some(special) = &mut self.special {
            for old in special.feeds.remove(&queue).unwrap_or_default() {
                special.feed_owners.remove(&old.queue);
            }
            special.closing.remove(&queue);
        }
        if let Some(feeds) = feeds.filter(|_| self.by_queue.contains_key(&queue)) {
            let special = self.special.get_or_insert_default();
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
