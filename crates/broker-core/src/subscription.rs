//! A subscription, and what it is still owed from the log.

mod feed;
mod table;

use std::num::NonZeroU32;
use std::ops::Range;

use mqtt_codec::{FilterBuf, QoS, SubscribeOptions, TopicBuf};
use segment_store::{Offset, QueueId};

pub(crate) use self::feed::{Feed, FeedView, scope_memory_bytes};
pub(crate) use self::table::Subscriptions;
use crate::message::SubscriptionOptions;
use crate::position::Position;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Subscription {
    pub(crate) filter: FilterBuf,
    pub(crate) options: SubscribeOptions,
    pub(crate) id: Option<NonZeroU32>,
    pub(crate) purpose: Purpose,
    /// The offsets of the filter's queue that this subscription takes, from its creation on. At QoS
    /// 0 the span is empty once any backlog has drained, and messages come live or not at all.
    pub(crate) span: Range<Offset>,
    /// Present while retained messages remain to be sent to this subscription.
    pub(crate) retained: Option<Box<RetainedCursor>>,
}

/// What a subscription takes besides what MQTT gives it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Purpose {
    Plain,
    /// For a bridge: messages at this QoS or above are raised to the subscription's QoS.
    Bridge(QoS),
    /// It began with a replay from this position. Whatever a history keeps waits for it, even at
    /// QoS 0, so that no gap opens while it goes through the past.
    Replay(Box<Position>),
}

impl Subscription {
    #[inline]
    pub(crate) fn is_replay(&self) -> bool {
        matches!(self.purpose, Purpose::Replay(_))
    }

    pub(crate) fn raises_from(&self) -> Option<QoS> {
        if let Purpose::Bridge(qos) = self.purpose { Some(qos) } else { None }
    }

    /// Whether it takes a message that was published at `qos`, and is in one of its queues.
    #[inline]
    pub(crate) fn takes_stored(&self, qos: QoS) -> bool {
        self.wanted().waits_at(qos) || self.is_replay()
    }

    pub(crate) fn queue(&self) -> QueueId {
        QueueId::named(self.filter.as_str())
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.filter.as_filter().shared().is_some()
    }

    pub(crate) fn wanted(&self) -> SubscriptionOptions {
        let (raises_from, is_replay) = (self.raises_from(), self.is_replay());
        SubscriptionOptions { options: self.options, id: self.id, raises_from, is_replay }
    }

    pub(crate) fn keeps(&self, is_session_persistent: bool) -> Keeps {
        match self.raises_from() {
            _ if !is_session_persistent || self.options.qos == QoS::AtMostOnce => Keeps::Nothing,
            Some(QoS::AtMostOnce) => Keeps::Everything,
            _ => Keeps::Acknowledged,
        }
    }

    /// Whether the subscription is *paced*: its QoS 1 and 2 messages wait in the log if they must.
    pub(crate) fn is_paced(&self) -> bool {
        !self.span.is_empty()
    }

    /// The span of a subscription at `qos` that replaces `old`. What was waiting for the old one
    /// still arrives [MQTT-3.8.4-3], and new messages queue behind it.
    pub(crate) fn span(old: Option<&Self>, qos: QoS, is_live: bool, now: Offset) -> Range<Offset> {
        match old.filter(|old| old.is_paced()) {
            Some(old) if qos > QoS::AtMostOnce || !is_live => old.span.clone(),
            _ => now..if qos > QoS::AtMostOnce { Offset::MAX } else { now },
        }
    }
}

/// The estimated heap size of a subscription to `filter`, if it shares its route with no other.
pub(crate) fn subscription_memory_bytes(filter: &str) -> usize {
    // Each level of a wildcard filter is a node of the router's trie, with a copy of its text.
    let levels = if filter.contains(['+', '#']) { filter.split('/').count() } else { 0 };
    300 + 2 * filter.len() + 100 * levels
}

/// Which messages must be stored durably for a subscription.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Keeps {
    Nothing,
    /// The messages at QoS 1 and 2.
    Acknowledged,
    Everything,
}

/// A new subscription's progress through the retained messages, in topic order.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct RetainedCursor {
    /// The log's end when the subscription was made. Later values arrive as ordinary messages.
    pub(crate) as_of: Offset,
    /// The last topic that was sent or skipped.
    pub(crate) after: Option<TopicBuf>,
}
