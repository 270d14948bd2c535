//! Every message ever sent to the broker. Each payload starts with the message's id.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Index, IndexMut};
use std::rc::Rc;

use mqtt_codec::QoS;

use super::{ClientId, Moment, Verdict};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct MessageId(usize);

#[derive(Debug, Clone)]
pub(crate) struct Content {
    pub(crate) topic: Rc<str>,
    pub(crate) qos: QoS,
    pub(crate) retain: bool,
    pub(crate) expiry_secs: Option<u32>,
    /// Payload bytes after the id. None for an empty payload, which clears a retained message.
    pub(crate) padding: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Source {
    /// A client, in the session that began at `session`.
    Client {
        id: ClientId,
        session: Moment,
    },
    Will(ClientId),
    Post {
        life: u32,
    },
}

/// Messages that must stay in order: those of one publisher, topic and QoS.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct StreamId(usize);

#[derive(Debug)]
pub(super) struct Message {
    pub(super) source: Source,
    pub(super) content: Content,
    pub(super) sent: Moment,
    pub(super) sent_ms: u64,
    /// The message takes effect before this moment, or never. `MAX` while that is unknown.
    pub(super) settled: Moment,
    /// The broker has accepted it durably.
    pub(super) is_acknowledged: bool,
    pub(super) is_refused: bool,
    pub(super) is_seen: bool,
    pub(super) times_sent: usize,
    /// The start of the connection on which it was last sent.
    pub(super) connection: Option<Moment>,
    /// Its stream, and its index there.
    pub(super) place: Option<(StreamId, usize)>,
    /// It cannot expire before this.
    lives_until_ms: u64,
}

#[derive(Debug, Default)]
pub(super) struct Messages {
    all: Vec<Message>,
    unsettled: Vec<MessageId>,
    stream_ids: BTreeMap<(Source, Rc<str>, QoS), StreamId>,
    streams: Vec<Vec<MessageId>>,
    pub(super) retained: BTreeMap<Rc<str>, Vec<MessageId>>,
}

impl Content {
    pub(crate) fn new(topic: &str, qos: QoS, padding: usize) -> Self {
        Self { topic: topic.into(), qos, retain: false, expiry_secs: None, padding: Some(padding) }
    }
}

impl Message {
    pub(super) fn acknowledge(&mut self, now: Moment) {
        (self.is_acknowledged, self.settled) = (true, self.settled.min(now));
    }

    /// Whether it certainly had no effect. A refused QoS 1 resend may follow an accepted copy.
    pub(super) fn is_void(&self) -> bool {
        self.is_refused && (self.times_sent == 1 || self.content.qos == QoS::ExactlyOnce)
    }

    /// Whether, once it has taken effect, its readers must get it.
    pub(super) fn must_be_kept(&self, now_ms: u64) -> bool {
        self.content.qos > QoS::AtMostOnce && self.can_arrive(now_ms)
    }

    /// Whether the message is neither refused, nor expired, nor empty and so unidentifiable.
    pub(super) fn can_arrive(&self, now_ms: u64) -> bool {
        !self.is_refused && self.content.padding.is_some() && now_ms < self.lives_until_ms
    }

    /// How many copies the broker may store, since it cannot recognise a resend at QoS 1.
    pub(super) fn copies(&self) -> usize {
        if self.content.qos == QoS::AtLeastOnce { self.times_sent } else { 1 }
    }

