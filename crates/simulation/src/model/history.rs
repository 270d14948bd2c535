//! Which messages the histories must have, which they may have given up, and where positions are.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use broker_core::Position;
use fastrand::Rng;
use mqtt_codec::QoS;

use super::message::{Message, Messages};
use super::{Context, MessageId, Moment, Verdict, covers};
use crate::chance::Chance;
use crate::clock::true_date;
use crate::plan::Plan;

/// A history gives up about this much at a time, and one message more.
const SLICE_BYTES: u64 = 1024;

#[derive(Debug, Default)]
pub(super) struct Histories {
    all: Vec<broker_core::History>,
    is_clock_right: bool,
    max_message_bytes: u64,
    /// Each message that a query has shown, by its offset, and when one first did.
    shown: BTreeMap<u64, (MessageId, Moment)>,
    offsets: BTreeMap<MessageId, Vec<u64>>,
    /// When a query or a later acknowledgement first proved that a message had been stored.
    proven: BTreeMap<MessageId, Moment>,
    /// The QoS 0 messages of each connection that no acknowledgement has followed yet.
    unproven: BTreeMap<Moment, Vec<MessageId>>,
    /// The first moment of each true time, in milliseconds.
    times: Vec<(Moment, u64)>,
}

/// A request for the history from some position on.
#[derive(Debug, Clone, Copy)]
pub(super) struct Request {
    pub(super) position: Position,
    pub(super) sent: Moment,
    /// `MAX` if it has had no answer.
    pub(super) answered: Moment,
}

impl Histories {
    pub(super) fn new(plan: &Plan) -> Self {
        Self {
            all: plan.settings.history.clone(),
            is_clock_right: plan.history.as_ref().is_some_and(|history| history.is_clock_right),
            max_message_bytes: plan.max_payload_bytes as u64 + 300,
            ..Self::default()
        }
    }

    pub(super) fn note_time(&mut self, now: Moment, now_ms: u64) {
        if self.times.last().is_none_or(|(_, last_ms)| *last_ms < now_ms) {
            self.times.push((now, now_ms));
        }
    }

    /// The true date of a moment, if the broker knows it too.
    pub(super) fn date_of(&self, moment: Moment) -> Option<SystemTime> {
        let count = self.times.partition_point(|(first, _)| *first <= moment);
        let (_, ms) = self.times[..count].last()?;
        (self.is_clock_right && moment < Moment::MAX).then(|| true_date(*ms))
    }

    pub(super) fn matching(
        &self,
        message: &Message,
    ) -> impl Iterator<Item = &broker_core::History> {
        self.all.iter().filter(|history| takes(history, message))
    }

    pub(super) fn keep(&self, message: &Message) -> bool {
        self.matching(message).next().is_some()
    }

    pub(super) fn note_sent(&mut self, id: MessageId, message: &Message) {
        if let Some(connection) = message.connection
            && message.content.qos == QoS::AtMostOnce
            && self.keep(message)
        {
            self.unproven.entry(connection).or_default().push(id);
        }
    }

    /// The acknowledgement of a kept message covers all that came before it on its connection.
    pub(super) fn note_acknowledged(&mut self, message: &Message, now: Moment, all: &Messages) {
        let connection =
            message.connection.filter(|_| message.times_sent == 1 && self.keep(message));
        if let Some(earlier) = connection.and_then(|began| self.unproven.get_mut(&began)) {
            for id in earlier.extract_if(.., |id| all[*id].sent < message.sent) {
                self.proven.entry(id).or_insert(now);
            }
        }
    }

    pub(super) fn note_shown(
        &mut self,
        offset: u64,
        id: MessageId,
        message: &Message,
        now: Moment,
    ) -> Verdict {
        let (known, _) = *self.shown.entry(offset).or_insert((id, now));
        self.proven.entry(id).or_insert(now);
        let offsets = self.offsets.entry(id).or_default();
        if !offsets.contains(&offset) {
            offsets.push(offset);
        }
        if known != id {
            Err(format!("offset {offset} was {known}, and is now {id}"))
        } else if offsets.len() > message.copies() {
            Err(format!("{id} is in the history more than once"))
        } else {
            Ok(())
        }
    }

    /// The offset of a message that is stored only once, if a query has shown it.
    pub(super) fn only_offset(&self, id: MessageId, message: &Message) -> Option<u64> {
        self.offsets.get(&id).filter(|_| message.copies() == 1)?.first().copied()
    }

