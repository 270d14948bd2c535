//! Finding some of the messages that histories keep, by topic and time. It runs outside the lock.

use std::ops::{ControlFlow, Range};

use mqtt_codec::{FilterBuf, Topic};
use segment_store::{Corruption, Offset, QueueId, Record};

use super::{LoggedMessage, Persistence, Result};
use crate::ids::history_topic_queue;
use crate::pattern::Pattern;
use crate::time::Timestamp;

/// One scan reads about this much, so that other reads get their turn.
const RECORDS_PER_SCAN: usize = 16 << 10;
const BYTES_PER_SCAN: usize = 4 << 20;

/// A scan also ends at its first record past this many offsets, about a segment's worth. So the
/// messages of a rare topic start to flow before the whole log has been searched.
const OFFSETS_PER_SCAN: u64 = 256 << 10;

/// The topics that match any of some filters and patterns.
#[derive(Debug, Clone, Default)]
pub(crate) struct Topics {
    pub(crate) filters: Vec<FilterBuf>,
    pub(crate) patterns: Vec<Pattern>,
}

impl Topics {
    pub(crate) fn of(filters: impl IntoIterator<Item = FilterBuf>) -> Self {
        Self { filters: filters.into_iter().collect(), patterns: Vec::new() }
    }

    fn matches(&self, topic: Topic<'_>) -> bool {
        self.filters.iter().any(|filter| filter.as_filter().matches(topic))
            || self.patterns.iter().any(|pattern| pattern.matches(topic.as_str()))
    }

    /// The history's queue for each topic, if no filter has a wildcard.
    fn queues(&self) -> Option<Vec<QueueId>> {
        let queue = |filter: &FilterBuf| {
            let filter = filter.as_filter();
            let filter = filter.shared().map_or(filter, |(_, inner)| inner);
            Topic::new(filter.as_str()).ok().map(history_topic_queue)
        };
        self.patterns.is_empty().then(|| self.filters.iter().map(queue).collect())?
    }
}

/// The messages of some topics and times, among those that some histories keep.
#[derive(Debug, Clone)]
pub(crate) struct Selection {
    /// The queue of each history, and its checkpoint.
    pub(crate) histories: Vec<(QueueId, Offset)>,
    /// `None` selects every topic that those histories have.
    pub(crate) topics: Option<Topics>,
    pub(crate) times: Range<Timestamp>,
    /// Queues whose every record is selected too. `times` must then have no bounds.
    pub(crate) backlog: Vec<QueueId>,
}

impl Selection {
    pub(crate) const ALL_TIMES: Range<Timestamp> = Timestamp(0)..Timestamp(u64::MAX);

    /// Visits the selected records in `range` until `visit` breaks, as [`scan_briefly`] does.
    pub(crate) fn scan(
        &self,
        persistence: &dyn Persistence,
        range: Range<Offset>,
        damage: &mut Vec<Corruption>,
        mut visit: impl FnMut(Record<'_>) -> ControlFlow<()>,
    ) -> Result<Offset> {
        let mut queues = self.queues(persistence);
        let start = seek(persistence, &queues, range.clone(), self.times.start)?;
        queues.extend(&self.backlog);
        let takes_all = self.topics.is_none() && self.times.end == Self::ALL_TIMES.end;
        let mut is_past_times = false;
        let end = scan_briefly(persistence, &queues, start..range.end, damage, |record| {
            if !self.backlog.is_empty() && record.queues().any(|q| self.backlog.contains(&q)) {
                return visit(record);
            } else if !self.is_kept(record) {
                return ControlFlow::Continue(());
            }
            if !takes_all && let Some(LoggedMessage { stored, .. }) = LoggedMessage::new(record) {
                if stored.time >= Some(self.times.end) {
                    is_past_times = true;
                    return ControlFlow::Break(());
                }
                if self.topics.as_ref().is_some_and(|topics| !topics.matches(stored.message.topic))
                {
                    return ControlFlow::Continue(());
                }
            }
            visit(record)
        })?;
        Ok(if is_past_times { range.end } else { end })
    }

    /// The part of `range` that is within the selected times, and those times with no bounds left.
    pub(crate) fn resolve_times(
        &mut self,
        persistence: &dyn Persistence,
        range: Range<Offset>,
    ) -> Result<Range<Offset>> {
        let (queues, times) = (self.queues(persistence), self.times.clone());
        let start = seek(persistence, &queues, range.clone(), times.start)?;
        let end = match times.end == Self::ALL_TIMES.end {
            true => range.end,
            false => seek(persistence, &queues, start..range.end, times.end)?,
        };
        self.times = Self::ALL_TIMES;
        Ok(start..end)
    }

    fn queues(&self, persistence: &dyn Persistence) -> Vec<QueueId> {
        let topics = self.topics.as_ref().filter(|_| persistence.keeps_every_queue_of_a_pin());
        let whole = || self.histories.iter().map(|(queue, _)| *queue).collect();
        topics.and_then(Topics::queues).unwrap_or_else(whole)
    }

    /// A record that has been given up stays readable until its space is reclaimed.
    fn is_kept(&self, record: Record<'_>) -> bool {
        let mut reaching = self.histories.iter().filter(|(_, start)| *start <= record.offset());
        reaching.any(|(history, _)| record.queues().any(|queue| queue == *history))
    }
}

/// Visits the records of `queues` in `range`, until `visit` breaks or a bounded amount has been
/// read. Returns the offset to go on from.
pub(crate) fn scan_briefly(
    persistence: &dyn Persistence,
    queues: &[QueueId],
    range: Range<Offset>,
    damage: &mut Vec<Corruption>,
    mut visit: impl FnMut(Record<'_>) -> ControlFlow<()>,
) -> Result<Offset> {
    let (start, mut end, mut records, mut bytes) = (range.start, range.end, 0, 0);
    persistence.read(queues, range, &mut |result| {
        let Ok(record) = result.map_err(|lost| damage.push(lost)) else {
            return ControlFlow::Continue(());
        };
        (records, bytes) = (records + 1, bytes + record.as_bytes().len());
        if visit(record).is_continue()
            && records < RECORDS_PER_SCAN
            && bytes < BYTES_PER_SCAN
            && record.offset().get() - start.get() < OFFSETS_PER_SCAN
        {
            return ControlFlow::Continue(());
        }
        end = record.offset().next();
        ControlFlow::Break(())
    })?;
    Ok(end)
}

/// The offset in `range` that parts the messages from before `time` from the later ones. Times
/// rise with offsets, and what is sought is usually near the start, so the steps double at first.
fn seek(
    persistence: &dyn Persistence,
    queues: &[QueueId],
    range: Range<Offset>,
    time: Timestamp,
) -> Result<Offset> {
    let (mut low, mut high, mut step) = (range.start.get(), range.end.get(), 0_u64);
    while time > Timestamp(0) && low < high {
        let probe = low + step.min((high - low) / 2);
        let mut earlier = None;
        persistence.read(queues, Offset::new(probe)..Offset::new(high), &mut |result| {
            let Some(logged) = result.ok().and_then(LoggedMessage::new) else {
                return ControlFlow::Continue(());
            };
            earlier = (logged.stored.time < Some(time)).then_some(logged.record.offset());
            ControlFlow::Break(())
        })?;
        match earlier {
            Some(offset) => (low, step) = (offset.next().get(), step.saturating_mul(2).max(1024)),
            None => high = probe,
        }
    }
    Ok(Offset::new(low))
}
