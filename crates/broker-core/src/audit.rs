//! Sizing up backlogs: for whoever is looking, to clear what has expired, and to enforce the caps.
//!
//! Sizes cost nothing on the hot path, because they are not kept there. While they matter, a sweep
//! visits each reader in turn and counts what has joined its backlog since the last, by reading the
//! log. So only what has been counted is ever cut, and a cap may be overrun by what arrives between
//! two sweeps. A sweep that is only for somebody's eyes drops nothing and writes nothing.

mod block;
mod findings;
mod holder;
mod survey;
mod sweep;
mod tally;

use std::ops::Range;
use std::time::Duration;

use segment_store::Offset;

pub(crate) use self::findings::{Figures, Findings};
pub(crate) use self::holder::Holder;
pub(crate) use self::survey::Survey;
use self::sweep::{Orders, Sweep};
pub(crate) use self::tally::Tally;
use crate::WhenFull;
use crate::snapshot::{Freeing, Snapshots};
use crate::state::State;
use crate::time::Timestamp;

/// Early enough for the space to be free before anything has to be refused.
const DROP_PERCENT: u64 = 90;
/// Backlogs that together take less of the store than this are not what fills it, and are spared.
const WORTH_DROPPING_PERCENT: u64 = 5;

const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// How long sweeps go on after somebody has looked. It spans the interval of a metrics scraper.
const ATTENTION: Duration = Duration::from_secs(120);
/// A backlog is growing if it has grown in this period, or in the last and not shrunk since.
const TREND_PERIOD: Duration = Duration::from_secs(30);
/// The rest between sweeps, that between those which only count, and what the readers add to it.
const REST: Duration = Duration::from_millis(250);
const COUNTING_REST: Duration = Duration::from_secs(1);
const REST_PER_WEIGHT: Duration = Duration::from_micros(5);

const POSTS: &str = "posted messages within their retention";

#[derive(Debug, Default)]
pub(crate) struct Audit {
    /// With the time that it began.
    sweep: Option<(Timestamp, Sweep)>,
    last: Option<Swept>,
    /// From when somebody has been looking, and until when that is assumed.
    watched: Range<Timestamp>,
    period_end: Timestamp,
    /// No reader's first message expires before this.
    next_expiry: Option<Timestamp>,
    /// The size that the next sweep may cut backlogs down to.
    level_bytes: Option<u64>,
    /// After a cut to free the store, nothing more is cut until a measure shows what that freed.
    freeing: Option<Freeing>,
    /// When the last warning was, and whether messages were being refused then.
    warned: Option<(Timestamp, bool)>,
}

/// A sweep that is over.
#[derive(Debug)]
struct Swept {
    began_at: Timestamp,
    /// When it had made up for the readers that it visited.
    rested_at: Timestamp,
    end: Offset,
    findings: Findings,
}

impl Audit {
    /// Somebody is looking. Returns whether the figures were counted since they began to.
    pub(crate) fn watch(&mut self, now: Timestamp) -> bool {
        let since = if self.watched.contains(&now) { self.watched.start } else { now };
        self.watched = since..now.after(ATTENTION);
        self.last.as_ref().is_some_and(|last| last.began_at >= since)
    }

    /// Those of the last sweep.
    pub(crate) fn findings(&self) -> Option<&Findings> {
        self.last.as_ref().map(|last| &last.findings)
    }

    /// The store has been measured.
    pub(crate) fn handle_measure(&mut self, snapshots: &Snapshots) {
        self.freeing.take_if(|ticket| snapshots.has_freed(*ticket));
    }

