//! Dispatchers: what each matches, and how it is doing.
//!
//! What a dispatcher matches is in the log. So one that is not running still collects its messages,
//! as a persistent session does while its client is away.

use std::collections::{BTreeMap, BTreeSet};
use std::num::{NonZeroU32, NonZeroUsize};
use std::time::SystemTime;

use mqtt_codec::FilterBuf;
use segment_store::{Offset, QueueId};

use super::health::RATE_SECONDS;
use super::record;
use super::schedule::Schedule;
use crate::context::Context;
use crate::ids::DispatcherId;
use crate::log::{Definition, DispatchChange, Journal, Replay};
use crate::pattern::Pattern;
use crate::position::Position;

/// Which topics a dispatcher takes, and how it retries. Start from [`new`](Self::new).
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DispatcherSettings {
    /// The name that the dispatcher's checkpoints and dead letters are kept under.
    pub name: String,
    /// The dispatcher takes every topic that matches one of these patterns.
    pub patterns: Vec<Pattern>,
    /// The dispatcher also takes every topic that matches one of these MQTT filters.
    pub filters: Vec<FilterBuf>,
    /// Where the dispatcher starts in a topic queue that already exists.
    pub start: Start,
    /// How many NACKs in a row make a message a dead letter.
    pub attempts: NonZeroU32,
    /// How many batches may be under way at once. Failing topics take at most half of these
    /// places, and so never hold up the others.
    pub concurrency: NonZeroUsize,
    /// The most messages in a batch.
    pub batch: NonZeroUsize,
    /// The most that a batch's records take, unless its first alone is larger.
    pub batch_bytes: usize,
    /// The names of the dead-letter queues that get its dead letters.
    pub dead_letters: Vec<String>,
}

impl DispatcherSettings {
    /// A dispatcher that matches nothing yet, with 3 attempts, and 64 single messages at once.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            patterns: Vec::new(),
            filters: Vec::new(),
            start: Start::Earliest,
            attempts: const { NonZeroU32::new(3).unwrap() },
            concurrency: const { NonZeroUsize::new(64).unwrap() },
            batch: NonZeroUsize::MIN,
            batch_bytes: 1 << 20,
            dead_letters: Vec::new(),
        }
    }
}

/// Where a dispatcher starts in a topic queue in which it has no checkpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// At the oldest message that the queue still has, whatever a history has.
    Earliest,
    /// At the next message.
    Latest,
    /// At this position in the history, if the dispatcher is new. Otherwise as `Earliest` for that
    /// position, and as `Latest` for any other.
    History(Position),
}

/// What a dispatcher is doing. Where several apply, it is the first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DispatcherState {
    /// It is not registered, and only collects messages.
    #[default]
    Stopped,
    /// It is searching the history for its topics.
    Rewinding,
    /// Its destination has asked for a pause.
    Paused,
    /// It backs off as a whole, or its destination has failed a check.
    Down,
    /// The last attempt failed in some of its topics.
    Retrying,
    /// Its last few messages all became dead letters.
    Refusing,
    /// It has messages to send.
    Delivering,
    /// Nothing waits for it.
    Idle,
}

/// A dispatcher as it stands now. Counts are since the broker started, unless they say otherwise.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DispatcherStatus {
    /// The dispatcher's name.
    pub name: String,
    /// Whether it has been registered since the broker started. If not, it only collects messages.
    pub is_running: bool,
    /// What it is doing.
    pub state: DispatcherState,
    /// Topics in which the dispatcher has a checkpoint.
    pub topics: u64,
    /// Topics with messages past the checkpoint.
    pub topics_behind: u64,
    /// Topics whose last dispatch failed.
    pub topics_failing: u64,
    /// Topics with a checkpoint that the dispatcher no longer matches, or all if it is not running.
    pub topics_suspended: u64,
    /// Messages that the consumer acknowledged.
    pub acknowledged: u64,
    /// Dispatches that got neither ACK nor NACK.
    pub failures: u64,
    /// The cause of the latest failure or dead letter.
    pub last_failure: Option<String>,
    /// Whether it was a dead letter, whose cause may quote the message.
    pub is_last_failure_a_letter: bool,
    /// When that was.
    pub last_failure_at: Option<SystemTime>,
    /// Messages that it passed over, because they were made from its own outputs.
    pub loops_cut: u64,
    /// Messages that the destination had confirmed, and was later found to lack.
    pub lost_by_destination: u64,
    /// How many of those have been written again.
    pub recovered: u64,
    /// Dead letters that are kept now, from this run or before.
    pub dead_letters: u64,
    recently_acknowledged: u64,
}

impl DispatcherStatus {
    /// The rate of acknowledged messages, over the last five seconds.
    pub fn messages_per_second(&self) -> f64 {
        self.recently_acknowledged as f64 / RATE_SECONDS as f64
    }