    pub(super) fn is_from(&self, client: ClientId) -> bool {
        matches!(self.source, Source::Client { id, .. } | Source::Will(id) if id == client)
    }
}

impl Messages {
    pub(super) fn add(
        &mut self,
        source: Source,
        content: Content,
        now: Moment,
        now_ms: u64,
    ) -> MessageId {
        let id = MessageId(self.all.len());
        let place = (!matches!(source, Source::Will(_))).then(|| {
            let key = (source, content.topic.clone(), content.qos);
            let stream = *self.stream_ids.entry(key).or_insert_with(|| {
                self.streams.push(Vec::new());
                StreamId(self.streams.len() - 1)
            });
            self.streams[stream.0].push(id);
            (stream, self.streams[stream.0].len() - 1)
        });
        if content.retain {
            self.retained.entry(content.topic.clone()).or_default().push(id);
        }
        let lifetime_ms = content.expiry_secs.map(|secs| 1000 * u64::from(secs));
        self.unsettled.push(id);
        self.all.push(Message {
            source,
            sent: now,
            sent_ms: now_ms,
            settled: Moment::MAX,
            is_acknowledged: false,
            is_refused: false,
            is_seen: false,
            times_sent: 1,
            connection: None,
            place,
            lives_until_ms: lifetime_ms.map_or(u64::MAX, |lifetime_ms| now_ms + lifetime_ms),
            content,
        });
        id
    }

    pub(super) fn payload(&self, id: MessageId) -> Vec<u8> {
        let Some(padding) = self[id].content.padding else { return Vec::new() };
        let mut payload = format!("{id} ").into_bytes();
        let period = Vec::from_iter((id.0..id.0 + padding.min(251)).map(|index| index as u8));
        payload.extend_from_slice(&period.repeat(padding.div_ceil(251))[..padding]);
        payload
    }

    /// The message with exactly this topic and payload. `None` if it clears a retained message.
    pub(super) fn identify(&self, topic: &str, payload: &[u8]) -> Verdict<Option<MessageId>> {
        let found = if payload.is_empty() {
            let mut retained = self.retained.get(topic).into_iter().flatten();
            retained.any(|id| self[*id].content.padding.is_none()).then_some(None)
        } else {
            let name = payload.split(|byte| *byte == b' ').next().unwrap_or_default();
            let index =
                str::from_utf8(name).ok().and_then(|name| name.strip_prefix('m')?.parse().ok());
            let id = index.filter(|index| *index < self.all.len()).map(MessageId);
            id.filter(|id| *self[*id].content.topic == *topic && self.payload(*id) == payload)
                .map(Some)
        };
        found.ok_or_else(|| format!("nobody sent \"{}\" to {topic:?}", payload.escape_ascii()))
    }

    pub(super) fn settle_where(&mut self, now: Moment, is_over: impl Fn(&Message) -> bool) {
        self.unsettled.retain(|id| {
            let message = &mut self.all[id.0];
            if is_over(message) {
                message.settled = message.settled.min(now);
            }
            message.settled == Moment::MAX
        });
    }

    pub(super) fn newest_first(&self) -> impl Iterator<Item = &Message> {
        self.all.iter().rev()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (MessageId, &Message)> {
        (0..).map(MessageId).zip(&self.all)
    }

    /// The messages that their readers must have received, once everything has drained.
    pub(super) fn promised(&self, now_ms: u64) -> impl Iterator<Item = (MessageId, &Message)> {
        self.iter()
            .filter(move |(_, message)| message.is_acknowledged && message.must_be_kept(now_ms))
    }
}

/// How far one reader has come in each stream.
#[derive(Debug, Default)]
pub(super) struct Cursors(BTreeMap<StreamId, usize>);

impl Cursors {
    /// Moves the cursor past `id`, and returns the earlier messages of its stream that this skips.
    /// `None` if the cursor was already past `id`.
    pub(super) fn pass<'a>(
        &mut self,
        id: MessageId,
        messages: &'a Messages,
    ) -> Option<&'a [MessageId]> {
        let Some((stream, index)) = messages[id].place else { return Some(&[]) };
        let cursor = self.0.entry(stream).or_default();
        let earlier = messages.streams[stream.0].get(*cursor..index)?;
        *cursor = index + 1;
        Some(earlier)
    }
}

impl Index<MessageId> for Messages {
    type Output = Message;

    fn index(&self, id: MessageId) -> &Message {
        &self.all[id.0]
    }
}

impl IndexMut<MessageId> for Messages {
    fn index_mut(&mut self, id: MessageId) -> &mut Message {
        &mut self.all[id.0]
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "m{}", self.0)
    }
}
