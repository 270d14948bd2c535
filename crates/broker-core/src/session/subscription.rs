//! A session's subscriptions, and what each is still owed from the log.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::ops::Range;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use mqtt_codec::{FilterBuf, QoS, SubscribeOptions};
use segment_store::{Offset, QueueId};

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

    /// The offsets from `checkpoint` on that this subscription takes from its queue. A shared
    /// subscription takes none, since its group does the reading.
    pub(crate) fn owed(&self, checkpoint: Offset) -> Range<Offset> {
        let start = self.span.start.max(checkpoint);
        start..if self.is_shared() { start } else { self.span.end }
    }
}

/// One session's subscriptions, by queue.
#[derive(Debug, Default)]
pub(crate) struct Subscriptions {
    by_queue: IndexMap<QueueId, Subscription, RandomState>,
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

    /// Whether a message at `qos` in any of `queues` waits for the session.
    pub(crate) fn wait_at(&self, queues: impl Iterator<Item = QueueId>, qos: QoS) -> bool {
        queues.filter_map(|queue| self.get(queue)).any(|own| own.wish().waits_at(qos))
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

    pub(super) fn insert(&mut self, subscription: Subscription) {
        let queue = subscription.queue();
        self.remove(queue);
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
        let (Some(old), Some(special)) = (self.by_queue.swap_remove(&queue), &mut self.special)
        else {
            return;
        };
        special.groups.remove(&queue);
        special.draining.remove(&queue);
        if let Some(cursor) = old.retained {
            special.cursors.remove(&(cursor.as_of, queue));
        }
        self.special.take_if(|special| **special == Special::default());
    }
}