    pub(crate) fn note_failure(&mut self, cause: String, cx: &Context) {
        let now = cx.clock.wall_at(cx.clock.now());
        (self.last_failure, self.last_failure_at) = (Some(cause), Some(now));
        self.is_last_failure_a_letter = false;
    }
}

#[derive(Debug)]
pub(crate) struct Dispatcher {
    pub(crate) definition: Definition,
    /// `None` unless the dispatcher is running.
    pub(crate) settings: Option<DispatcherSettings>,
    pub(crate) schedule: Schedule,
    /// The part of the history that has yet to be searched for its topics. Until that is done, it
    /// sends nothing.
    pub(crate) rewind: Option<Replay>,
    /// Only the counters are kept current. The other fields are filled in on request.
    pub(crate) status: DispatcherStatus,
}

impl Dispatcher {
    pub(crate) fn id(&self) -> DispatcherId {
        self.definition.id
    }

    pub(crate) fn is_running(&self) -> bool {
        self.settings.is_some()
    }

    /// Fills in the state and the rate of a status whose topics have been counted.
    pub(crate) fn complete(&self, status: &mut DispatcherStatus, cx: &Context) {
        let (health, now) = (&self.schedule.health, cx.clock.now());
        status.recently_acknowledged = health.recently_acknowledged(now);
        status.state = match () {
            () if !self.is_running() => DispatcherState::Stopped,
            () if self.rewind.is_some() => DispatcherState::Rewinding,
            () if health.is_paused(now) => DispatcherState::Paused,
            () if health.is_down() || health.has_failed_check => DispatcherState::Down,
            () if status.topics_failing > 0 => DispatcherState::Retrying,
            () if health.is_refusing() => DispatcherState::Refusing,
            () if self.schedule.is_idle() => DispatcherState::Idle,
            () => DispatcherState::Delivering,
        };
    }
}

#[derive(Debug, Default)]
pub(crate) struct Dispatchers {
    by_id: BTreeMap<DispatcherId, Dispatcher>,
    /// Those that have been given a topic's turn since the driver last asked.
    pub(crate) scheduled: BTreeSet<DispatcherId>,
    /// Those whose rewind waits for the log to be durable up to its end.
    pub(crate) to_scan: BTreeSet<DispatcherId>,
}

impl Dispatchers {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Dispatcher> {
        self.by_id.values()
    }

    pub(crate) fn get(&self, id: DispatcherId) -> Option<&Dispatcher> {
        self.by_id.get(&id)
    }

    pub(crate) fn get_mut(&mut self, id: DispatcherId) -> Option<&mut Dispatcher> {
        self.by_id.get_mut(&id)
    }

    pub(crate) fn find(&self, name: &str) -> Option<&Dispatcher> {
        self.iter().find(|dispatcher| dispatcher.definition.name == name)
    }

    /// The definition of the dispatcher called `name`, or a new one that is not yet recorded.
    pub(crate) fn definition(&self, name: &str, seed: u64, journal: &Journal) -> Definition {
        self.find(name).map(|known| known.definition.clone()).unwrap_or_else(|| {
            let id = DispatcherId(journal.next_offset());
            Definition { id, name: name.into(), seed, patterns: Vec::new(), filters: Vec::new() }
        })
    }

    pub(crate) fn define(&mut self, journal: &mut Journal, definition: &Definition) {
        if self.by_id.get(&definition.id).is_none_or(|known| known.definition != *definition) {
            self.apply(definition.clone());
            record(journal, DispatchChange::Dispatcher(definition.clone()));
        }
    }

    pub(crate) fn apply(&mut self, definition: Definition) {
        let (schedule, status) = Default::default();
        let rewind = self.by_id.remove(&definition.id).and_then(|old| old.rewind);
        self.by_id.insert(
            definition.id,
            Dispatcher { definition, settings: None, schedule, rewind, status },
        );
    }

    pub(crate) fn apply_rewind(&mut self, id: DispatcherId, rewind: Option<Replay>) {
        let Some(dispatcher) = self.by_id.get_mut(&id) else { return };
        self.to_scan.extend(rewind.is_some().then_some(id));
        dispatcher.rewind = rewind;
    }

    pub(crate) fn remove(&mut self, id: DispatcherId) {
        self.by_id.remove(&id);
        self.scheduled.remove(&id);
    }

    /// Gives `queue` a turn, once the log is durable up to `durable`.
    pub(crate) fn schedule(&mut self, id: DispatcherId, queue: QueueId, durable: Offset) {
        if let Some(dispatcher) = self.get_mut(id) {
            dispatcher.schedule.push(queue, durable);
            self.scheduled.insert(id);
        }
    }

    pub(crate) fn write_snapshot(&self, journal: &mut Journal) {
        for Dispatcher { definition, rewind, .. } in self.iter() {
            record(journal, DispatchChange::Dispatcher(definition.clone()));
            if rewind.is_some() {
                record(journal, DispatchChange::Rewinding(definition.id, rewind.clone()));
            }
        }
    }
}
