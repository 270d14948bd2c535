//! Backlog accounting: measuring backlogs to report them, clear expired messages and enforce caps.
//!
//! Sizes are not tracked on the hot path. While they are needed, a *pass* visits each reader in
//! turn and reads the log to count what has joined its backlog since the last pass. Only counted
//! messages are ever cut, so a cap may be overrun by what arrives between two passes. A pass that
//! only feeds the dashboard or the API drops nothing and writes nothing.

mod pass;
mod report;

use std::ops::Range;
use std::time::Duration;

use segment_store::Offset;

use self::pass::{Pass, PassPlan};
pub(crate) use self::report::Report;
use crate::context::Context;
use crate::delivery::Readers;
use crate::ids::ReaderId;
use crate::log::Gate;
use crate::reader::BacklogScan;
use crate::settings::WhenFull;
use crate::snapshot::{FreeingTicket, Snapshots};
use crate::time::Timestamp;

/// How full the store is when `DropOldest` starts: early enough to free space before any refusal.
const DROP_PERCENT: u64 = 90;
/// Backlogs are not cut if together they take less than this share of the store.
const WORTH_DROPPING_PERCENT: u64 = 5;

const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// How long passes continue after sizes were asked for. It spans a metrics scraper's interval.
const WATCH_DURATION: Duration = Duration::from_secs(120);
/// A backlog is growing if it has grown in this period, or in the last and not shrunk since.
const TREND_PERIOD: Duration = Duration::from_secs(30);
/// The pause between passes that enforce a cap or watch a nearly full store.
const ENFORCING_PAUSE: Duration = Duration::from_millis(250);
/// The pause between passes that only count.
const COUNTING_PAUSE: Duration = Duration::from_secs(1);
/// Added to the pause after a pass, for each unit of `Readers::weight` that the pass visited.
const PAUSE_PER_WEIGHT: Duration = Duration::from_micros(5);

const POSTS: &str = "posted messages within their retention";

#[derive(Debug, Default)]
pub(crate) struct Accounting {
    pass: Option<Pass>,
    last: Option<FinishedPass>,
    /// Readers whose oldest messages have been dropped, and whose reads must be restarted.
    pub(crate) moved: Vec<ReaderId>,
    /// The period in which sizes are wanted: from the first request until a while after the last.
    watched: Range<Timestamp>,
    period_end: Timestamp,
    /// No reader's first message expires before this.
    next_expiry: Option<Timestamp>,
    /// The size that the next pass may cut backlogs down to.
    level_bytes: Option<u64>,
    /// Set after a cut to free space. No more is cut until a measurement shows what that freed.
    freeing: Option<FreeingTicket>,
    /// When the last warning was, and whether messages were being refused then.
    warned: Option<(Timestamp, bool)>,
}

#[derive(Debug)]
struct FinishedPass {
    began_at: Timestamp,
    /// When the pass ended, plus its `PAUSE_PER_WEIGHT`. The usual pause starts here.
    paused_until: Timestamp,
    end: Offset,
    report: Report,
}

impl Accounting {
    /// Notes that sizes are wanted. Returns whether the last pass began within `watched`.
    pub(crate) fn watch(&mut self, now: Timestamp) -> bool {
        let since = if self.watched.contains(&now) { self.watched.start } else { now };
        self.watched = since..now.after(WATCH_DURATION);
        self.last.as_ref().is_some_and(|last| last.began_at >= since)
    }

    /// Whether the last pass counted every record that `gate` waits for.
    pub(crate) fn has_counted(&self, gate: Gate) -> bool {
        self.last.as_ref().is_some_and(|last| gate.is_open(last.end))
    }

    pub(crate) fn report(&self) -> Option<&Report> {
        self.last.as_ref().map(|last| &last.report)
    }

    /// Allows the next cut if the store's new measurement includes what the last cut freed.
    pub(crate) fn handle_measure(&mut self, snapshots: &Snapshots) {
        self.freeing.take_if(|ticket| snapshots.has_freed(*ticket));
    }

