//! The broker's whole state. A packet's handler gets all of it, and lends the lower layers only the
//! parts that they use.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::EventBacklogs;
use super::room::TopicTable;
use super::system::System;
use crate::access::Rules;
use crate::connection::Connections;
use crate::context::Context;
use crate::delivery::{
    Client, Dispatching, GroupReader, Readers, Recipient, SessionReader, Sessions, SharedGroups,
};
use crate::ids::ConnectionId;
use crate::routing::{Retained, Router, SeenTopics, Wills};
use crate::stats::BrokerStats;

pub(crate) struct State {
    pub(crate) cx: Context,
    pub(crate) rules: Rules,
    pub(crate) connections: Connections,
    pub(crate) sessions: Sessions,
    pub(crate) router: Router,
    pub(crate) retained: Retained,
    pub(crate) wills: Wills,
    pub(crate) seen: SeenTopics,
    pub(crate) groups: SharedGroups,
    pub(crate) dispatching: Dispatching,
    pub(crate) system: System,
    pub(crate) event_backlogs: EventBacklogs,
    /// The connections whose publishes have been refused for `max_total_state_bytes`.
    pub(crate) awaiting_memory: BTreeMap<TopicTable, BTreeSet<ConnectionId>>,
    /// Whether no stored topic or property can have a disallowed character.
    pub(crate) is_text_checked: bool,
}

impl State {
    /// Moves the broker's time on to `now`.
    #[inline]
    pub(crate) fn advance(&mut self, now: Instant) {
        self.cx.clock.advance(now);
        self.connections.traces.now = self.cx.clock.now();
    }

    #[inline(always)]
    pub(crate) fn recipient(&mut self, client: Client) -> Recipient<'_> {
        Recipient::new(&mut self.cx, &mut self.connections, &mut self.sessions, client)
    }

    #[inline(always)]
    pub(crate) fn room(&self, client: Client) -> usize {
        client.room(&self.connections, &self.sessions, &self.cx.settings)
    }

    #[inline]
    pub(crate) fn session_reader(&mut self, client: Client) -> SessionReader<'_> {
        let Self { cx, connections, sessions, router, retained, .. } = self;
        SessionReader { cx, connections, sessions, router, retained, client }
    }

    #[inline]
    pub(crate) fn group_reader(&mut self) -> GroupReader<'_> {
        let Self { cx, connections, sessions, router, groups, .. } = self;
        GroupReader { cx, connections, sessions, router, groups }
    }

    pub(crate) fn readers(&mut self) -> Readers<'_> {
        let Self { cx, sessions, groups, dispatching, router, .. } = self;
        Readers { cx, sessions, groups, dispatching, router }
    }

    /// Makes the histories, and their routes, follow the settings.
    pub(crate) fn configure_histories(&mut self) {
        let Context { histories, settings, journal, clock, .. } = &mut self.cx;
        histories.configure(&settings.history, journal, clock.now());
        let filters = histories
            .iter()
            .flat_map(|kept| kept.filters().map(|filter| (filter, kept.stored.queue)));
        self.router.set_histories(filters);
    }

    /// Gives up whatever is past a history's limits, or takes space that the store needs.
    #[inline]
    pub(crate) fn enforce_history_limits(&mut self) {
        let Context { histories, settings, capacity, journal, released, clock, .. } = &mut self.cx;
        let was_awaited = histories.is_space_awaited();
        if was_awaited || !histories.is_empty() {
            histories.enforce_limits(settings, capacity, journal, released, clock.now());
        }
        if was_awaited && !histories.is_space_awaited() {
            self.connections.resume_after_freeing();
        }
    }

    /// What is left of `max_total_state_bytes`.
    #[inline]
    pub(crate) fn free_memory_bytes(&self) -> usize {
        let used_bytes = self.sessions.memory_bytes()
            + self.router.memory_bytes()
            + self.wills.memory_bytes()
            + self.retained.memory_bytes()
            + self.dispatching.topics.memory_bytes();
        self.cx.settings.max_total_state_bytes.saturating_sub(used_bytes)
    }

    pub(crate) fn stats(&self) -> BrokerStats {
        let Self { cx, connections, sessions, retained, router, groups, dispatching, .. } = self;
        let stats = &cx.stats;
        debug_assert_eq!(stats.messages_inflight, sessions.inflight_count() as u64);
        let clients_total = sessions.len() as u64;
        BrokerStats {
            pending_bytes: connections.pending_bytes() as u64,
            unfinished_bytes: connections.unfinished_bytes() as u64,
            clients_total,
            clients_disconnected: clients_total - stats.clients_connected,
            retained_messages: retained.len() as u64,
            subscriptions: router.subscription_count() - groups.in_grace_count() as u64,
            topic_queues: dispatching.topics.len() as u64,
            uptime: cx.clock.uptime(),
            ..stats.clone()
        }
    }
}
