//! The stored forms of sessions and shared groups.

use mqtt_codec::{FilterBuf, PacketId, QoS, TopicBuf};
use segment_store::{Offset, QueueId};

use crate::ids::{RETAINED_QUEUE, Sequence};
use crate::message::DeliveryOptions;
use crate::subscription::{Feed, Subscription};
use crate::time::Timestamp;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum SessionChange {
    Presence(Presence),
    Subscribed(Subscription),
    Unsubscribed(QueueId),
    Progress(Progress),
    /// A QoS 2 delivery was given its packet id.
    Published(Delivery),
    /// The client sent PUBREC for this delivery.
    Released(Sequence),
    /// The client sent PUBCOMP for this delivery, or refused it in PUBREC.
    Completed(Sequence),
    /// The client published at QoS 2 with this id. Usually the message's record says so instead.
    ReceiptHeld(PacketId),
    /// The client sent PUBREL for this id.
    ReceiptReleased(PacketId),
    /// Sets the feeds of the subscription with this queue id. `None` ends its narrowing.
    Narrowed(QueueId, Option<Vec<Feed>>),
    /// In a lane that keeps only the newest message of each topic, this one now waits.
    Latest(TopicBuf, LatestMessage),
    /// This topic's newest message has been sent, or has expired.
    LatestTaken(TopicBuf),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct LatestMessage {
    pub(crate) source: Source,
    pub(crate) options: DeliveryOptions,
    pub(crate) bytes: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Presence {
    /// The expiry that the client asked for, uncapped, since the broker's cap may change.
    pub(crate) expiry_secs: u32,
    /// When the connection closed. `None` if it is open, or was when the broker stopped.
    pub(crate) closed_at: Option<Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Progress {
    pub(crate) checkpoint: Offset,
    pub(crate) qos2_end: Offset,
    pub(crate) next_sequence: Sequence,
    pub(crate) deliveries: Vec<Delivery>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Delivery {
    pub(crate) sequence: Sequence,
    pub(crate) stage: Stage,
    pub(crate) source: Source,
    /// The options as first sent, even if the subscriptions change [MQTT-3.10.4-3].
    pub(crate) options: DeliveryOptions,
}

impl Delivery {
    /// The message's location if it is a *loan*: a QoS 1 message of a shared group, which returns
    /// to the group if this member leaves without acknowledging it.
    pub(crate) fn loan(&self) -> Option<(QueueId, Offset)> {
        let Source::Group(queue, offset) = self.source else { return None };
        (self.options.qos == QoS::AtLeastOnce).then_some((queue, offset))
    }
}

/// Where a delivery's message is kept, and on whose behalf it was sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    /// Not in the log. Only a session that ends with its connection has such deliveries.
    Unstored,
    Subscription(QueueId, Offset),
    Retained(Offset),
    Group(QueueId, Offset),
    /// From a history, or a dead letter that was replayed.
    Replayed(QueueId, Offset),
}

impl Source {
    pub(crate) fn location(self) -> Option<(QueueId, Offset)> {
        match self {
            Self::Unstored => None,
            Self::Subscription(queue, offset)
            | Self::Group(queue, offset)
            | Self::Replayed(queue, offset) => Some((queue, offset)),
            Self::Retained(offset) => Some((RETAINED_QUEUE, offset)),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Published on an earlier connection, and not yet on this one.
    ToResend,
    /// Awaits PUBACK or PUBREC.
    Published,
    /// Awaits PUBCOMP.
    Released,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct GroupProgress {
    pub(crate) filter: FilterBuf,
    pub(crate) checkpoint: Offset,
    /// Messages below the checkpoint that no member has acknowledged.
    pub(crate) unsettled: Vec<Offset>,
    /// Messages past the checkpoint that were given to a member at QoS 2.
    pub(crate) handed_over: Vec<Offset>,
}