    pub(crate) fn begin_if_due(&mut self, state: &mut State, snapshots: &Snapshots) {
        let (now, end) = (state.clock.now(), state.journal.durable());
        let (last, is_pressed) = (self.last.as_ref(), state.capacity.is_pressed());
        // It would be out of date by the next time that the store fills.
        self.level_bytes.take_if(|_| !is_pressed);
        let has_cap_to_check =
            state.settings.max_backlog_bytes.or(state.settings.max_group_backlog_bytes).is_some()
                && last.is_none_or(|last| end > last.end);
        let is_enforcing = is_pressed || has_cap_to_check;
        let rest = if is_enforcing { REST } else { COUNTING_REST };
        if self.sweep.is_some()
            || !(is_enforcing || self.watched.contains(&now))
            || last.is_some_and(|last| now < last.rested_at.after(rest))
        {
            return;
        }

        let must_drop = state.settings.when_full == WhenFull::DropOldest
            && state.capacity.used_percent() >= DROP_PERCENT
            && self.freeing.is_none();
        let expired_by = if is_enforcing { now } else { Timestamp::default() };
        let orders = Orders {
            end,
            news_from: last.map_or(Offset::MAX, |last| last.end),
            ends_period: now >= self.period_end,
            expired_by,
            has_expiries: self.next_expiry.take_if(|at| *at <= expired_by).is_some(),
            level_bytes: self.level_bytes.take().filter(|_| must_drop).unwrap_or(u64::MAX),
        };
        if orders.ends_period {
            self.period_end = now.after(TREND_PERIOD);
        }
        state.capacity.backlogs.begin_count();
        self.sweep = Some((now, Sweep::new(orders)));
        self.handle_survey(state, snapshots, Survey::default());
    }

    /// A survey has had a run.
    pub(crate) fn handle_survey(
        &mut self,
        state: &mut State,
        snapshots: &Snapshots,
        survey: Survey,
    ) {
        let Some((began_at, mut sweep)) = self.sweep.take() else { return };
        match sweep.step(state, survey) {
            Some(next) => {
                state.fetches.start_survey(next);
                self.sweep = Some((began_at, sweep));
            }
            None => self.finish(state, snapshots, began_at, sweep),
        }
    }

    fn finish(
        &mut self,
        state: &mut State,
        snapshots: &Snapshots,
        began_at: Timestamp,
        mut sweep: Sweep,
    ) {
        let Orders { end, level_bytes, .. } = sweep.orders;
        if let Some((posts, oldest)) = state.dispatching.cut_retention(level_bytes) {
            state.stats.count_drops(|drops| &mut drops.backlog_cut, posts);
            sweep.note_dropped(state, posts, oldest, |_| POSTS.into());
        }
        if let Some((messages, first)) = &sweep.dropped {
            tracing::warn!(messages, %first, "dropped the oldest of backlogs, which had expired or were past a cap");
            if level_bytes < u64::MAX {
                self.freeing = Some(snapshots.start_freeing(state));
            }
        }
        state.capacity.backlogs.finish_count(sweep.findings.take_accounts());
        if state.capacity.is_pressed() {
            self.weigh_pressure(state, &sweep.findings);
        }
        self.next_expiry = self.next_expiry.into_iter().chain(sweep.next_expiry).min();
        let rested_at =
            state.clock.now().after(REST_PER_WEIGHT * sweep.weight.try_into().unwrap_or(u32::MAX));
        self.last = Some(Swept { began_at, rested_at, end, findings: sweep.findings });
    }

    /// Names what holds the most of a store that is filling up, and decides how far to cut it.
    fn weigh_pressure(&mut self, state: &State, findings: &Findings) {
        let (capacity, now) = (&state.capacity, state.clock.now());
        let post_bytes = state.dispatching.retained_post_bytes();
        let (backlog_bytes, largest) = match findings.largest.first() {
            Some((reader, figures)) if figures.bytes >= post_bytes => {
                (figures.bytes, reader.to_string())
            }
            _ if post_bytes > 0 => (post_bytes, POSTS.into()),
            _ => (0, "none, so it is sessions, retained messages or dead letters".into()),
        };
        let is_news = |(at, was_refusing): (Timestamp, bool)| {
            now.since(at) >= WARNING_INTERVAL || (capacity.is_refusing() && !was_refusing)
        };
        if self.warned.is_none_or(is_news) {
            let used_percent = capacity.used_percent();
            tracing::warn!(used_percent, %largest, backlog_bytes, "storage is filling up");
            self.warned = Some((now, capacity.is_refusing()));
        }
        let worth_bytes = capacity.size_bytes() / 100 * WORTH_DROPPING_PERCENT;
        let is_worth_it = findings.total.bytes + post_bytes >= worth_bytes;
        self.level_bytes = is_worth_it.then_some(backlog_bytes / 4 * 3);
    }
}
