//! What the readers of the history and the operator do, and the dead letters of skipped messages.

use std::collections::{BTreeMap, BTreeSet};

use broker_core::Position;
use broker_core::admin::Waiting;
use broker_core::dispatch::{DeadLetter, Dispatch};
use fastrand::Rng;
use mqtt_codec::QoS;

use super::history::Request;
use super::message::Source;
use super::reader::{Reader, Receipt, Rewind, Secret, Skip, Target};
use super::{Arrival, ClientId, Context, MessageId, Model, Moment, Verdict};
use crate::plan::{GUEST, Kind, Reading};
use crate::report::{Count, note};

#[derive(Debug, Default)]
pub(super) struct Readers {
    all: BTreeMap<Target, Reader>,
    targets: BTreeMap<ClientId, Target>,
    secret: Option<Secret>,
    /// The runs of the broker that ended in a crash.
    pub(super) crashed: BTreeSet<u32>,
    /// When the dispatcher was last started, and the keys that its consumer has taken.
    registered: Moment,
    keys: BTreeMap<String, MessageId>,
    letters: BTreeMap<MessageId, Letters>,
}

/// The skips of one message, for any reader, and the dead letters that they have made.
#[derive(Debug, Default)]
struct Letters {
    skips: usize,
    durable_skips: usize,
    ids: BTreeSet<u64>,
}

/// A request of the operator's, to be passed to [`Model::confirmed`] once it is durable.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Operation {
    target: Target,
    sent: Moment,
    skipped: Option<MessageId>,
}

impl Readers {
    pub(super) fn target_of(&self, client: ClientId) -> Option<Target> {
        self.targets.get(&client).copied()
    }

    pub(super) fn note_connection(&mut self, client: ClientId, is_resumed: bool, now: Moment) {
        let target = Target::Session(client);
        match self.all.get_mut(&target) {
            Some(reader) if is_resumed => reader.resumed = now,
            _ => drop(self.all.remove(&target)),
        }
    }

    pub(super) fn note_started(&mut self, target: Target, now: Moment) {
        if let Some(Reader { start, .. }) = self.all.get_mut(&target) {
            start.answered = start.answered.min(now);
        }
    }

    pub(super) fn check_nothing_owed(&self, cx: &mut Context) -> Verdict {
        self.all.values().try_for_each(|reader| reader.check_nothing_owed(cx))?;
        for (id, letters) in &self.letters {
            cx.report.count(Count::OwedLetters);
            if letters.ids.len() < letters.durable_skips {
                return Err(format!("{id} was skipped, and has no dead letter"));
            }
        }
        Ok(())
    }
}

impl Model {
    pub(crate) fn any_position(&self, rng: &mut Rng) -> Position {
        self.histories.any_position(rng, self.report.now_ms)
    }

    pub(crate) fn any_reader(&self, rng: &mut Rng) -> Option<Target> {
        rng.choice(self.readers.all.keys()).copied()
    }

    /// An upper bound on what the histories hold, once all that has an age limit is gone.
    pub(crate) fn history_bytes(&mut self) -> u64 {
        let cx = self.context();
        cx.histories.most_bytes(&cx)
    }