    pub(super) fn any_position(&self, rng: &mut Rng, now_ms: u64) -> Position {
        let back_ms = rng.pick(&[0, 300, 5000, 100_000]);
        let back = Duration::from_millis(rng.u64(..=back_ms));
        match rng.u8(..5) {
            0 => Position::Ago(back),
            1 => Position::Time(true_date(now_ms) - back),
            2 | 3 => {
                rng.choice(self.shown.keys()).copied().map_or(Position::Earliest, Position::Offset)
            }
            _ => Position::Earliest,
        }
    }

    /// Whether the message, if it is stored, is certainly at the request's position or after it.
    pub(super) fn is_within(&self, request: &Request, id: MessageId, message: &Message) -> bool {
        match request.position {
            Position::Earliest => true,
            Position::Offset(first) => {
                self.offsets.get(&id).into_iter().flatten().any(|offset| *offset >= first)
                    || self.shown.get(&first).is_some_and(|(_, shown)| *shown < message.sent)
            }
            _ => (self.date_at(request, request.answered).zip(self.date_of(message.sent)))
                .is_some_and(|(first, sent)| first <= sent),
        }
    }

    /// Whether the message is certainly before the request's position.
    pub(super) fn is_before(&self, request: &Request, id: MessageId, message: &Message) -> bool {
        match request.position {
            Position::Earliest => false,
            Position::Offset(first) => self.only_offset(id, message).is_some_and(|at| at < first),
            _ => (self.date_at(request, request.sent).zip(self.date_of(message.settled)))
                .is_some_and(|(first, settled)| settled < first),
        }
    }

    /// The date that a request stands for, if the broker handles it at `moment`.
    fn date_at(&self, request: &Request, moment: Moment) -> Option<SystemTime> {
        match request.position {
            Position::Time(date) => Some(date),
            Position::Ago(span) => Some(self.date_of(moment)? - span),
            _ => None,
        }
    }

    /// An upper bound on what the histories hold, once all that has an age limit is gone.
    pub(super) fn most_bytes(&self, cx: &Context) -> u64 {
        let bytes = |history: &broker_core::History| {
            let taken = cx.messages.newest_first().filter(|message| takes(history, message));
            let bytes: u64 = taken.map(|message| cx.space.all_bytes(message)).sum();
            let most_bytes = history.max_bytes.map(|most| most + self.max_message_bytes);
            bytes.min(most_bytes.unwrap_or(u64::MAX))
        };
        self.all.iter().filter(|history| history.keep.is_none()).map(bytes).sum()
    }
}

impl Context<'_> {
    /// Whether the message was certainly in a history before `then`.
    pub(super) fn was_kept_by(&self, id: MessageId, then: Moment) -> bool {
        let message = &self.messages[id];
        let is_acknowledged = message.is_acknowledged && message.settled < then;
        let is_proven = self.histories.proven.get(&id).is_some_and(|proven| *proven < then);
        // A full store drops QoS 0.
        let had_room =
            message.content.qos > QoS::AtMostOnce || !self.space.was_short_since(message.sent);
        (is_acknowledged || is_proven)
            && had_room
            && message.content.padding.is_some()
            && self.histories.keep(message)
    }

    /// Whether every history that took the message may have given it up, by age, size or space.
    pub(super) fn may_have_given_up(&self, message: &Message) -> bool {
        let is_past_limits = |history: &broker_core::History| {
            let age = Duration::from_millis(self.report.now_ms - message.sent_ms);
            let margin_bytes = SLICE_BYTES + self.histories.max_message_bytes;
            let is_past = |most_bytes: u64| {
                let takes = |other: &Message| takes(history, other);
                let least_bytes = most_bytes.saturating_sub(margin_bytes + most_bytes / 100);
                self.space.is_followed_by(least_bytes, message, self.messages, takes)
            };
            history.keep.is_some_and(|keep| age >= keep) || history.max_bytes.is_some_and(is_past)
        };
        self.space.was_crowded_since(message.sent)
            || self.histories.matching(message).all(is_past_limits)
    }
}

fn takes(history: &broker_core::History, message: &Message) -> bool {
    history.filters.iter().any(|filter| covers(filter.as_str(), &message.content.topic))
}
