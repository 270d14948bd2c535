//! Sessions, shared groups and dispatchers seen alike, as readers: to be listed, measured and skipped.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use mqtt_codec::{FilterBuf, TopicBuf};
use segment_store::{Offset, QueueId};

use super::{Dispatching, Sessions, SharedGroups};
use crate::ids::ReaderId;
use crate::log::{Journal, Source, Stage};
use crate::reader::{BacklogStats, Count, Reader, Span, Stretch};
use crate::routing::{QueueBacklog, Router};

/// Each stretch of a session's backlog costs a look at all its subscriptions. With more of them
/// starting inside it than this, the backlog is taken whole, in a read that it shares with nobody.
const MAX_STRETCHES: usize = 16;

/// Where a pass goes on. Groups and topic queues are walked from the last down, because removing
/// one moves the last into its place: it may be visited twice, but not missed.
#[derive(Debug, Clone, Copy)]
pub(crate) enum ListPosition {
    Sessions { from: usize },
    Groups { below: usize },
    Topics { below: usize },
    End,
}

impl ListPosition {
    pub(crate) const FIRST: Self = Self::Sessions { from: 0 };

    /// Lists the readers of one entry, if it has any, and returns the place after it.
    pub(crate) fn list(self, readers: &Readers<'_>, found: &mut Vec<ReaderId>) -> Self {
        match self {
            Self::Sessions { from } if from < readers.sessions.slot_count() => {
                found.extend(readers.sessions.id_at(from).map(ReaderId::Session));
                Self::Sessions { from: from + 1 }
            }
            Self::Sessions { .. } => Self::Groups { below: readers.groups.len() },
            Self::Groups { below: 0 } => Self::Topics { below: readers.dispatching.topic_count() },
            Self::Groups { below } => {
                found.extend(readers.groups.queue_at(below - 1).map(ReaderId::Group));
                Self::Groups { below: below - 1 }
            }
            Self::Topics { below: 0 } | Self::End => Self::End,
            Self::Topics { below } => {
                let dispatchers = readers.dispatching.readers_at(below - 1);
                found.extend(dispatchers.map(|(id, queue)| ReaderId::Dispatcher(id, queue)));
                Self::Topics { below: below - 1 }
            }
        }
    }
}

/// Something that messages wait for. It displays as the log names it, with users' text quoted.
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
        /// None for its dead letters that have been replayed.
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

/// Every reader, whatever its kind.
pub(crate) struct Readers<'a> {
    pub(crate) sessions: &'a mut Sessions,
    pub(crate) groups: &'a mut SharedGroups,
    pub(crate) dispatching: &'a mut Dispatching,
    pub(crate) router: &'a Router,
}

