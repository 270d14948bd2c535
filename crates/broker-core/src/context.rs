//! The state that every layer shares: settings, clock, counters and the write-ahead log.

use std::time::SystemTime;

use segment_store::Offset;

use crate::event::{ClientEvent, Detail, Subject, Why};
use crate::event_queue::EventQueue;
use crate::history::{Coverage, Histories};
use crate::ids::ReaderId;
use crate::log::{
    Capacity, Gate, Journal, Page, Query, Record, Released, Replay, Source, Topics, Uncounted,
};
use crate::position::Position;
use crate::reader::{Fetches, Need, Ticket};
use crate::settings::Settings;
use crate::stats::BrokerStats;
use crate::time::{Calendar, Clock, Marks, Timestamp};

/// The estimated bytes that one session or subscription adds to the stored snapshots.
const STATE_ITEM_BYTES: u64 = 256;

/// A position may be this far in the future, by the error of a client's clock, and not be reported.
const CLOCK_ERROR_SECS: u32 = 60;

/// The parts of a broker that belong to no client, reader or topic.
pub(crate) struct Context {
    pub(crate) settings: Settings,
    pub(crate) stats: BrokerStats,
    pub(crate) clock: Clock,
    pub(crate) calendar: Calendar,
    pub(crate) marks: Marks,
    pub(crate) histories: Histories,
    pub(crate) journal: Journal,
    pub(crate) capacity: Capacity,
    pub(crate) released: Released,
    pub(crate) fetches: Fetches,
    /// Whether the store can read one topic of a history.
    pub(crate) has_topic_index: bool,
    pub(crate) next_gap_warning: Timestamp,
    pub(crate) events: EventQueue,
}

impl Context {
    /// The gate for an acknowledgement that depends on `gate`. With `acknowledges_only_by_commit`
    /// it waits for the next batch, and a record is appended if that batch would be empty.
    #[inline]
    pub(crate) fn acknowledgement_gate(&mut self, gate: Gate) -> Gate {
        if !self.settings.acknowledges_only_by_commit {
            return gate;
        }
        if !self.journal.has_open_records() {
            self.record_clock();
        }
        self.journal.gate()
    }

    /// Appends a note that ties the broker's time to the wall clock.
    pub(crate) fn record_clock(&mut self) {
        self.journal.append(&Record::Clock(self.clock.note()));
    }

    /// Asks the driver for a page, as soon as all that `query` covers is durable.
    pub(crate) fn start_read(&mut self, reader: ReaderId, need: Need, query: Query) -> Ticket {
        self.fetches.start(reader, need, query, self.journal.durable())
    }

    /// A replay of `topics` from `position` up to the offset `end`, and how much of that is kept.
    pub(crate) fn plan_replay(
        &self,
        topics: Option<&Topics>,
        position: Position,
        end: Offset,
    ) -> (Replay, Coverage) {
        let (replay, coverage) =
            self.histories.plan_replay(topics, position, end, &self.calendar, self.clock.now());
        let is_ahead = match position {
            Position::Offset(offset) => offset > self.journal.next_offset().get(),
            _ => replay.since > self.clock.now().after_secs(CLOCK_ERROR_SECS),
        };
        (replay, if is_ahead && coverage != Coverage::Nothing { Coverage::Ahead } else { coverage })
    }

    /// Counts, logs and reports that a replay for `reader` reaches past what is kept.
    #[cold]
    pub(crate) fn report_history_gap(&mut self, reader: Subject, coverage: Coverage) {
        self.stats.history_gaps += 1;
        // At most one line a second, since one SUBSCRIBE can ask for thousands of replays.
        if self.clock.now() >= self.next_gap_warning {
            self.next_gap_warning = self.clock.now().after_secs(1);
            tracing::warn!(reader = ?reader.client_id, "a replay is incomplete: {coverage}");
        }
        let kept_from = if let Coverage::Since(time) = coverage { Some(time) } else { None };
        let why = Why { code: "history_gap", text: coverage.to_string().into() };
        self.report(reader, Detail::HistoryGap(why, kept_from));
    }

    /// The time of an event that happens now.
    pub(crate) fn event_time(&self) -> SystemTime {
        self.calendar.date_of(self.clock.now())
    }

    /// Queues an event, to be published once its cause has been handled in full.
    pub(crate) fn report(&mut self, subject: Subject, detail: Detail) {
        self.events.push(ClientEvent { time: self.event_time(), subject, detail });
    }

    /// Counts, logs and reports the messages that expired while they waited [MQTT5-3.3.2-5].
    #[cold]
    pub(crate) fn report_expired(&mut self, reader: Subject, count: u64) {
        self.stats.count_drops(|drops| &mut drops.expired, count);
        tracing::info!(reader = ?reader.client_id, count, "dropping messages that expired while they waited");
        self.events.add_drops(reader, Why::EXPIRED, count);
    }

    /// Whether so much is unsynced that publishers should get backpressure.
    #[inline]
    pub(crate) fn is_disk_behind(&self) -> bool {
        self.journal.unsynced_bytes() > self.settings.max_unsynced_bytes()
    }

    /// Notes that a finished delivery no longer needs its message.
    #[inline]
    pub(crate) fn note_delivered(&mut self, source: Source) {
        // A retained message is still needed, or was released when it was replaced.
        if let Source::Subscription(_, offset) | Source::Group(_, offset) = source {
            // Zero, since its bytes were counted when it was read from the log, or else written.
            self.note_released_bytes(offset, 0);
        }
    }

    /// Notes that a reader has moved past the records of `page`, and no longer needs them.
    pub(crate) fn note_passed(&mut self, page: &Page) {
        if let Some(first) = page.records().next() {
            self.note_released_bytes(first.offset(), page.len_bytes() as u64);
        }
    }

    /// Notes that a session or subscription has ended, so the next snapshot will be smaller.
    pub(crate) fn note_state_shrunk(&mut self) {
        self.note_released_bytes(self.journal.next_offset(), STATE_ITEM_BYTES);
    }

    /// Notes that a backlog of unknown size has been dropped, from `offset` on.
    pub(crate) fn note_dropped(&mut self, offset: Offset) {
        self.released.add(offset, Uncounted::Backlog);
    }

    /// Notes that a reader no longer needs `bytes` of records from `offset` on.
    #[inline]
    pub(crate) fn note_released_bytes(&mut self, offset: Offset, bytes: u64) {
        self.released.add_counted(offset, bytes, self.clock.now());
    }

    /// Notes that one record, of unknown size, is no longer needed.
    #[inline]
    pub(crate) fn note_released(&mut self, offset: Offset) {
        self.released.add(offset, Uncounted::Record);
    }
}
