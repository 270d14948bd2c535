//! One view of sessions, shared groups and dispatchers as readers, to list, measure and cut them.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use mqtt_codec::{FilterBuf, TopicBuf};
use segment_store::{Offset, QueueId};

use super::{Dispatching, Sessions, SharedGroups};
use crate::context::Context;
use crate::event::{Subject, is_event_topic, may_match_events};
use crate::ids::ReaderId;
use crate::log::{Source, Stage};
use crate::reader::{BacklogStats, Count, Reader, Span, Stretch};
use crate::routing::{QueueBacklog, Router};

/// Finding each `Stretch` of a session's backlog scans all its subscriptions. A backlog with more
/// stretches than this is measured as one `Span` instead, in a read of its own.
const MAX_STRETCHES: usize = 16;

/// A position in the list of all readers. Groups and topic queues are walked backwards, because
/// removing one moves the last into its place: an entry may be visited twice, but not missed.
#[derive(Debug, Clone, Copy)]
pub(crate) enum ListPosition {
    Sessions { from: usize },
    Groups { below: usize },
    Topics { below: usize },
    End,
}

impl ListPosition {
    pub(crate) const FIRST: Self = Self::Sessions { from: 0 };

    /// Adds the readers at this position to `ids`, and returns the next position.
    pub(crate) fn list(self, readers: &Readers<'_>, ids: &mut Vec<ReaderId>) -> Self {
        match self {
            Self::Sessions { from } if from < readers.sessions.slot_count() => {
                ids.extend(readers.sessions.id_at(from).map(ReaderId::Session));
                Self::Sessions { from: from + 1 }
            }
            Self::Sessions { .. } => Self::Groups { below: readers.groups.len() },
            Self::Groups { below: 0 } => Self::Topics { below: readers.dispatching.topics.len() },
            Self::Groups { below } => {
                ids.extend(readers.groups.queue_at(below - 1).map(ReaderId::Group));
                Self::Groups { below: below - 1 }
            }
            Self::Topics { below: 0 } | Self::End => Self::End,
            Self::Topics { below } => {
                let dispatchers = readers.dispatching.readers_at(below - 1);
                ids.extend(dispatchers.map(|(id, queue)| ReaderId::Dispatcher(id, queue)));
                Self::Topics { below: below - 1 }
            }
        }
    }
}

/// Names a session, group or dispatcher that messages wait for. `Display` quotes users' text.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReaderName {
    /// The session of this client id, and of this user if it has one.
    Session(Arc<str>, Option<Arc<str>>),
    /// The shared group of this `$share/` filter.
    Group(FilterBuf),
    /// A dispatcher, in one topic.
    Dispatcher {
        /// The dispatcher's name.
        name: String,
        /// The topic, or `None` for the queue of the dispatcher's replayed dead letters.
        topic: Option<TopicBuf>,
    },
}

impl fmt::Display for ReaderName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Session(client_id, None) => write!(f, "session {client_id:?}"),
            Self::Session(client_id, Some(user)) => {
                write!(f, "session {client_id:?} of user {user:?}")
            }
            Self::Group(filter) => write!(f, "group {:?}", filter.as_str()),
            Self::Dispatcher { name, topic: Some(topic) } => {
                write!(f, "dispatcher {name:?} on {:?}", topic.as_str())
            }
            Self::Dispatcher { name, topic: None } => {
                write!(f, "dispatcher {name:?} on its replayed dead letters")
            }
        }
    }
}

pub(crate) struct Readers<'a> {
    pub(crate) cx: &'a mut Context,
    pub(crate) sessions: &'a mut Sessions,
    pub(crate) groups: &'a mut SharedGroups,
    pub(crate) dispatching: &'a mut Dispatching,
    pub(crate) router: &'a Router,
}

