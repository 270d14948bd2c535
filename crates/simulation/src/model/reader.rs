//! A session, group or dispatcher with one filter, which may start in the history, be rewound, and
//! have messages skipped.
//!
//! Its start and each rewind are a *pass*: a promise of certain messages, in order, among all that
//! arrive after it was asked for. Each pass allows one more copy of a message.

use std::collections::{BTreeMap, BTreeSet};

use mqtt_codec::QoS;

use super::history::Request;
use super::message::{Cursors, Message, StreamId};
use super::{ClientId, Context, MessageId, Moment, Verdict, covers};
use crate::report::Count;

/// Names a [`Reader`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Target {
    Session(ClientId),
    Group,
    Dispatcher,
}

#[derive(Debug)]
pub(super) struct Reader {
    target: Target,
    filter: &'static str,
    qos: QoS,
    /// Its first SUBSCRIBE or registration, and the first answer to any.
    pub(super) start: Request,
    starts_in_history: bool,
    /// The filter that the rules forbid it some of the time.
    pub(super) secret: Option<Secret>,
    pub(super) rewinds: Vec<Rewind>,
    pub(super) skips: Vec<Skip>,
    /// When its client last came back. What was sent at QoS 0 before that may be lost.
    pub(super) resumed: Moment,
    arrivals: BTreeMap<MessageId, Vec<Receipt>>,
    /// The messages that a dispatcher is owed whatever the history's limits, by when it asked.
    held: BTreeSet<(Moment, MessageId)>,
    cursors: Cursors,
    /// When the newest message that has arrived was sent.
    latest_sent: Moment,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Secret {
    pub(super) filter: &'static str,
    /// The latest time for which it was forbidden. The end is `MAX` while it is.
    pub(super) from: Moment,
    pub(super) until: Moment,
}

#[derive(Debug)]
pub(super) struct Rewind {
    /// The broker takes a rewind at once, so this is answered when it is sent.
    pub(super) request: Request,
    pub(super) is_durable: bool,
    /// The messages that a group had lent to a member, which it does not send a second time.
    pub(super) lent: BTreeSet<MessageId>,
}

#[derive(Debug)]
pub(super) struct Skip {
    pub(super) message: MessageId,
    pub(super) offset: u64,
    pub(super) sent: Moment,
    /// `MAX` until it is known to be durable.
    pub(super) durable: Moment,
}

/// One arrival of a message. For a dispatcher, the first ACK of an idempotency key.
#[derive(Debug, Clone, Copy)]
pub(super) struct Receipt {
    pub(super) at: Moment,
    pub(super) qos: QoS,
    pub(super) dup: bool,
    /// When its connection began, and in which run of the broker.
    pub(super) connection: Moment,
    pub(super) life: u32,
}

impl Reader {
    pub(super) fn new(
        target: Target,
        filter: &'static str,
        qos: QoS,
        start: Request,
        starts_in_history: bool,
    ) -> Self {
        let (rewinds, skips, arrivals, held, cursors) = Default::default();
        let (secret, resumed, latest_sent) = (None, 0, 0);
        Self {
            target,
            filter,
            qos,
            start,
            starts_in_history,
            secret,
            rewinds,
            skips,
            resumed,
            arrivals,
            held,
            cursors,
            latest_sent,
        }
    }

    /// Whether each kept message comes with its offset, and none as a retained message.
    pub(super) fn is_replay(&self) -> bool {
        self.starts_in_history && self.target != Target::Dispatcher
    }

    pub(super) fn check_allowed(&self, id: MessageId, connection: Moment, cx: &Context) -> Verdict {
        let message = &cx.messages[id];
        let is_forbidden = |secret: Secret| {
            secret.until == Moment::MAX && secret.from < connection.max(message.sent)
        };
        if !covers(self.filter, &message.content.topic) {
            Err(format!("{id} arrives, and its topic does not match"))
        } else if self.secret_of(message).is_some_and(is_forbidden) {
            Err(format!("{id} arrives, and the rules forbid it"))
        } else {
            Ok(())
        }
    }

