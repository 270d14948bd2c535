//! What the answer to a batch leads to.
//!
//! A batch that gets a NACK is halved, by topic and then within the topic, and the halves are sent
//! at once. Too many NACKs in a row for one message alone make it a dead letter. Anything else but
//! an ACK is retried for ever, with a growing delay, and starts the count of NACKs again.
//!
//! A dead letter is durable before its topic goes on. So a destination that ignores what it has
//! already seen cannot hide, after a crash, that the message was refused.

use std::collections::BTreeMap;
use std::time::Duration;

use segment_store::{Offset, QueueId};

use super::Dispatching;
use super::dead_letter::DeadLetters;
use super::dispatcher::{Dispatcher, DispatcherSettings, DispatcherStatus};
use super::health::retry_delay;
use super::lease::{Fate, PAGE_BYTES, Part, Turn};
use super::schedule::{Group, Schedule};
use super::topic_queue::{Activity, TopicQueues, TopicReader};
use crate::context::Context;
use crate::event::{Subject, Why};
use crate::ids::DispatcherId;
use crate::log::{DeadMessage, DispatchChange, LoggedMessage, Record};
use crate::stats::report_damage;

/// The topics of a failed batch are retried in this many groups. Each round may cost a timeout.
const RETRY_GROUPS: usize = 8;

/// A topic's share of a failed batch is divided by this for its retry, for the same reason.
const RETRY_SHRINK: u32 = 4;

const NO_ROOM: &str = "storage has no room for a dead letter";

/// The outcome of sending a batch.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Answer {
    /// The consumer accepted every message.
    Ack,
    /// The driver had no use for any message, and sent nothing. They count as accepted.
    Filtered,
    /// The consumer refused the batch because of some message in it, with this cause.
    Nack(String),
    /// No valid answer came, for this cause: the consumer was down, broken or too slow.
    Failed(String),
    /// As `Failed`, and the consumer has asked to be sent nothing for this long.
    Paused(String, Duration),
    /// The driver stopped waiting, since the turn was
    /// [in the way](crate::dispatch::Queues::is_in_the_way).
    Abandoned,
}

/// The parts of the state that an answer changes.
struct Answered<'a> {
    cx: &'a mut Context,
    id: DispatcherId,
    settings: &'a DispatcherSettings,
    schedule: &'a mut Schedule,
    status: &'a mut DispatcherStatus,
    topics: &'a mut TopicQueues,
    dead_letters: &'a mut DeadLetters,
}

impl Dispatching {
    pub(crate) fn finish(&mut self, cx: &mut Context, mut turn: Turn, answer: Answer) {
        let Some((mut this, is_current)) = self.answered(cx, &turn) else { return };
        this.schedule.end_lease(turn.permit);
        for damage in turn.parts.iter_mut().flat_map(|part| part.page.damage.drain(..)) {
            let cost = format!("a message for dispatcher {:?}", this.settings.name);
            report_damage(&mut this.cx.stats, &damage, cost);
        }
        if let Answer::Paused(_, pause) = answer {
            this.schedule.health.pause(this.cx.clock.now().after(pause));
        }
        if is_current {
            this.apply(turn, answer);
        } else {
            // The dispatcher has been rewound meanwhile, and will come to these messages again.
            let durable = this.cx.journal.next_offset();
            turn.parts.iter().for_each(|part| this.schedule.push(part.queue, durable));
        }
    }

