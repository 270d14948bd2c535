//! The kinds of reader that hold messages in the log, behind one face.

use std::ops::Range;

use segment_store::{Offset, QueueId};

use super::findings::Figures;
use super::survey::Span;
use super::tally::{Count, Tally};
use crate::admin::Reader;
use crate::capacity::Account;
use crate::dispatch::DispatcherId;
use crate::fetch::{Position, first_stretch};
use crate::protocol;
use crate::session::{SessionId, Source, Stage};
use crate::state::State;

/// Each stretch of a session's backlog costs a look at all its subscriptions. With more of them
/// starting inside it than this, the backlog is taken whole, in a read that it shares with nobody.
const MAX_STRETCHES: usize = 16;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Holder {
    Session(SessionId),
    Group(QueueId),
    /// In one topic queue.
    Dispatcher(DispatcherId, QueueId),
}

/// Where a sweep goes on. Groups and topic queues are walked from the last down, because removing
/// one moves the last into its place: it may be visited twice, but not missed.
#[derive(Debug, Clone, Copy)]
pub(super) enum Place {
    Sessions { from: usize },
    Groups { below: usize },
    Topics { below: usize },
    End,
}

impl Place {
    pub(super) const FIRST: Self = Self::Sessions { from: 0 };

    /// Lists the readers of one entry, if it has any, and returns the place after it.
    pub(super) fn list(self, state: &State, found: &mut Vec<Holder>) -> Self {
        match self {
            Self::Sessions { from } if from < state.sessions.slot_count() => {
                found.extend(state.sessions.id_at(from).map(Holder::Session));
                Self::Sessions { from: from + 1 }
            }
            Self::Sessions { .. } => Self::Groups { below: state.groups.len() },
            Self::Groups { below: 0 } => Self::Topics { below: state.dispatching.topic_count() },
            Self::Groups { below } => {
                found.extend(state.groups.queue_at(below - 1).map(Holder::Group));
                Self::Groups { below: below - 1 }
            }
            Self::Topics { below: 0 } | Self::End => Self::End,
            Self::Topics { below } => {
                let readers = state.dispatching.readers_at(below - 1);
                found.extend(readers.map(|(id, queue)| Holder::Dispatcher(id, queue)));
                Self::Topics { below: below - 1 }
            }
        }
    }
}

impl Holder {
    /// Its backlog as last counted, less what it has taken since.
    pub(crate) fn figures(self, state: &mut State) -> Figures {
        let mut figures = self.in_flight(state);
        if let Some((checkpoint, count)) = self.count(state)
            && checkpoint < count.end
            && count.messages > 0
        {
            figures += Figures {
                messages: count.messages.cast_unsigned(),
                bytes: count.bytes.max(0).cast_unsigned(),
                oldest: Some(checkpoint),
                has_growing: count.is_growing,
                ..Figures::default()
            };
        }
        figures
    }

    /// What a look at it costs, where that of a session with one subscription is 2.
    pub(crate) fn weight(self, state: &mut State) -> usize {
        let Self::Session(id) = self else { return 2 };
        let session = state.sessions.get_mut(id);
        session.map_or(1, |own| 1 + own.subscriptions().len() + own.inflight.len() / 16)
    }

    /// For the log, with the users' text quoted.
    pub(crate) fn describe(self, state: &State) -> String {
        self.name(state).to_string()
    }

    /// It must not be gone.
    pub(super) fn name(self, state: &State) -> Reader {
        match self {
            Self::Session(id) => {
                let session = &state.sessions[id];
                Reader::Session(session.client_id.clone(), session.user().map(Into::into))
            }
            Self::Group(queue) => {
                Reader::Group(state.groups.get(queue).expect("it is not gone").filter.clone())
            }
            Self::Dispatcher(id, queue) => {
                let (name, topic) = state.dispatching.name_reader(id, queue);
                Reader::Dispatcher { name: name.into(), topic: topic.cloned() }
            }
        }
    }

    /// The accounts that its backlog counts against, if it is a session or a group.
    pub(super) fn accounts(self, state: &State) -> Vec<Account> {
        match self {
            Self::Session(id) => {
                let session = &state.sessions[id];
                let checkpoint = session.position.checkpoint(&state.journal);
                let backlogs = state.router.backlogs(session.subscriptions(), checkpoint);
                backlogs.iter().map(|backlog| Account::Queue(backlog.queue)).collect()
            }
            Self::Group(queue) => vec![Account::Queue(queue)],
            Self::Dispatcher(..) => Vec::new(),
        }
    }