    /// The filter that the rules now forbid [`GUEST`], if any.
    pub(crate) fn forbidden(&self) -> Option<&'static str> {
        self.readers.secret.filter(|secret| secret.until == Moment::MAX).map(|secret| secret.filter)
    }

    /// The rules forbid `filter` from now on, or else allow it again.
    pub(crate) fn toggle_secret(&mut self, filter: &'static str) {
        let now = self.tick();
        let secret = match self.readers.secret {
            Some(secret) if secret.until == Moment::MAX => Secret { until: now, ..secret },
            _ => Secret { filter, from: now, until: Moment::MAX },
        };
        self.readers.secret = Some(secret);
        for (target, reader) in &mut self.readers.all {
            let Target::Session(client) = target else { continue };
            if self.users.get(client).is_some_and(|user| user == GUEST) {
                reader.secret = Some(secret);
            }
        }
    }

    /// How many deliveries the broker may have stopped counting against the client's window.
    pub(crate) fn skips_for(&self, client: ClientId) -> usize {
        self.readers.all.get(&Target::Session(client)).map_or(0, |reader| reader.skips.len())
    }

    /// Records a SUBSCRIBE. Returns the position of the session's first, or else `position`.
    pub(crate) fn reading(
        &mut self,
        id: ClientId,
        reading: Reading,
        position: Position,
    ) -> Position {
        let Reading { filter, qos, kind } = reading;
        let start = Request { position, sent: self.tick(), answered: Moment::MAX };
        let target = if kind == Kind::Shared { Target::Group } else { Target::Session(id) };
        let is_replay = matches!(kind, Kind::ReplayByPrefix | Kind::ReplayByProperty);
        let is_guest = self.users.get(&id).is_some_and(|user| user == GUEST);
        self.readers.targets.insert(id, target);
        let new = || Reader::new(target, filter, qos, start, is_replay);
        let reader = self.readers.all.entry(target).or_insert_with(new);
        reader.secret = self.readers.secret.filter(|_| is_guest);
        reader.start.position
    }

    /// As [`Self::reading`], for a start of the dispatcher.
    pub(crate) fn starting(
        &mut self,
        filter: &'static str,
        position: Position,
    ) -> (Position, Operation) {
        let (target, sent) = (Target::Dispatcher, self.tick());
        let start = Request { position, sent, answered: Moment::MAX };
        self.readers.registered = sent;
        let new = || Reader::new(target, filter, QoS::ExactlyOnce, start, true);
        let start = self.readers.all.entry(target).or_insert_with(new).start;
        (start.position, Operation { target, sent: start.sent, skipped: None })
    }

    pub(super) fn check_reading(
        &mut self,
        client: ClientId,
        target: Target,
        id: MessageId,
        arrival: &Arrival<'_>,
    ) -> Verdict {
        let Self { clients, readers, messages, space, histories, report, moment, .. } = self;
        let cx = &mut Context { messages, space, histories, report };
        let reader = readers.all.get_mut(&target).ok_or("it has not subscribed")?;
        let (connection, message) = (clients[client.0].0.current(), &cx.messages[id]);
        // A will that a crash takes from the log is published again, at another offset.
        let offset = cx.histories.only_offset(id, message);
        let offset = offset.filter(|_| !matches!(message.source, Source::Will(_)));
        if arrival.retain && reader.is_replay() {
            return Err(format!("{id} arrives as retained, in a replay"));
        } else if arrival.retain {
            return reader.check_allowed(id, connection.began, cx);
        } else if reader.is_replay()
            && let (Some(stored), Some(stamped)) = (offset, arrival.offset)
            && stored != stamped
        {
            return Err(format!("{id} is at offset {stored}, and arrives with {stamped}"));
        }
        let (qos, dup, life) = (arrival.qos, arrival.dup, connection.life);
        let receipt = Receipt { at: *moment, qos, dup, connection: connection.began, life };
        reader.check_arrival(id, receipt, &readers.crashed, cx)
    }

    /// The dispatcher's consumer has ACKed a message. It ignores a key that it has had before.
    pub(crate) fn taken(&mut self, sent: &Dispatch<'_>) {
        let verdict = self.observe(sent.topic, sent.payload).and_then(|id| {
            let Some(id) = id else { return Ok(()) };
            let Self { readers, messages, space, histories, report, moment, life, .. } = self;
            note!(report, "the consumer takes {id} as {}", sent.idempotency_key);
            match readers.keys.insert(sent.idempotency_key.clone(), id) {
                Some(known) if known == id => return Ok(()),
                Some(known) => return Err(format!("{id} has the idempotency key of {known}")),
                None => {}
            }
            let (qos, connection) = (QoS::ExactlyOnce, readers.registered);
            let receipt = Receipt { at: *moment, qos, dup: false, connection, life: *life };
            let reader = readers.all.get_mut(&Target::Dispatcher).ok_or("it has not started")?;
            let cx = &mut Context { messages, space, histories, report };
            reader.check_arrival(id, receipt, &readers.crashed, cx)
        });
        self.judge("the dispatcher", verdict);
    }

    pub(crate) fn rewound(
        &mut self,
        target: Target,
        position: Position,
        backlog: &[Waiting],
    ) -> Operation {
        note!(self.report, "the operator rewinds {target:?} to {position}");
        self.report.count(match target {
            Target::Session(_) => Count::SessionRewinds,
            Target::Group => Count::GroupRewinds,
            Target::Dispatcher => Count::DispatcherRewinds,
        });
        let lent = backlog.iter().filter(|waiting| waiting.is_in_flight && target == Target::Group);
        let (lent, sent) =
            (lent.filter_map(|waiting| self.identify(waiting)).collect(), self.tick());
        let request = Request { position, sent, answered: sent };
        let reader = self.readers.all.get_mut(&target).expect("the model chose it");
        reader.rewinds.push(Rewind { request, is_durable: false, lent });
        Operation { target, sent, skipped: None }
    }

    /// The message that waits, unless it is empty.
    pub(crate) fn identify(&mut self, Waiting { message, .. }: &Waiting) -> Option<MessageId> {
        let found = self.messages.identify(message.topic.as_str(), &message.payload);
        found.map_err(|violation| self.report.fail(format!("a backlog: {violation}"))).ok()?
    }

    pub(crate) fn skipped(&mut self, target: Target, message: MessageId, offset: u64) -> Operation {
        note!(self.report, "the operator skips {message} at offset {offset} for {target:?}");
        self.report.count(Count::Skips);
        self.readers.letters.entry(message).or_default().skips += 1;
        let sent = self.tick();
        let skip = Skip { message, offset, sent, durable: Moment::MAX };
        let reader = self.readers.all.get_mut(&target);
        let verdict = reader.map_or(Ok(()), |it| it.check_skip(skip, &self.messages[message]));
        self.judge("the operator", verdict);
        Operation { target, sent, skipped: Some(message) }
    }

    pub(crate) fn confirmed(&mut self, operation: Operation) {
        note!(self.report, "{operation:?} is durable");
        let (now, Operation { target, sent, skipped }) = (self.tick(), operation);
        if let Some(message) = skipped {
            self.readers.letters.entry(message).or_default().durable_skips += 1;
        }
        let Some(reader) = self.readers.all.get_mut(&target) else { return };
        if let Some(skip) = reader.skips.iter_mut().find(|skip| skip.sent == sent) {
            skip.durable = now;
        } else if let Some(rewind) = reader.rewinds.iter_mut().find(|it| it.request.sent == sent) {
            rewind.is_durable = true;
        } else if reader.start.sent == sent {
            self.readers.note_started(target, now);
        }
    }

    /// The dispatcher has had a turn since this start or rewind, and all up to then is durable. So
    /// it has found its topics in the history.
    pub(crate) fn searched(&mut self, Operation { target, sent, .. }: Operation) {
        let Self { readers, messages, space, histories, report, .. } = self;
        if let Some(reader) = readers.all.get_mut(&target) {
            reader.hold(sent, &Context { messages, space, histories, report });
        }
    }

    pub(crate) fn skipped_letter_read(&mut self, letter: &DeadLetter) {
        let verdict = self.observe(&letter.topic, &letter.payload).and_then(|id| {
            let id = id.ok_or("it is empty")?;
            let letters = self.readers.letters.entry(id).or_default();
            letters.ids.insert(letter.id);
            match letters.ids.len() > letters.skips {
                true => Err(format!("{id} has more dead letters than skips")),
                false => Ok(()),
            }
        });
        self.judge(format_args!("letter {}", letter.id), verdict);
    }
}