    /// `crashed` has the runs of the broker that ended in a crash.
    pub(super) fn check_arrival(
        &mut self,
        id: MessageId,
        receipt: Receipt,
        crashed: &BTreeSet<u32>,
        cx: &mut Context,
    ) -> Verdict {
        let message = &cx.messages[id];
        self.check_allowed(id, receipt.connection, cx)?;
        self.check_not_skipped(id, message, receipt)?;
        if message.settled < self.start.sent || self.arrivals.contains_key(&id) {
            cx.report.count(Count::ReplayedDeliveries);
        }
        self.arrivals.entry(id).or_default().push(receipt);
        // Below QoS 2, a resend and a crash each explain a repeat, and so does a member's leaving.
        let is_counted = |earlier: &&Receipt| {
            let is_before_crash = earlier.life != receipt.life && crashed.contains(&earlier.life);
            earlier.qos == QoS::ExactlyOnce
                || !(earlier.dup || is_before_crash || self.target == Target::Group)
        };
        let (times, passes) =
            (self.arrivals[&id].iter().filter(is_counted).count(), self.passes(id, cx));
        let (lowest, highest) = (message.content.qos, message.content.qos.max(QoS::AtLeastOnce));
        if passes == 0 {
            return Err(format!("{id} arrives, and is older than all that was asked for"));
        } else if times > passes * message.copies() {
            return Err(format!("{id} arrives {times} times, and was asked for {passes} times"));
        } else if self.target == Target::Dispatcher {
            return Ok(());
        } else if !(lowest.min(self.qos)..=highest.min(self.qos)).contains(&receipt.qos) {
            return Err(format!("{id} arrives at {:?}", receipt.qos));
        }
        if self.rewinds.is_empty() && self.is_replay() { self.check_join(id, cx) } else { Ok(()) }
    }

    fn check_not_skipped(&self, id: MessageId, message: &Message, receipt: Receipt) -> Verdict {
        let is_in_force = |skip: &Skip| {
            skip.message == id
                && skip.durable < receipt.connection
                && self.last_rewind() < skip.sent
        };
        // What a member has at QoS 2 is no longer its group's.
        let is_exempt = message.copies() > 1 || (receipt.dup && self.target == Target::Group);
        match self.skips.iter().any(is_in_force) && !is_exempt {
            true => Err(format!("{id} arrives, and was skipped")),
            false => Ok(()),
        }
    }

    /// Checks at once, while a history's limits explain less, that a replay leaves no gap.
    fn check_join(&mut self, id: MessageId, cx: &mut Context) -> Verdict {
        let message = &cx.messages[id];
        if self.resumed == 0 && cx.histories.keep(message) {
            if message.settled < self.latest_sent {
                return Err(format!("{id} arrives after a later message"));
            }
            self.latest_sent = self.latest_sent.max(message.sent);
        }
        let earlier = self.cursors.pass(id, cx.messages).unwrap_or_default().iter();
        // A message that was sent again may be stored again, after later ones.
        let mut missing = earlier.filter(|before| {
            !self.arrivals.contains_key(before) && cx.messages[**before].times_sent == 1
        });
        match missing.find(|before| self.is_owed_by_start(**before, cx)) {
            Some(before) => Err(format!("{id} arrives, and {before} before it has not")),
            None => Ok(()),
        }
    }

    /// How many passes may bring the message.
    fn passes(&self, id: MessageId, cx: &Context) -> usize {
        let (message, is_dispatcher) = (&cx.messages[id], self.target == Target::Dispatcher);
        // A dispatcher also takes what its topic queues still have.
        let may_take = |request: &Request| {
            (is_dispatcher || cx.histories.keep(message))
                && !cx.histories.is_before(request, id, message)
        };
        let is_from_start =
            message.settled > self.start.sent || (self.starts_in_history && may_take(&self.start));
        let later = self.rewinds.iter().filter(|rewind| message.sent < rewind.request.sent);
        // A rewind changes the keys of all that a dispatcher has yet to finish.
        let rewinds = later.filter(|rewind| is_dispatcher || may_take(&rewind.request));
        usize::from(is_from_start) + rewinds.count()
    }

    pub(super) fn check_nothing_owed(&self, cx: &mut Context) -> Verdict {
        let ids = || cx.messages.iter().map(|(id, _)| id);
        let from_start = Vec::from_iter(ids().filter(|id| self.is_owed_by_start(*id, cx)));
        // A rewind replaces the one before it.
        let rewind = self.rewinds.last().filter(|rewind| rewind.is_durable);
        let again = rewind.map(|rewind| {
            let owed = ids().filter(|id| self.is_owed_by_rewind(rewind, *id, cx));
            (rewind.request, Vec::from_iter(owed))
        });
        for (request, owed) in [(self.start, from_start)].into_iter().chain(again) {
            let count = match self.target {
                _ if request.sent == self.start.sent && self.is_replay() => Count::OwedToReplays,
                Target::Dispatcher if request.sent == self.start.sent => {
                    Count::OwedToNewDispatchers
                }
                _ if request.sent == self.start.sent => Count::OwedDeliveries,
                Target::Session(_) => Count::OwedToRewoundSessions,
                Target::Group => Count::OwedToRewoundGroups,
                Target::Dispatcher => Count::OwedToRewoundDispatchers,
            };
            owed.iter().for_each(|_| cx.report.count(count));
            self.check_pass(&request, &owed, cx)?;
        }
        Ok(())
    }

