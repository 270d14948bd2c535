//! The parts of a broker. Each keeps its own invariants, and `protocol` has the rules between them.

use std::fmt::Display;

use segment_store::{Corruption, Offset};

use crate::access::Rules;
use crate::capacity::Capacity;
use crate::connection::{ConnectionId, Connections, Writer};
use crate::dispatch::Dispatching;
use crate::fetch::{Fetches, Page};
use crate::journal::{Gate, Journal};
use crate::record::Record;
use crate::retained::Retained;
use crate::router::Router;
use crate::session::{Sessions, Source};
use crate::shared_group::SharedGroups;
use crate::snapshot::Released;
use crate::system::System;
use crate::time::{Clock, Marks};
use crate::will::Wills;
use crate::{BrokerStats, Settings};

/// About what a session or a subscription takes in the snapshots that a store keeps.
const STATE_ITEM_BYTES: u64 = 256;

pub(crate) struct State {
    pub(crate) settings: Settings,
    pub(crate) rules: Rules,
    pub(crate) clock: Clock,
    pub(crate) marks: Marks,
    pub(crate) journal: Journal,
    pub(crate) capacity: Capacity,
    pub(crate) stats: BrokerStats,
    pub(crate) connections: Connections,
    pub(crate) sessions: Sessions,
    pub(crate) router: Router,
    pub(crate) retained: Retained,
    pub(crate) wills: Wills,
    pub(crate) groups: SharedGroups,
    pub(crate) dispatching: Dispatching,
    pub(crate) fetches: Fetches,
    pub(crate) system: System,
    pub(crate) released: Released,
    /// Whether the log is known to hold no message with text that is now refused.
    pub(crate) is_text_checked: bool,
}

impl State {
    #[inline]
    pub(crate) fn writer(&mut self, connection: ConnectionId) -> Writer<'_> {
        self.connections.writer(connection, &mut self.stats)
    }

    /// The gate for an acknowledgement that itself depends only on `gate`.
    #[inline]
    pub(crate) fn acknowledgement_gate(&mut self, gate: Gate) -> Gate {
        if !self.settings.acknowledges_only_by_commit {
            return gate;
        }
        if !self.journal.has_open_records() {
            self.journal.append(&Record::Clock(self.clock.note()));
        }
        self.journal.gate()
    }

    /// What is left of `max_total_state_bytes`.
    #[inline]
    pub(crate) fn free_memory_bytes(&self) -> usize {
        let used_bytes = self.sessions.memory_bytes()
            + self.router.memory_bytes()
            + self.wills.memory_bytes()
            + self.retained.memory_bytes()
            + self.dispatching.memory_bytes();
        self.settings.max_total_state_bytes.saturating_sub(used_bytes)
    }

    /// Whether so much waits for the disk that the connections which add to it should be paused.
    #[inline]
    pub(crate) fn is_disk_behind(&self) -> bool {
        self.journal.unsynced_bytes() > self.settings.max_unsynced_bytes()
    }

    pub(crate) fn stats(&self) -> BrokerStats {
        let Self { stats, connections, sessions, retained, router, groups, dispatching, .. } = self;
        debug_assert_eq!(stats.messages_inflight, sessions.inflight_count() as u64);
        let clients_total = sessions.len() as u64;
        BrokerStats {
            pending_bytes: connections.pending_bytes() as u64,
            unfinished_bytes: connections.unfinished_bytes() as u64,
            clients_total,
            clients_disconnected: clients_total - stats.clients_connected,
            retained_messages: retained.len() as u64,
            subscriptions: router.subscription_count() - groups.in_grace_count() as u64,
            topic_queues: dispatching.topic_count() as u64,
            uptime: self.clock.uptime(),
            ..stats.clone()
        }
    }

    /// A delivery no longer needs its message.
    #[inline]
    pub(crate) fn note_delivered(&mut self, source: Source) {
        // A retained message is still needed, or was released when it was replaced.
        if let Source::Subscription(_, offset) | Source::Group(_, offset) = source {
            // Its bytes were counted when it was read from the log, or as traffic if it never was.
            self.note_released_bytes(offset, 0);
        }
    }

    /// A reader has moved past the records of `page`.
    pub(crate) fn note_passed(&mut self, page: &Page) {
        if let Some(first) = page.records().next() {
            self.note_released_bytes(first.offset(), page.len_bytes() as u64);
        }
    }

    /// The next snapshot will be smaller, which is a reason to take it only if the store is filling up.
    pub(crate) fn note_state_shrunk(&mut self) {
        self.note_released_bytes(self.journal.next_offset(), STATE_ITEM_BYTES);
    }

    /// A backlog of any size has been given up, from `offset` on.
    pub(crate) fn note_dropped(&mut self, offset: Offset) {
        self.released.add_backlog(offset);
    }

    /// Records from `offset` on, which take `bytes`, are no longer needed by one of their readers.
    #[inline]
    pub(crate) fn note_released_bytes(&mut self, offset: Offset, bytes: u64) {
        self.released.add_counted(offset, bytes, self.clock.now());
    }

    /// A record of any size is no longer needed.
    #[inline]
    pub(crate) fn note_released(&mut self, offset: Offset) {
        self.released.add_record(offset);
    }
}

/// `cost` says what has gone with it, as far as that is known.
pub(crate) fn report_damage(stats: &mut BrokerStats, damage: &Corruption, cost: impl Display) {
    stats.corrupt_records += 1;
    tracing::error!(%cost, %damage, "skipping damaged data");
}