impl Readers<'_> {
    pub(crate) fn ids(&self) -> Vec<ReaderId> {
        let (mut position, mut ids) = (ListPosition::FIRST, Vec::new());
        while !matches!(position, ListPosition::End) {
            position = position.list(self, &mut ids);
        }
        ids
    }

    pub(crate) fn get(&mut self, id: ReaderId) -> Option<&mut Reader> {
        match id {
            ReaderId::Session(id) => Some(&mut self.sessions.get_mut(id)?.reader),
            ReaderId::Group(queue) => Some(&mut self.groups.get_mut(queue)?.reader),
            ReaderId::Dispatcher(id, queue) => self.dispatching.reader(id, queue),
        }
    }

    /// The name of a reader, which must exist.
    pub(crate) fn name(&self, id: ReaderId) -> ReaderName {
        match id {
            ReaderId::Session(id) => {
                let session = &self.sessions[id];
                ReaderName::Session(session.client_id.clone(), session.user().map(Into::into))
            }
            ReaderId::Group(queue) => {
                ReaderName::Group(self.groups.get(queue).expect("the group exists").filter.clone())
            }
            ReaderId::Dispatcher(id, queue) => {
                let topic = self.dispatching.topics.get(queue).and_then(|topic| topic.name());
                let name = self.dispatching.dispatcher_name(id).into();
                ReaderName::Dispatcher { name, topic: topic.cloned() }
            }
        }
    }

    /// A reader, which must exist, as events name it.
    pub(crate) fn subject(&self, id: ReaderId) -> Subject {
        match self.name(id) {
            ReaderName::Session(client_id, user) => Subject { client_id, user, address: None },
            ReaderName::Group(filter) => Subject::named(filter.as_str()),
            ReaderName::Dispatcher { name, .. } => Subject::dispatcher(&name),
        }
    }

    /// Whether the backlog of a reader, which must exist, may hold events.
    pub(crate) fn may_hold_events(&self, id: ReaderId) -> bool {
        self.router.may_want_events()
            && match id {
                ReaderId::Session(id) => {
                    let mut subscriptions = self.sessions[id].subscriptions().iter();
                    subscriptions.any(|(_, subscription)| may_match_events(&subscription.filter))
                }
                ReaderId::Group(queue) => {
                    self.groups.get(queue).is_some_and(|group| may_match_events(&group.filter))
                }
                ReaderId::Dispatcher(_, queue) => {
                    let topic = self.dispatching.topics.get(queue).and_then(|topic| topic.name());
                    topic.is_some_and(|topic| is_event_topic(topic.as_str()))
                }
            }
    }

    /// Each of a reader's queues that may hold messages for it from `start` on.
    pub(crate) fn backlogs(&self, id: ReaderId, start: Offset) -> Vec<QueueBacklog> {
        let (queue, end) = match id {
            ReaderId::Session(id) => {
                return self.router.backlogs(self.sessions[id].subscriptions(), start);
            }
            ReaderId::Group(queue) => {
                let route =
                    self.groups.get(queue).and_then(|group| self.router.find(&group.filter));
                (queue, route.map(|route| self.router[route].end))
            }
            ReaderId::Dispatcher(id, queue) => {
                let Some(topic) = self.dispatching.topics.get(queue) else { return Vec::new() };
                let past = topic.rewound().find(|(dispatcher, ..)| *dispatcher == id);
                let past = past
                    .and_then(|(_, queue, range)| QueueBacklog::within(queue, start..range.end));
                return QueueBacklog::within(queue, start..topic.end())
                    .into_iter()
                    .chain(past)
                    .collect();
            }
        };
        Vec::from_iter(QueueBacklog::within(queue, start..end.unwrap_or(start)))
    }

    /// The stored messages that a reader has sent and may have to resend. A dispatcher has none,
    /// since its checkpoint passes a message only once the consumer has accepted it.
    pub(crate) fn unacknowledged(&self, id: ReaderId) -> Vec<(QueueId, Offset)> {
        match id {
            ReaderId::Session(id) => self.sessions[id].inflight.unreceived().collect(),
            ReaderId::Group(queue) => {
                let Some(group) = self.groups.get(queue) else { return Vec::new() };
                let locate = |offset| (group.replayed_through(offset).unwrap_or(queue), offset);
                group.unsettled().map(locate).collect()
            }
            ReaderId::Dispatcher(..) => Vec::new(),
        }
    }

    /// A reader's checkpoint and the count of its backlog, if it is behind and has been counted.
    pub(crate) fn count(&mut self, id: ReaderId) -> Option<(Offset, &mut Count)> {
        let reader = self.get(id)?;
        Some((reader.behind_at()?, reader.count.as_mut()?))
    }

    /// A reader's backlog as last counted, less what it has taken since.
    pub(crate) fn backlog_stats(&mut self, id: ReaderId) -> BacklogStats {
        let mut stats = self.in_flight(id);
        if let ReaderId::Session(id) = id
            && let Some(latest) = self.sessions.get_mut(id).and_then(|session| session.latest())
        {
            for (_, message) in latest.iter() {
                let (bytes, oldest) = (message.bytes as u64, message.source.location().unzip().1);
                stats += BacklogStats { messages: 1, bytes, oldest, ..BacklogStats::default() };
            }
        }
        let skipped = self.get(id).and_then(|reader| {
            let counted = reader.behind_at()?..reader.count.as_ref()?.end;
            Some(reader.detour()?.skipped.iter().filter(|offset| counted.contains(offset)).count()
                as i64)
        });
        if let Some((checkpoint, count)) = self.count(id)
            && checkpoint < count.end
            && count.messages > skipped.unwrap_or(0)
        {
            stats += BacklogStats {
                messages: (count.messages - skipped.unwrap_or(0)).cast_unsigned(),
                bytes: count.bytes.max(0).cast_unsigned(),
                oldest: Some(checkpoint),
                has_growing: count.is_growing,
                ..BacklogStats::default()
            };
        }
        stats
    }

    /// The relative cost of visiting a reader. A session with one subscription weighs 2.
    pub(crate) fn weight(&mut self, id: ReaderId) -> usize {
        let ReaderId::Session(id) = id else { return 2 };
        let session = self.sessions.get_mut(id);
        session.map_or(1, |session| 1 + session.subscriptions().len() + session.inflight.len() / 16)
    }

    /// The queues in which the backlog of a session or group can still grow.
    pub(crate) fn open_queues(&mut self, id: ReaderId) -> Vec<QueueId> {
        match (id, self.get(id).and_then(|reader| reader.behind_at())) {
            (ReaderId::Group(queue), _) => vec![queue],
            (ReaderId::Session(_), Some(checkpoint)) => {
                let backlogs = self.backlogs(id, checkpoint).into_iter();
                let open = backlogs.filter(|backlog| backlog.closed_at == Offset::MAX);
                open.map(|backlog| backlog.queue).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The first stretch of `range` in which a reader may have messages.
    pub(crate) fn span(&self, id: ReaderId, range: Range<Offset>) -> Option<Span> {
        if range.is_empty() {
            return None;
        }
        let mut backlogs = self.backlogs(id, range.start);
        let Stretch { mut queues, range: Range { start, mut end } } = Stretch::first_of(&backlogs)?;
        let mut late = Vec::new();
        if backlogs.len() - queues.len() > MAX_STRETCHES {
            end = backlogs.iter().map(|backlog| backlog.closed_at).fold(Offset::MAX, Offset::min);
            backlogs.retain(|backlog| backlog.start > start);
            queues.extend(backlogs.iter().map(|backlog| backlog.queue));
            late.extend(backlogs.iter().map(|backlog| (backlog.start, backlog.queue)));
        }
        let takes_qos0 = match id {
            ReaderId::Session(id) => self.sessions[id].subscriptions().keep_qos0_in(&queues),
            ReaderId::Group(_) | ReaderId::Dispatcher(..) => true,
        };
        let range = start..end.min(range.end);
        (!range.is_empty()).then_some(Span { queues, range, late, takes_qos0 })
    }

    /// Drops a reader's messages below `end`. The caller must then restart the reader's reads.
    pub(crate) fn skip_to(&mut self, id: ReaderId, end: Offset) {
        self.get(id).into_iter().for_each(|reader| reader.skip_to(end));
        match id {
            ReaderId::Session(id) => self.sessions[id].record_progress(&mut self.cx.journal),
            ReaderId::Group(queue) => self.groups.pass_below(queue, end),
            ReaderId::Dispatcher(id, queue) => self.dispatching.note_skipped(id, queue),
        }
    }

    fn in_flight(&mut self, id: ReaderId) -> BacklogStats {
        let mut stats = BacklogStats::default();
        match id {
            ReaderId::Session(id) => {
                let session = self.sessions.get_mut(id).into_iter();
                let sent = session.flat_map(|session| session.inflight.iter());
                let unreceived = sent.filter(|delivery| delivery.stage != Stage::Released);
                for delivery in unreceived.filter(|delivery| delivery.loan().is_none()) {
                    let oldest = match delivery.source {
                        Source::Subscription(_, offset) | Source::Group(_, offset) => Some(offset),
                        Source::Unstored | Source::Retained(_) | Source::Replayed(..) => None,
                    };
                    stats += BacklogStats { in_flight: 1, oldest, ..BacklogStats::default() };
                }
            }
            ReaderId::Group(queue) => {
                if let Some(group) = self.groups.get(queue) {
                    stats.in_flight = group.unsettled_count() as u64;
                    stats.oldest = group.unsettled().next();
                }
            }
            ReaderId::Dispatcher(..) => {}
        }
        stats
    }
}
