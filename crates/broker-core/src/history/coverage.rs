//! Where a position is in the log, and how much of what was asked for the histories have.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use mqtt_codec::FilterBuf;
use parking_lot::Mutex;
use segment_store::{Offset, QueueId};

use super::{Histories, Kept, contains};
use crate::log::{Replay, Selection, StoredHistory, Topics};
use crate::position::{Position, Rfc3339};
use crate::time::{Calendar, Mark, Timestamp};

/// How much of a replay or query the histories have. `Display` says it in a sentence.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Coverage {
    /// All of it.
    Whole,
    /// All from this time on. Earlier messages have been given up, or were never kept.
    Since(SystemTime),
    /// Only some of its topics.
    SomeTopics,
    /// None of its topics.
    Nothing,
    /// Nothing yet: the position is in the future, or past the log's end.
    Ahead,
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole => f.write_str("the history has all that was asked for"),
            Self::Since(time) => write!(f, "the history reaches back only to {}", Rfc3339(*time)),
            Self::SomeTopics => f.write_str("the history keeps only some of these topics"),
            Self::Ahead => f.write_str(
                "the position is in the future, or is an offset past the end of the log",
            ),
            Self::Nothing => {
                f.write_str("no history keeps these topics; add a [[history]] for them")
            }
        }
    }
}

/// For each history, the offset below which the latest snapshot pins nothing, and the time from
/// which it is whole. A query reads outside the lock, and learns from this what it may have missed.
#[derive(Debug, Clone, Default)]
pub(crate) struct Unpinned(Arc<Mutex<BTreeMap<QueueId, Mark>>>);

impl Unpinned {
    pub(super) fn note(&self, history: &StoredHistory) {
        let mark = Mark { offset: history.start, at: history.whole_from.at };
        self.0.lock().insert(history.queue, mark);
    }

    /// If messages of `selection` from `first` on have been unpinned since it was made, the time
    /// from which it is still whole.
    pub(crate) fn overtook(&self, selection: &Selection, first: Mark) -> Option<Timestamp> {
        let marks = self.0.lock();
        let ahead = selection.histories.iter().filter_map(|(queue, start)| {
            marks.get(queue).filter(|mark| mark.offset > first.offset.max(*start))
        });
        ahead.map(|mark| mark.at).max().filter(|at| *at > first.at)
    }
}

impl Histories {
    /// A replay of `topics` from `position` up to the offset `end`, and how much of that is kept.
    pub(crate) fn plan_replay(
        &self,
        topics: Option<&Topics>,
        position: Position,
        end: Offset,
        calendar: &Calendar,
        now: Timestamp,
    ) -> (Replay, Coverage) {
        let from = calendar.locate(position, now);
        let having = self.having(topics);
        let start = having.clone().map(|kept| kept.offset_before(from.at)).min();
        let range = start.unwrap_or(end).max(from.offset).min(end)..end;
        let reported_below = having.map(|kept| kept.stored.start).max().unwrap_or_default();
        let replay = Replay { subscription: None, range, since: from.at, reported_below };
        (replay, self.coverage(topics, position, from, calendar))
    }

    /// If a history has given up messages that `replay` had yet to reach, says what is left. Each
    /// such loss is returned once.
    pub(crate) fn find_gap(
        &self,
        topics: Option<&Topics>,
        replay: &mut Replay,
        calendar: &Calendar,
    ) -> Option<Coverage> {
        let next = replay.range.start;
        if replay.range.is_empty() || self.iter().all(|kept| kept.stored.start <= next) {
            return None;
        }
        // What one history has given up, another may still have.
        let is_whole = |filter| self.whole_from(filter).is_some_and(|whole| whole.offset <= next);
        if topics.is_some_and(|all| all.patterns.is_empty() && all.filters.iter().all(is_whole)) {
            return None;
        }
        // The history that reaches furthest back may overtake a replay far below `reported_below`.
        // Moving the replay on with it is what makes that known only once.
        let having = self.having(topics).map(|kept| &kept.stored);
        let first = having.clone().map(|history| history.start).min()?;
        replay.range.start = next.max(first).min(replay.range.end);
        let reached = next.max(replay.reported_below);
        let has_lost = |history: &&StoredHistory| {
            let is_ahead = (history.start > reached && reached < replay.range.end)
                || (history.start == first && first > next);
            is_ahead && history.whole_from.at > replay.since
        };
        let furthest = having.filter(has_lost).max_by_key(|history| history.start)?;
        replay.reported_below = replay.reported_below.max(furthest.start);
        Some(Coverage::Since(calendar.date_of(furthest.whole_from.at)))
    }

    fn coverage(
        &self,
        topics: Option<&Topics>,
        position: Position,
        from: Mark,
        calendar: &Calendar,
    ) -> Coverage {
        if self.having(topics).next().is_none() {
            return Coverage::Nothing;
        }
        let whole_from = match topics.filter(|topics| topics.patterns.is_empty()) {
            Some(topics) => (topics.filters.iter())
                .try_fold(Mark::default(), |all, filter| Some(all.max(self.whole_from(filter)?))),
            None => self.iter().map(|kept| kept.stored.whole_from).max(),
        };
        match (position, whole_from) {
            (_, None) => Coverage::SomeTopics,
            (Position::Earliest, _) => Coverage::Whole,
            (Position::Offset(_), Some(whole)) if whole.offset <= from.offset => Coverage::Whole,
            (Position::Time(_) | Position::Ago(_), Some(whole)) if whole.at <= from.at => {
                Coverage::Whole
            }
            (_, Some(whole)) => Coverage::Since(calendar.date_of(whole.at)),
        }
    }

    /// From where some history has every message of `filter`, if one takes all its topics.
    fn whole_from(&self, filter: &FilterBuf) -> Option<Mark> {
        let starts = self.iter().flat_map(|Kept { stored, .. }| {
            let wider = stored.filters.iter().filter(|(had, _)| contains(had.as_filter(), filter));
            wider.map(|(_, from)| stored.whole_from.max(*from))
        });
        starts.min()
    }
}

impl Kept {
    /// An offset at most one slice before the first message that is as late as `time`.
    fn offset_before(&self, time: Timestamp) -> Offset {
        let slices = &self.stored.slices;
        let earlier = &slices[..slices.partition_point(|slice| slice.last_at < time)];
        earlier.last().map_or(self.stored.start, |slice| slice.end)
    }
}
