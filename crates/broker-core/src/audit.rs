//! Sizing up backlogs, to name the largest, to clear what has expired and to enforce the caps.
//!
//! Sizes cost nothing on the hot path, because they are not kept there. While they matter, a sweep
//! visits each reader in turn and counts what has joined its backlog since the last, by reading the
//! log a piece at a time. So only what has been counted is ever cut, and a cap may be overrun by
//! what arrives between two sweeps.

mod holder;

use std::collections::VecDeque;
use std::time::Duration;

use segment_store::Offset;

pub(crate) use self::holder::Holder;
use crate::WhenFull;
use crate::fetch::{Purpose, Query, Size, Span};
use crate::snapshot::{PRESSED_SNAPSHOTS, Snapshots};
use crate::state::State;
use crate::time::Timestamp;

/// Early enough for the space to be free before anything has to be refused.
const DROP_PERCENT: u64 = 90;
/// Backlogs that together take less of the store than this are not what fills it, and are spared.
const WORTH_DROPPING_PERCENT: u64 = 5;

const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// Readers looked at in one step, which bounds its time under the broker's lock.
const READERS_PER_STEP: usize = 1024;
/// The rest between sweeps, and what each reader adds to it.
const REST: Duration = Duration::from_millis(250);
const REST_PER_READER: Duration = Duration::from_micros(10);

/// The size of one reader's backlog, as far as it has been counted.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Tally {
    end: Offset,
    bytes: u64,
}

impl Tally {
    /// The reader has moved past a record.
    pub(crate) fn pass(&mut self, record: segment_store::Record<'_>) {
        if record.offset() < self.end {
            self.bytes = self.bytes.saturating_sub(record.as_bytes().len() as u64);
        }
    }
}

/// Why a piece of a backlog is being read. Each reader goes through these in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Job {
    /// To pass the messages at its head that have expired.
    Expire,
    Count,
    Cut,
}

#[derive(Debug)]
struct Sweep {
    /// Counting stops here, or a busy reader would never be done with.
    end: Offset,
    /// Every backlog is cut down to this size, to free the store.
    level_bytes: u64,
    next: Option<holder::Place>,
    /// Each with the first job that it may still need.
    waiting: VecDeque<(Holder, Job)>,
    reading: Vec<(Holder, Job, Span)>,
    findings: Findings,
}

#[derive(Debug, Default)]
struct Findings {
    readers: u32,
    total_bytes: u64,
    largest: Option<(u64, String)>,
    dropped_messages: u64,
    /// The first reader that was cut.
    dropped_from: Option<String>,
}

#[derive(Debug, Default)]
pub(crate) struct Audit {
    sweep: Option<Sweep>,
    due: Timestamp,
    /// The log's end at the last sweep, and the size that the next may cut backlogs down to.
    swept_to: Offset,
    level_bytes: Option<u64>,
    /// After a cut to free the store, nothing more is cut until a measure shows what that freed.
    has_dropped: bool,
    settling_snapshots: u64,
    measured_snapshots: u64,
    warned: Option<(Timestamp, bool)>,
}

impl Audit {
    pub(crate) fn handle_measure(&mut self, snapshots: &Snapshots) {
        self.note_measure(snapshots.taken());
    }

    pub(crate) fn begin_if_due(&mut self, state: &mut State, snapshots: &Snapshots) {
        self.handle_tick(state, snapshots.begun());
    }

    pub(crate) fn handle_survey(&mut self, state: &mut State, _: &Snapshots, sizes: Vec<Size>) {
        self.handle_sizes(state, &sizes);
    }

    /// The store has been measured after this many snapshots.
    pub(crate) fn note_measure(&mut self, snapshots: u64) {
        self.measured_snapshots = snapshots;
    }

    /// Begins a sweep if one is due. `snapshots` is how many have been begun.
    pub(crate) fn handle_tick(&mut self, state: &mut State, snapshots: u64) {
        if std::mem::take(&mut self.has_dropped) {
            self.settling_snapshots = snapshots + u64::from(PRESSED_SNAPSHOTS);
            // So that there will be that many more.
            state.note_released(Offset::ZERO);
        }
        let is_settled = self.measured_snapshots >= self.settling_snapshots;
        let (end, used_percent) = (state.journal.durable(), state.capacity.used_percent());
        let has_cap_to_check = state.settings.max_backlog_bytes.is_some() && end > self.swept_to;
        if self.sweep.is_some()
            || state.clock.now() < self.due
            || !(has_cap_to_check || state.capacity.is_pressed())
        {
            return;
        }
        let must_drop = state.settings.when_full == WhenFull::DropOldest
            && used_percent >= DROP_PERCENT
            && is_settled;
        let level_bytes = self.level_bytes.take().filter(|_| must_drop).unwrap_or(u64::MAX);
        let (next, waiting, reading, findings) =
            (Some(holder::Place::FIRST), VecDeque::new(), Vec::new(), Findings::default());
        self.sweep = Some(Sweep { end, level_bytes, next, waiting, reading, findings });
        self.step(state);
    }

    /// Takes the sizes of the first of the spans that were asked for.
    pub(crate) fn handle_sizes(&mut self, state: &mut State, sizes: &[Size]) {
        let Some(sweep) = &mut self.sweep else { return };
        for (index, (holder, job, span)) in
            std::mem::take(&mut sweep.reading).into_iter().enumerate()
        {
            let mut next = if job == Job::Expire { job } else { Job::Count };
            // The reader may have moved or changed meanwhile, and is then looked at anew.
            if let Some(size) = sizes.get(index)
                && sweep
                    .next_job(state, holder, next)
                    .is_some_and(|now| now.0 == job && span.is_start_of(&now.1))
            {
                sweep.apply(state, holder, job, size);
                next = if size.messages == 0 { Job::Count } else { next };
            } else if index < sizes.len() {
                // One that is busy draining passes its expired messages itself.
                next = Job::Count;
            }
            sweep.waiting.push_back((holder, next));
        }
        self.step(state);
    }