    /// Makes dead letters of a turn's messages, given by offset with their causes, and takes them
    /// out of it. Fails once storage has no room for the next.
    pub(crate) fn reject(
        &mut self,
        cx: &mut Context,
        turn: &mut Turn,
        causes: &BTreeMap<u64, String>,
    ) -> Result<(), &'static str> {
        let Some((mut this, true)) = self.answered(cx, turn) else { return Ok(()) };
        turn.parts.iter_mut().try_for_each(|part| this.reject(part, causes))
    }

    /// Also returns whether the turn began after the dispatcher's last rewind.
    fn answered<'a>(
        &'a mut self,
        cx: &'a mut Context,
        turn: &Turn,
    ) -> Option<(Answered<'a>, bool)> {
        let (id, Self { dispatchers, topics, dead_letters, .. }) = (turn.dispatcher, self);
        let Dispatcher { definition, settings, schedule, status, .. } = dispatchers.get_mut(id)?;
        let settings = settings.as_ref()?;
        let answered = Answered { cx, id, settings, schedule, status, topics, dead_letters };
        Some((answered, definition.seed == turn.seed))
    }
}

impl Answered<'_> {
    fn apply(&mut self, turn: Turn, answer: Answer) {
        let (now, batch) = (self.cx.clock.now(), self.settings.batch.get());
        let sent: usize = turn.parts.iter().map(|part| part.sent().count()).sum();
        if sent > 0
            && matches!(answer, Answer::Ack | Answer::Nack(_))
            && self.schedule.health.note_answer(turn.permit.since, now)
        {
            tracing::info!(dispatcher = ?self.settings.name, "the destination answers again");
            self.schedule.retry_all(now);
        }
        let used = turn.parts.iter().filter(|part| !part.is_left_out).count();
        self.schedule.adapt_width(turn.parts.len(), used, turn.is_full, batch);

        let is_taken = matches!(answer, Answer::Ack | Answer::Filtered);
        let (mut undone, mut left_out) = (Vec::new(), Vec::new());
        for part in turn.parts {
            self.adapt_window(&part, &answer);
            if !self.pass(&part, is_taken) {
                undone.push(part);
            } else if part.is_left_out {
                left_out.push(part.queue);
            } else {
                self.go_on(part, Offset::ZERO);
            }
        }
        left_out.into_iter().rev().for_each(|queue| self.schedule.push_first(queue));
        match answer {
            Answer::Ack | Answer::Filtered => {}
            _ if undone.is_empty() => {}
            Answer::Nack(cause) if sent == 1 => self.count_nack(undone.remove(0), cause),
            Answer::Nack(_) => self.halve(&undone),
            Answer::Failed(cause) => self.fail(undone, cause, RETRY_GROUPS),
            Answer::Paused(cause, _) => self.fail(undone, cause, 1),
            Answer::Abandoned => {
                self.schedule.health.note_abandoned();
                let cause = "no reply yet, and other topics were waiting".into();
                self.retry_later(undone, cause, RETRY_GROUPS);
            }
        }
    }

    fn adapt_window(&mut self, part: &Part, answer: &Answer) {
        let (reader, count) = (self.reader(part.queue), part.entries.len() as u32);
        reader.window = match answer {
            _ if count == 0 => reader.window,
            Answer::Failed(_) => (count / RETRY_SHRINK).max(1),
            _ if part.ends_at_refusal => count,
            Answer::Ack | Answer::Filtered => reader.window.saturating_mul(2),
            _ => reader.window,
        };
    }

    fn reader(&mut self, queue: QueueId) -> &mut TopicReader {
        let topic = self.topics.get_mut(queue).expect("a queue with a busy reader lasts");
        topic.reader(self.id).expect("a busy reader lasts")
    }

    /// Moves the checkpoint past what needs no more sending. Returns whether that is the whole part.
    fn pass(&mut self, part: &Part, is_taken: bool) -> bool {
        let topic = self.topics.get_mut(part.queue).expect("a queue with a busy reader lasts");
        let reader = topic.reader(self.id).expect("a busy reader lasts");
        let (checkpoint, mut end, mut acknowledged) = (reader.checkpoint(), part.end, 0);
        // The backlog may have been cut meanwhile.
        for entry in part.entries.iter().filter(|entry| entry.offset >= checkpoint) {
            match entry.fate {
                _ if reader.reader.has_skipped(entry.offset) => {}
                Fate::Skipped => {}
                Fate::Sent if is_taken => acknowledged += 1,
                Fate::Sent => {
                    end = entry.offset;
                    break;
                }
                Fate::Looped => self.status.loops_cut += 1,
                Fate::Expired => {
                    self.cx.stats.count_drops(|drops| &mut drops.expired, 1);
                    self.cx.events.add_drops(
                        Subject::dispatcher(&self.settings.name),
                        Why::EXPIRED,
                        1,
                    );
                    let logged = part.message_at(entry.offset);
                    let topic = logged.map_or("", |logged| logged.stored.message.topic.as_str());
                    tracing::info!(dispatcher = ?self.settings.name, ?topic, "dropping a message that expired");
                }
            }
            reader.reader.count_out(entry.offset, entry.record_bytes);
            self.cx.note_released_bytes(entry.offset, entry.record_bytes as u64);
            (reader.nacks, reader.failures) = (0, 0);
            reader.suspects = reader.suspects.saturating_sub(1);
        }
        reader.reader.advance_to(end);
        if end > checkpoint {
            self.topics.note_progress(part.queue);
        }
        if acknowledged > 0 {
            self.status.acknowledged += acknowledged;
            self.cx.stats.messages_dispatched += acknowledged;
            self.schedule.health.note_acknowledged(acknowledged, self.cx.clock.now());
        }
        end == part.end
    }

    /// Gives a topic its next turn, if it has more, once the log is durable up to `needed`.
    fn go_on(&mut self, part: Part, needed: Offset) {
        let (queue, durable) = (part.queue, self.cx.journal.durable());
        let end = self.topics.get(queue).map_or(Offset::ZERO, |topic| topic.end());
        let reader = self.reader(queue);
        (reader.nacks, reader.failures) = (0, 0);
        if reader.checkpoint() >= end {
            (reader.activity, reader.suspects, reader.window) = (Activity::CaughtUp, 0, u32::MAX);
        } else if reader.checkpoint() >= durable {
            self.schedule.push(queue, end.max(needed));
        } else if reader.suspects > 0 {
            self.schedule.push_refused(&[queue]);
        } else {
            self.schedule.push(queue, needed);
        }
        self.keep_page(part);
    }

    /// Keeps the rest of a page for the topic's next turn. A batch uses all of its page.
    fn keep_page(&mut self, Part { queue, page, .. }: Part) {
        if self.settings.batch.get() == 1
            && page.len_bytes() <= PAGE_BYTES
            && page.record_from(self.reader(queue).checkpoint()).is_some()
            && self.schedule.pages.len() < self.settings.concurrency.get()
        {
            self.schedule.pages.insert(queue, page);
        }
    }

    fn halve(&mut self, parts: &[Part]) {
        for part in parts {
            let suspects = if parts.len() == 1 { part.sent().count() as u32 } else { 0 };
            let reader = self.reader(part.queue);
            (reader.suspects, reader.failures) = (suspects, 0);
        }
        let queues = Group::from_iter(parts.iter().map(|part| part.queue));
        let halves = queues.chunks(queues.len().div_ceil(2));
        halves.rev().for_each(|half| self.schedule.push_refused(half));
    }

    /// Counts the NACK of a part's one message, and stores it as a dead letter on the last.
    fn count_nack(&mut self, mut part: Part, cause: String) {
        let (queue, attempts) = (part.queue, self.settings.attempts.get());
        let reader = self.reader(queue);
        if reader.nacks + 1 < attempts {
            (reader.nacks, reader.failures, reader.suspects) = (reader.nacks + 1, 0, 1);
            self.schedule.push_refused(&[queue]);
            return self.keep_page(part);
        }
        let offset = reader.checkpoint();
        let logged = part.message_at(offset).expect("the checkpoint stopped at it");
        if !self.keep_letter(logged, &cause, attempts) {
            return self.fail(vec![part], NO_ROOM.into(), 1);
        }
        part.entries.iter_mut().filter(|entry| entry.offset == offset).for_each(|entry| {
            entry.fate = Fate::Skipped;
        });
        self.pass(&part, false);
        self.reader(queue).suspects = 0;
        self.record(queue);
        self.go_on(part, self.cx.journal.next_offset());
    }

    fn reject(
        &mut self,
        part: &mut Part,
        causes: &BTreeMap<u64, String>,
    ) -> Result<(), &'static str> {
        let (mut outcome, mut has_changed) = (Ok(()), false);
        for index in 0..part.entries.len() {
            let offset = part.entries[index].offset;
            let Some(cause) = causes.get(&offset.get()) else { continue };
            let reader = self.reader(part.queue);
            if offset >= reader.checkpoint()
                && !reader.reader.has_skipped(offset)
                && let Some(logged) = part.message_at(offset)
            {
                if !self.keep_letter(logged, cause, 1) {
                    outcome = Err(NO_ROOM);
                    break;
                }
                has_changed |= self.reader(part.queue).reader.skip(offset);
            }
            part.entries[index].fate = Fate::Skipped;
        }
        if has_changed {
            self.record(part.queue);
        }
        outcome
    }

    /// The checkpoint shares a letter's batch, so a crash cannot lose or repeat the letter.
    fn record(&mut self, queue: QueueId) {
        if let Some(topic) = self.topics.get_mut(queue) {
            topic.record(queue, &mut self.cx.journal);
        }
    }

    /// Returns whether storage had room.
    fn keep_letter(&mut self, logged: LoggedMessage<'_>, cause: &str, attempts: u32) -> bool {
        let (cx, DispatcherSettings { name, dead_letters: attached, .. }) =
            (&mut *self.cx, self.settings);
        if !cx.capacity.admit(&cx.journal, logged.record_bytes()) {
            return false;
        }
        let topic = logged.stored.message.topic.as_str();
        tracing::warn!(dispatcher = ?name, ?topic, ?cause, "keeping a dead letter");
        let dead = DeadMessage::new(name, cause, attempts, cx.clock.unix_ms(), logged.stored);
        let record = Record::Dispatch(DispatchChange::DeadMessage(dead));
        self.dead_letters.append(&mut cx.journal, name, attached, &record);
        self.schedule.health.note_letter();
        self.status.note_failure(cause.into(), cx);
        self.status.is_last_failure_a_letter = true;
        true
    }

    fn fail(&mut self, parts: Vec<Part>, cause: String, groups: usize) {
        if self.schedule.health.note_failure(self.cx.clock.now()) {
            tracing::warn!(dispatcher = ?self.settings.name, ?cause, "the destination seems to be down; backing off in all topics");
        }
        self.retry_later(parts, cause, groups);
    }

    fn retry_later(&mut self, parts: Vec<Part>, cause: String, groups: usize) {
        let Self { status, settings, .. } = self;
        status.failures += 1;
        // Log sparingly: a dead consumer would otherwise cause a warning for each topic.
        if status.last_failure.as_ref() != Some(&cause) || status.failures.is_power_of_two() {
            let logged = parts[0].sent().find_map(|entry| parts[0].message_at(entry.offset));
            let topic = logged.map_or("", |logged| logged.stored.message.topic.as_str());
            tracing::warn!(dispatcher = ?settings.name, ?topic, ?cause, "cannot dispatch, and will try again");
        }
        self.status.note_failure(cause, self.cx);
        let mut earlier = u32::MAX;
        for part in &parts {
            let reader = self.reader(part.queue);
            earlier = earlier.min(reader.failures);
            (reader.nacks, reader.failures) = (0, reader.failures.saturating_add(1));
        }
        let due = self.cx.clock.now().after(retry_delay(earlier));
        let queues = Group::from_iter(parts.iter().map(|part| part.queue));
        let groups = queues.chunks(queues.len().div_ceil(groups));
        groups.for_each(|group| self.schedule.push_retry(group, due));
    }
}