    /// Its position and its tally, unless it is gone.
    pub(super) fn reader(self, state: &mut State) -> Option<(Position, &mut Tally)> {
        match self {
            Self::Session(id) => {
                state.sessions.get_mut(id).map(|own| (own.position, &mut own.tally))
            }
            Self::Group(queue) => {
                state.groups.get_mut(queue).map(|own| (own.position, &mut own.tally))
            }
            Self::Dispatcher(id, queue) => {
                let (checkpoint, tally) = state.dispatching.reader(id, queue)?;
                Some((Position::Behind(checkpoint), tally))
            }
        }
    }

    /// Its checkpoint and its count, if it is behind and has one.
    pub(super) fn count(self, state: &mut State) -> Option<(Offset, &mut Count)> {
        match self.reader(state)? {
            (Position::Behind(checkpoint), Tally(Some(count))) => Some((checkpoint, count)),
            _ => None,
        }
    }

    /// The first stretch of `range` in which it may have messages.
    pub(super) fn span(self, state: &State, range: Range<Offset>) -> Option<Span> {
        let whole = |queue, end| Span {
            queues: vec![queue],
            range: range.start..end,
            late: Vec::new(),
            takes_qos0: true,
        };
        let mut span = match self {
            _ if range.is_empty() => return None,
            Self::Session(id) => session_span(state, id, range.start)?,
            Self::Group(queue) => {
                let route = state.router.find(&state.groups.get(queue)?.filter)?;
                whole(queue, state.router[route].end)
            }
            Self::Dispatcher(_, queue) => whole(queue, state.dispatching.topic_end(queue)?),
        };
        span.range.end = span.range.end.min(range.end);
        (!span.range.is_empty()).then_some(span)
    }

    /// Moves it up to `first`, below which it has no message. That leaves nothing to record.
    pub(super) fn close_up(self, state: &mut State, first: Offset) {
        match self {
            Self::Session(id) => state.sessions[id].position.advance_to(first),
            Self::Group(queue) => {
                if let Some(group) = state.groups.get_mut(queue) {
                    group.position.advance_to(first);
                }
            }
            Self::Dispatcher(id, queue) => state.dispatching.close_up(id, queue, first),
        }
    }

    /// Gives up its messages below `end`. A read that is under way for it is disowned, and it may
    /// be gone afterwards.
    pub(super) fn skip_to(self, state: &mut State, end: Offset) {
        match self {
            Self::Session(id) => {
                state.sessions[id].position.advance_to(end);
                state.sessions[id].record_progress(&mut state.journal);
                if let Some(connection) = state.sessions[id].connection {
                    state.connections[connection].fetch = None;
                    protocol::pump(state, connection);
                }
            }
            Self::Group(queue) => {
                state.groups.pass_below(queue, end);
                if let Some(group) = state.groups.get_mut(queue) {
                    group.fetch = None;
                }
                protocol::pump_group(state, queue);
            }
            Self::Dispatcher(id, queue) => state.dispatching.skip_to(id, queue, end),
        }
    }

    /// What it has sent and still answers for. A dispatcher passes a message only once it is taken.
    fn in_flight(self, state: &mut State) -> Figures {
        let mut figures = Figures::default();
        match self {
            Self::Session(id) => {
                let deliveries =
                    state.sessions.get_mut(id).into_iter().flat_map(|own| own.inflight.iter());
                for own in
                    deliveries.filter(|own| own.stage != Stage::Released && own.loan().is_none())
                {
                    let oldest = match own.source {
                        Source::Subscription(_, offset) | Source::Group(_, offset) => Some(offset),
                        Source::Unstored | Source::Retained(_) => None,
                    };
                    figures += Figures { in_flight: 1, oldest, ..Figures::default() };
                }
            }
            Self::Group(queue) => {
                if let Some(group) = state.groups.get(queue) {
                    figures.in_flight = group.unsettled_count() as u64;
                    figures.oldest = group.unsettled().next();
                }
            }
            Self::Dispatcher(..) => {}
        }
        figures
    }
}

fn session_span(state: &State, id: SessionId, start: Offset) -> Option<Span> {
    let subscriptions = state.sessions[id].subscriptions();
    let mut backlogs = state.router.backlogs(subscriptions, start);
    let (mut queues, mut range) = first_stretch(&backlogs)?;
    let mut late = Vec::new();
    if backlogs.len() - queues.len() > MAX_STRETCHES {
        range.end = backlogs.iter().map(|backlog| backlog.closed_at).fold(Offset::MAX, Offset::min);
        backlogs.retain(|backlog| backlog.start > range.start);
        queues.extend(backlogs.iter().map(|backlog| backlog.queue));
        late.extend(backlogs.iter().map(|backlog| (backlog.start, backlog.queue)));
    }
    let takes_qos0 = subscriptions.keep_qos0_in(&queues);
    Some(Span { queues, range, late, takes_qos0 })
}