    fn step(&mut self, state: &mut State) {
        let Some(sweep) = &mut self.sweep else { return };
        if sweep.waiting.is_empty() {
            match sweep.next {
                Some(place) => {
                    let mut holders = Vec::new();
                    sweep.next = place.list(state, READERS_PER_STEP, &mut holders);
                    sweep.waiting.extend(holders.into_iter().map(|holder| (holder, Job::Expire)));
                }
                None => return self.finish(state),
            }
        }
        while let Some((holder, first)) = sweep.waiting.pop_front() {
            match sweep.next_job(state, holder, first) {
                Some((job, span)) => sweep.reading.push((holder, job, span)),
                None => sweep.findings.add(holder.counted_bytes(state), || holder.describe(state)),
            }
        }
        // Readers that stand at the same place in the same queues then share one read.
        sweep.reading.sort_by(|(.., a), (.., b)| {
            (a.range.start, &a.queues).cmp(&(b.range.start, &b.queues))
        });
        // Even with nothing to read, the way round lets others have the lock between steps.
        let spans = sweep.reading.iter().map(|(_, _, span)| span.clone()).collect();
        state.fetches.start(Purpose::Audit, Query::Measure(spans), state.journal.durable());
    }

    fn finish(&mut self, state: &mut State) {
        let Some(Sweep { end, level_bytes, mut findings, .. }) = self.sweep.take() else { return };
        let describe_posts = || "posted messages within their retention".to_owned();
        if let Some((posts, oldest)) = state.dispatching.cut_retention(level_bytes) {
            findings.note_dropped(state, posts, oldest, describe_posts());
        }
        findings.add(state.dispatching.retained_post_bytes(), describe_posts);
        let Findings { readers, total_bytes, largest, dropped_messages, dropped_from } = findings;
        if let Some(first) = dropped_from {
            self.has_dropped = level_bytes < u64::MAX;
            tracing::warn!(messages = dropped_messages, %first, "dropped the oldest of backlogs, which had expired or were past a cap");
        }

        let (now, used_percent, is_full) =
            (state.clock.now(), state.capacity.used_percent(), state.capacity.is_full());
        let (backlog_bytes, largest) = largest.unwrap_or_else(|| {
            (0, "none, so it is sessions, retained messages or dead letters".into())
        });
        let is_news = |(at, was_full): (Timestamp, bool)| {
            now.since(at) >= WARNING_INTERVAL || (is_full && !was_full)
        };
        if state.capacity.is_pressed() && self.warned.is_none_or(is_news) {
            tracing::warn!(used_percent, %largest, backlog_bytes, "storage is filling up");
            self.warned = Some((now, is_full));
        }
        let is_worth_it = total_bytes >= state.capacity.size_bytes() / 100 * WORTH_DROPPING_PERCENT;
        self.level_bytes = is_worth_it.then_some(backlog_bytes / 4 * 3);
        (self.swept_to, self.due) = (end, now.after(REST + REST_PER_READER * readers));
    }
}

impl Sweep {
    /// What is still to be read for a reader, from the job `first` on.
    fn next_job(&self, state: &mut State, holder: Holder, first: Job) -> Option<(Job, Span)> {
        let (checkpoint, tally) = holder.reader(state)?;
        if tally.end <= checkpoint {
            *tally = Tally { end: checkpoint, bytes: 0 };
        }
        let tally = *tally;
        if first == Job::Expire {
            let span = holder.span(state, checkpoint..self.end, u64::MAX)?;
            return Some((Job::Expire, Span { expired_by: Some(state.clock.now()), ..span }));
        }
        if let Some(span) = holder.span(state, tally.end..self.end, u64::MAX) {
            return Some((Job::Count, span));
        }
        let cap_bytes =
            state.settings.max_backlog_bytes.filter(|_| matches!(holder, Holder::Session(_)));
        let excess_bytes =
            tally.bytes.saturating_sub(cap_bytes.unwrap_or(u64::MAX).min(self.level_bytes));
        if excess_bytes == 0 {
            return None;
        }
        Some((Job::Cut, holder.span(state, checkpoint..tally.end, excess_bytes)?))
    }

    fn apply(&mut self, state: &mut State, holder: Holder, job: Job, size: &Size) {
        let Some((checkpoint, tally)) = holder.reader(state) else { return };
        match job {
            Job::Count => *tally = Tally { end: size.end, bytes: tally.bytes + size.bytes },
            // Moving up to its first message brings it level with others that wait for the same.
            Job::Expire if size.messages == 0 => {
                if let Holder::Session(id) = holder {
                    state.sessions[id].position.advance_to(size.end);
                }
            }
            Job::Expire | Job::Cut => {
                tally.bytes = tally.bytes.saturating_sub(size.bytes);
                let reader = holder.describe(state);
                self.findings.note_dropped(state, size.messages, checkpoint, reader);
                holder.skip_to(state, size.end);
            }
        }
    }
}

impl Findings {
    fn add(&mut self, bytes: u64, describe: impl FnOnce() -> String) {
        self.readers = self.readers.saturating_add(1);
        self.total_bytes += bytes;
        if bytes > self.largest.as_ref().map_or(0, |(most, _)| *most) {
            self.largest = Some((bytes, describe()));
        }
    }

    fn note_dropped(&mut self, state: &mut State, messages: u64, oldest: Offset, reader: String) {
        state.stats.publishes_dropped += messages;
        state.note_dropped(oldest);
        self.dropped_messages += messages;
        self.dropped_from.get_or_insert(reader);
    }
}