    pub(crate) fn begin_if_due(&mut self, readers: &mut Readers<'_>, snapshots: &Snapshots) {
        let cx = &mut *readers.cx;
        let (now, end) = (cx.clock.now(), cx.journal.durable());
        let (last, is_nearly_full) = (self.last.as_ref(), cx.capacity.is_nearly_full());
        // The size to cut to would be out of date by the next time that the store fills.
        self.level_bytes.take_if(|_| !is_nearly_full);
        let has_cap_to_check =
            cx.settings.max_backlog_bytes.or(cx.settings.max_group_backlog_bytes).is_some()
                && last.is_none_or(|last| end > last.end);
        let is_enforcing = is_nearly_full || has_cap_to_check;
        let pause = if is_enforcing { ENFORCING_PAUSE } else { COUNTING_PAUSE };
        if self.pass.is_some()
            || !(is_enforcing || self.watched.contains(&now))
            || last.is_some_and(|last| now < last.paused_until.after(pause))
        {
            return;
        }

        let must_drop = cx.settings.when_full == WhenFull::DropOldest
            && cx.capacity.used_percent() >= DROP_PERCENT
            && self.freeing.is_none();
        let expired_by = if is_enforcing { now } else { Timestamp::default() };
        let plan = PassPlan {
            began_at: now,
            end,
            growth_from: last.map_or(Offset::MAX, |last| last.end),
            ends_period: now >= self.period_end,
            expired_by,
            has_expiries: self.next_expiry.take_if(|at| *at <= expired_by).is_some(),
            level_bytes: self.level_bytes.take().filter(|_| must_drop).unwrap_or(u64::MAX),
        };
        if plan.ends_period {
            self.period_end = now.after(TREND_PERIOD);
        }
        cx.capacity.backlogs.begin_count();
        self.pass = Some(Pass::new(plan));
        self.handle_scan(readers, snapshots, BacklogScan::default());
    }

    /// Continues the pass with a scan that has come back from the driver.
    pub(crate) fn handle_scan(
        &mut self,
        readers: &mut Readers<'_>,
        snapshots: &Snapshots,
        scan: BacklogScan,
    ) {
        let Some(mut pass) = self.pass.take() else { return };
        let next = pass.step(readers, scan);
        self.moved.append(&mut pass.moved);
        match next {
            Some(next) => {
                readers.cx.fetches.start_scan(next);
                self.pass = Some(pass);
            }
            None => self.finish(readers, snapshots, pass),
        }
    }

    fn finish(&mut self, readers: &mut Readers<'_>, snapshots: &Snapshots, mut pass: Pass) {
        let PassPlan { began_at, end, level_bytes, .. } = pass.plan;
        let Readers { cx, dispatching, .. } = readers;
        if let Some((posts, oldest)) = dispatching.retention.cut(level_bytes) {
            cx.stats.count_drops(|drops| &mut drops.backlog_cut, posts);
            cx.note_dropped(oldest);
            pass.dropped.get_or_insert_with(|| (0, POSTS.into())).0 += posts;
        }
        if let Some((messages, first)) = &pass.dropped {
            tracing::warn!(messages, %first, "dropped the oldest messages of backlogs, which had expired or were past a cap");
            if level_bytes < u64::MAX {
                self.freeing = Some(snapshots.start_freeing(&mut cx.released));
            }
        }
        cx.capacity.backlogs.finish_count(pass.report.take_accounts());
        if cx.capacity.is_nearly_full() {
            self.review_largest_backlog(cx, dispatching.retention.bytes(), &pass.report);
        }
        self.next_expiry = self.next_expiry.into_iter().chain(pass.next_expiry).min();
        let paused_until =
            cx.clock.now().after(PAUSE_PER_WEIGHT * pass.weight.try_into().unwrap_or(u32::MAX));
        self.last = Some(FinishedPass { began_at, paused_until, end, report: pass.report });
    }

    /// Warns of the largest backlog in a nearly full store, and sets `level_bytes` to 3/4 of it.
    fn review_largest_backlog(&mut self, cx: &Context, post_bytes: u64, report: &Report) {
        let (capacity, now) = (&cx.capacity, cx.clock.now());
        let (backlog_bytes, largest) = match report.largest.first() {
            Some((reader, stats)) if stats.bytes >= post_bytes.max(1) => {
                (stats.bytes, reader.to_string())
            }
            _ if post_bytes > 0 => (post_bytes, POSTS.into()),
            _ => (0, "none: sessions, retained messages or dead letters take the space".into()),
        };
        let is_warning_due = |(at, was_refusing): (Timestamp, bool)| {
            now.since(at) >= WARNING_INTERVAL || (capacity.is_refusing() && !was_refusing)
        };
        if self.warned.is_none_or(is_warning_due) {
            let used_percent = capacity.used_percent();
            tracing::warn!(used_percent, %largest, backlog_bytes, "storage is filling up");
            self.warned = Some((now, capacity.is_refusing()));
        }
        let worth_bytes = capacity.size_bytes() / 100 * WORTH_DROPPING_PERCENT;
        let is_worth_it = report.total.bytes + post_bytes >= worth_bytes;
        self.level_bytes = is_worth_it.then_some(backlog_bytes / 4 * 3);
    }
}