    fn check_pass(&self, request: &Request, owed: &[MessageId], cx: &Context) -> Verdict {
        let mut reached = BTreeMap::<StreamId, Moment>::new();
        for id in owed {
            let message = &cx.messages[*id];
            let is_ordered = message.times_sent == 1 && self.target != Target::Group;
            let stream = message.place.filter(|_| is_ordered).map(|(stream, _)| stream);
            let after = stream.and_then(|stream| reached.get(&stream)).unwrap_or(&request.sent);
            let mut times = self.arrivals.get(id).into_iter().flatten().map(|receipt| receipt.at);
            let Some(at) = times.clone().find(|at| at > after) else {
                let how = if times.any(|at| at > request.sent) { "out of order" } else { "never" };
                let pass = if request.sent == self.start.sent { "start" } else { "rewind" };
                let (target, position) = (self.target, request.position);
                return Err(format!(
                    "{id} came {how} to {target:?}, after its {pass} at {position}"
                ));
            };
            reached.extend(stream.map(|stream| (stream, at)));
        }
        Ok(())
    }

    fn is_owed_by_start(&self, id: MessageId, cx: &Context) -> bool {
        let (message, now_ms) = (&cx.messages[id], cx.report.now_ms);
        if self.start.answered == Moment::MAX || !covers(self.filter, &message.content.topic) {
            return false;
        }
        let is_from_history = self.starts_in_history && cx.was_kept_by(id, Moment::MAX);
        if message.sent > self.start.answered {
            let is_promised =
                message.is_acknowledged && message.content.qos.min(self.qos) > QoS::AtMostOnce;
            return (is_from_history || is_promised)
                && message.can_arrive(now_ms)
                && !self.is_excused(id, message.sent, cx);
        }
        // A rewind replaces a new dispatcher's search of the history.
        let is_replaced = self.target == Target::Dispatcher && !self.rewinds.is_empty();
        is_from_history
            && !is_replaced
            && cx.histories.is_within(&self.start, id, message)
            // Only the past is sent after its expiry.
            && (message.settled < self.start.sent || message.can_arrive(now_ms))
            && !self.is_excused(id, self.start.sent, cx)
            && (self.held.contains(&(self.start.sent, id)) || !cx.may_have_given_up(message))
    }

    fn is_owed_by_rewind(&self, rewind: &Rewind, id: MessageId, cx: &Context) -> bool {
        let message = &cx.messages[id];
        cx.was_kept_by(id, rewind.request.sent)
            && covers(self.filter, &message.content.topic)
            && cx.histories.is_within(&rewind.request, id, message)
            && !rewind.lent.contains(&id)
            && !self.is_excused(id, rewind.request.sent, cx)
            && (self.held.contains(&(rewind.request.sent, id)) || !cx.may_have_given_up(message))
    }

    /// What the histories still have of the pass that was asked for at `sent` is now a backlog.
    pub(super) fn hold(&mut self, sent: Moment, cx: &Context) {
        let kept = cx
            .messages
            .iter()
            .filter(|(id, message)| cx.was_kept_by(*id, sent) && !cx.may_have_given_up(message));
        self.held.extend(kept.map(|(id, _)| (sent, id)));
    }

    /// Whether something other than a history's limits may have kept the message away since `due`.
    fn is_excused(&self, id: MessageId, due: Moment, cx: &Context) -> bool {
        let message = &cx.messages[id];
        let takes = |other: &Message| covers(self.filter, &other.content.topic);
        (self.qos == QoS::AtMostOnce && self.resumed > due)
            || self.skips.iter().any(|skip| skip.message == id)
            || self.secret_of(message).is_some_and(|secret| secret.until > due)
            || match self.target {
                Target::Session(_) => cx.space.may_have_cut(message, cx.messages, takes),
                Target::Group | Target::Dispatcher => cx.space.may_have_evicted(message),
            }
    }

    /// Checks that a message is skipped only once, unless a rewind has brought it back.
    pub(super) fn check_skip(&mut self, skip: Skip, message: &Message) -> Verdict {
        // Each plain SUBSCRIBE sends a retained message anew.
        let may_be_back = message.content.retain && !self.starts_in_history;
        let is_same = |earlier: &Skip| {
            earlier.offset == skip.offset
                && earlier.durable < Moment::MAX
                && self.last_rewind() < earlier.sent
        };
        if self.skips.iter().any(is_same) && !may_be_back {
            return Err(format!("{} is skipped twice", skip.message));
        }
        self.skips.push(skip);
        Ok(())
    }

    fn last_rewind(&self) -> Moment {
        self.rewinds.last().map_or(0, |rewind| rewind.request.sent)
    }

    fn secret_of(&self, message: &Message) -> Option<Secret> {
        self.secret.filter(|secret| covers(secret.filter, &message.content.topic))
    }
}