impl Readers<'_> {
    pub(crate) fn ids(&self) -> Vec<ReaderId> {
        let (mut place, mut ids) = (ListPosition::FIRST, Vec::new());
        while !matches!(place, ListPosition::End) {
            place = place.list(self, &mut ids);
        }
        ids
    }

    /// None if the reader is gone.
    pub(crate) fn get(&mut self, id: ReaderId) -> Option<&mut Reader> {
        match id {
            ReaderId::Session(id) => Some(&mut self.sessions.get_mut(id)?.reader),
            ReaderId::Group(queue) => Some(&mut self.groups.get_mut(queue)?.reader),
            ReaderId::Dispatcher(id, queue) => self.dispatching.reader(id, queue),
        }
    }

    /// The reader must not be gone.
    pub(crate) fn name(&self, id: ReaderId) -> ReaderName {
        match id {
            ReaderId::Session(id) => {
                let session = &self.sessions[id];
                ReaderName::Session(session.client_id.clone(), session.user().map(Into::into))
            }
            ReaderId::Group(queue) => {
                ReaderName::Group(self.groups.get(queue).expect("it is not gone").filter.clone())
            }
            ReaderId::Dispatcher(id, queue) => {
                let (name, topic) = self.dispatching.name_reader(id, queue);
                ReaderName::Dispatcher { name: name.into(), topic: topic.cloned() }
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
            ReaderId::Dispatcher(_, queue) => (queue, self.dispatching.topic_end(queue)),
        };
        Vec::from_iter(QueueBacklog::within(queue, start..end.unwrap_or(start)))
    }

    /// The stored messages that a reader has sent and still answers for. A dispatcher has none, since
    /// it passes a message only once its consumer has taken it.
    pub(crate) fn under_way(&self, id: ReaderId) -> Vec<(QueueId, Offset)> {
        match id {
            ReaderId::Session(id) => self.sessions[id].inflight.unreceived().collect(),
            ReaderId::Group(queue) => {
                let unsettled =
                    self.groups.get(queue).into_iter().flat_map(|group| group.unsettled());
                unsettled.map(|offset| (queue, offset)).collect()
            }
            ReaderId::Dispatcher(..) => Vec::new(),
        }
    }

    /// A reader's checkpoint and the count of its backlog, if it is behind and has been counted.
    pub(crate) fn count(&mut self, id: ReaderId) -> Option<(Offset, &mut Count)> {
        let reader = self.get(id)?;
        Some((reader.behind_at()?, reader.size.0.as_mut()?))
    }

    /// A reader's backlog as last counted, less what it has taken since.
    pub(crate) fn figures(&mut self, id: ReaderId) -> BacklogStats {
        let mut figures = self.in_flight(id);
        if let Some((checkpoint, count)) = self.count(id)
            && checkpoint < count.end
            && count.messages > 0
        {
            figures += BacklogStats {
                messages: count.messages.cast_unsigned(),
                bytes: count.bytes.max(0).cast_unsigned(),
                oldest: Some(checkpoint),
                has_growing: count.is_growing,
                ..BacklogStats::default()
            };
        }
        figures
    }

    /// The cost of visiting a reader, where that of a session with one subscription is 2.
    pub(crate) fn weight(&mut self, id: ReaderId) -> usize {
        let ReaderId::Session(id) = id else { return 2 };
        let session = self.sessions.get_mut(id);
        session.map_or(1, |session| 1 + session.subscriptions().len() + session.inflight.len() / 16)
    }

    /// The queues through which new messages add to the backlog of a session or a group.
    pub(crate) fn open_queues(&mut self, id: ReaderId) -> Vec<QueueId> {
        match (id, self.get(id).and_then(|reader| reader.behind_at())) {
            (ReaderId::Group(queue), _) => vec![queue],
            (ReaderId::Session(_), Some(checkpoint)) => {
                let open = self
                    .backlogs(id, checkpoint)
                    .into_iter()
                    .filter(|backlog| backlog.closed_at == Offset::MAX);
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

    /// Drops a reader's messages below `end`. Afterwards it must be given the chance to read on.
    pub(crate) fn skip_to(&mut self, id: ReaderId, end: Offset, journal: &mut Journal) {
        self.get(id).into_iter().for_each(|reader| reader.skip_to(end));
        match id {
            ReaderId::Session(id) => self.sessions[id].record_progress(journal),
            ReaderId::Group(queue) => self.groups.pass_below(queue, end),
            ReaderId::Dispatcher(id, queue) => self.dispatching.note_skipped(id, queue),
        }
    }

    fn in_flight(&mut self, id: ReaderId) -> BacklogStats {
        let mut figures = BacklogStats::default();
        match id {
            ReaderId::Session(id) => {
                let deliveries = self
                    .sessions
                    .get_mut(id)
                    .into_iter()
                    .flat_map(|session| session.inflight.iter());
                for delivery in
                    deliveries.filter(|sent| sent.stage != Stage::Released && sent.loan().is_none())
                {
                    let oldest = match delivery.source {
                        Source::Subscription(_, offset) | Source::Group(_, offset) => Some(offset),
                        Source::Unstored | Source::Retained(_) => None,
                    };
                    figures += BacklogStats { in_flight: 1, oldest, ..BacklogStats::default() };
                }
            }
            ReaderId::Group(queue) => {
                if let Some(group) = self.groups.get(queue) {
                    figures.in_flight = group.unsettled_count() as u64;
                    figures.oldest = group.unsettled().next();
                }
            }
            ReaderId::Dispatcher(..) => {}
        }
        figures
    }
}
