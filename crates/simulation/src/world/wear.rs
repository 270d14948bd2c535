//! Wear: the bytes that reach the disk for a trickle of messages, however full the store is.

use mqtt_codec::QoS;

use super::{Stop, World};
use crate::chance::Chance;
use crate::model::Content;
use crate::plan::BOUND_BYTES;
use crate::report::{Count, note};

/// A snapshot of this many retained topics is as large as a hundred trickled messages.
const RETAINED_TOPICS: usize = 300;

const FILLER_BYTES: usize = 8000;
/// More filler messages than fit. This ends the filling of a store that drops its oldest.
const MAX_FILLERS: usize = 150;

/// How many times the store's size a history is sent.
const OVERFLOWS: usize = 3;

/// The longest that a publisher may be paused while a history's space is freed.
const MAX_PAUSE_PERIODS: usize = 5;

const MESSAGES: u64 = 200;
const PAYLOAD_BYTES: usize = 100;
const PERIOD_MS: u64 = 200;

/// The write budget per message: its record, the reader's progress and the zero-fill ahead of them,
/// plus a share of one rewrite of the whole store, which may fall within the trickle.
const MAX_BYTES_PER_MESSAGE: u64 = 1000 + BOUND_BYTES / MESSAGES;

impl World {
    pub(super) fn trickle_at_every_fill(&mut self, publisher: usize) -> Result<(), Stop> {
        let (stalled, reader) = (self.add_plain_client()?, self.add_plain_client()?);
        self.subscribe(stalled, "$bulk", QoS::AtLeastOnce);
        self.subscribe(reader, "$aside/0", QoS::AtLeastOnce);
        self.settle()?;
        self.clients[stalled].behaviour.is_lazy = true;
        for index in 0..RETAINED_TOPICS {
            self.retain(publisher, &format!("$aside/{index}"), 0);
        }
        self.settle()?;

        let low = self.rng.u64(..80);
        let high = self.rng.u64(80..100);
        for percent in [low, high, u64::MAX] {
            self.fill_to(publisher, percent)?;
            self.check_wear(publisher)?;
        }
        self.clients[stalled].stop_misbehaving();
        self.reconnect_and_settle()
    }

    /// Nothing but a history wants the messages, so none may be refused or left waiting, however
    /// far the publisher runs ahead of the store's snapshots.
    pub(super) fn overflow_history(&mut self, publisher: usize) -> Result<(), Stop> {
        let (mut left_bytes, most_bytes) =
            (OVERFLOWS * BOUND_BYTES as usize, self.rng.pick(&[2000, FILLER_BYTES, 20_000]));
        let window = self.plan.settings.receive_maximum.get().min(4);
        let is_reclaim_slow = !self.rng.one_in(3);
        while left_bytes > 0 {
            for _ in 0..self.rng.u16(1..=window) {
                let padding = self.rng.usize(1..most_bytes);
                left_bytes = left_bytes.saturating_sub(padding);
                let content = Content::new("$bulk", QoS::AtLeastOnce, padding);
                self.clients[publisher].publish(content, &mut self.model);
            }
            if is_reclaim_slow {
                self.commit_without_reclaiming()?;
            } else {
                self.settle()?;
            }
            for _ in 0..MAX_PAUSE_PERIODS {
                if !self.clients[publisher].is_finished() {
                    self.pass_period()?;
                }
            }
            if !self.clients[publisher].is_finished() || self.is_full() {
                self.model.report.fail("a history leaves a publisher refused or waiting".into());
                return Err(Stop);
            }
        }
        self.model.report.count(Count::Overflows);
        (0..10).try_for_each(|_| self.pass_period())?;
        self.check_wear(publisher)
    }

    fn commit_without_reclaiming(&mut self) -> Result<(), Stop> {
        loop {
            let is_busy = self.run_network();
            self.commit_all().map(drop).or_else(|failure| self.check_failure(&failure))?;
            self.measure_disk();
            if !(is_busy | self.run_network()) {
                return self.check();
            }
        }
    }

    fn fill_to(&mut self, publisher: usize, percent: u64) -> Result<(), Stop> {
        for _ in 0..MAX_FILLERS {
            if self.process().used_percent >= percent || self.is_full() {
                break;
            }
            let content = Content::new("$bulk", QoS::AtLeastOnce, FILLER_BYTES);
            self.clients[publisher].publish(content, &mut self.model);
            self.pass_period()?;
        }
        // Let the writes that the filling caused finish, so that they are not counted as wear.
        (0..10).try_for_each(|_| self.pass_period())
    }

    /// Measures the bytes written per retained message, which a full store refuses.
    fn check_wear(&mut self, publisher: usize) -> Result<(), Stop> {
        let (percent, was_full) = (self.process().used_percent, self.is_full());
        let before_bytes = self.machine.disk.inner.written_bytes();
        for _ in 0..MESSAGES {
            // A refused publisher resends the same message when it reconnects.
            if self.clients[publisher].is_finished() {
                self.retain(publisher, "$aside/0", PAYLOAD_BYTES);
            }
            self.reconnect_clients();
            self.pass_period()?;
        }
        let bytes = (self.machine.disk.inner.written_bytes() - before_bytes) / MESSAGES;
        let report = &mut self.model.report;
        note!(report, "{bytes} bytes were written for each message at {percent}% full");
        report.count(match percent {
            _ if was_full => Count::WearWhenFull,
            80.. => Count::WearWhenFilling,
            _ => Count::WearWithRoom,
        });
        if bytes > MAX_BYTES_PER_MESSAGE {
            report.fail(format!("{bytes} bytes are written for each message at {percent}% full"));
        }
        self.check()
    }

    fn pass_period(&mut self) -> Result<(), Stop> {
        self.settle_and_pass(PERIOD_MS)?;
        self.settle()
    }
}
