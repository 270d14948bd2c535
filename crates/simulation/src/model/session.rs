//! One session as its client knows it: the subscriptions that it may have had at each moment, and
//! what has arrived.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use mqtt_codec::{QoS, SubscribeOptions};

use super::message::{Cursors, Message, Source};
use super::{ClientId, Context, MessageId, Moment, Verdict, covers};
use crate::plan::{GROUPS, SMALL_PACKET_BYTES};
use crate::report::Count;

#[derive(Debug, Default)]
pub(super) struct Session {
    pub(super) client: ClientId,
    pub(super) began: Moment,
    pub(super) has_resumed: bool,
    /// Whether it has had a connection with a Maximum Packet Size.
    pub(super) was_limited: bool,
    /// For a bridge: messages of this QoS or higher are raised to the subscription's QoS.
    pub(super) raises_from: Option<QoS>,
    filters: BTreeMap<&'static str, History>,
    /// The messages that have arrived, and how often each did so at QoS 2.
    arrived: BTreeMap<MessageId, usize>,
    /// Skipped messages that a backlog cap can explain. After a crash they may still arrive.
    cut: BTreeSet<MessageId>,
    cursors: Cursors,
    pub(super) retained: RetainedSeen,
}

#[derive(Debug, Default)]
pub(super) struct RetainedSeen {
    /// When each topic's retained message last came.
    pub(super) topics: BTreeMap<Rc<str>, Moment>,
    /// How often each retained message came at QoS 0 or 2, which allow no repeat.
    pub(super) times: BTreeMap<MessageId, usize>,
    /// For each topic, when the newest value that came live on this connection was sent.
    pub(super) live: BTreeMap<Rc<str>, Moment>,
}

/// Every SUBSCRIBE and UNSUBSCRIBE of one filter, in order.
#[derive(Debug, Default)]
pub(super) struct History(pub(super) Vec<Change>);

#[derive(Debug)]
pub(super) struct Change {
    /// None for an UNSUBSCRIBE.
    pub(super) options: Option<SubscribeOptions>,
    pub(super) sent: Moment,
    /// `MAX` if it got no answer.
    pub(super) answered: Moment,
}

impl History {
    /// Each state that the subscription may have been in, between two moments.
    pub(super) fn states(
        &self,
        from: Moment,
        to: Moment,
    ) -> impl Iterator<Item = Option<SubscribeOptions>> {
        let last_sure = self.0.iter().rposition(|change| change.answered <= from);
        let changes = self.0[last_sure.unwrap_or(0)..].iter();
        let changes = changes.take_while(move |change| change.sent <= to);
        last_sure.is_none().then_some(None).into_iter().chain(changes.map(|change| change.options))
    }

    /// The lowest QoS that the subscription may have had since `from`. `is_own` says that the
    /// message is the subscriber's own, which No Local excludes.
    pub(super) fn lowest_qos(&self, from: Moment, is_own: bool) -> Option<QoS> {
        let qos =
            |options: SubscribeOptions| (!(is_own && options.no_local)).then_some(options.qos);
        self.states(from, Moment::MAX).map(|state| state.and_then(qos)).min()?
    }
}

impl Session {
    pub(super) fn new(client: ClientId, began: Moment, raises_from: Option<QoS>) -> Self {
        Self { client, began, raises_from, ..Self::default() }
    }

    pub(super) fn resume(&mut self) {
        self.has_resumed = true;
        self.retained.live.clear();
    }

    pub(super) fn request(
        &mut self,
        filter: &'static str,
        options: Option<SubscribeOptions>,
        now: Moment,
    ) {
        let change = Change { options, sent: now, answered: Moment::MAX };
        self.filters.entry(filter).or_default().0.push(change);
    }

    pub(super) fn confirm(&mut self, filter: &str, now: Moment) {
        let last = self.filters.get_mut(filter).and_then(|history| history.0.last_mut());
        last.expect("a client has one request under way").answered = now;
    }

    /// Whether the message certainly fits the client's Maximum Packet Size [MQTT5-3.1.2-25].
    pub(super) fn has_room_for(&self, message: &Message) -> bool {
        const MOST_OVERHEAD_BYTES: usize = 40;
        let padding = message.content.padding.unwrap_or(0);
        !self.was_limited || padding + MOST_OVERHEAD_BYTES <= SMALL_PACKET_BYTES.get() as usize
    }

    /// The highest QoS at which a message can reach it.
    pub(super) fn ceiling(&self, message: &Message) -> QoS {
        let is_raised = self.raises_from.is_some_and(|from| from <= message.content.qos);
        if is_raised { QoS::ExactlyOnce } else { message.content.qos }
    }

    pub(super) fn history(&self, filter: &str) -> Option<&History> {
        self.filters.get(filter)
    }

    pub(super) fn covering(&self, topic: &str) -> impl Iterator<Item = &History> {
        let unshared = self.filters.iter().filter(|(filter, _)| !GROUPS.contains(filter));
        unshared.filter(move |(filter, _)| covers(filter, topic)).map(|(_, history)| history)
    }

    pub(super) fn check_arrival(&mut self, id: MessageId, qos: QoS, cx: &mut Context) -> Verdict {
        let message = &cx.messages[id];
        self.check_subscribed(id, message, qos, cx)?;
        let is_repeat = self.arrived.contains_key(&id);
        let exact_times = self.arrived.entry(id).or_default();
        *exact_times += usize::from(qos == QoS::ExactlyOnce);
        if *exact_times > message.copies() {
            return Err(format!("{id} arrives twice at QoS 2"));
        } else if is_repeat {
            cx.report.count(Count::RepeatedDeliveries);
        }
        if message.content.retain {
            let newest = self.retained.live.entry(message.content.topic.clone()).or_default();
            *newest = message.sent.max(*newest);
        }

        let Some(earlier) = self.cursors.pass(id, cx.messages) else {
            // A resent message counts as new, and one that is not guaranteed may be overtaken.
            let may_be_late =
                message.times_sent > 1 || !self.takes_for_sure(message) || self.cut.contains(&id);
            return if self.ceiling(message) == QoS::AtMostOnce {
                Err(format!("{id} at QoS 0 is late or repeated"))
            } else if !is_repeat && !may_be_late {
                Err(format!("{id} first arrives after a later message"))
            } else {
                Ok(())
            };
        };
        // The publisher sent `earlier` before `id`, so they have taken effect, acknowledged or not.
        for &before in earlier.iter().chain([&id]) {
            let is_missing = !self.arrived.contains_key(&before);
            if is_missing && self.may_have_lost(&cx.messages[before], cx) {
                self.cut.insert(before);
            } else if self.is_owed(&cx.messages[before], cx.report.now_ms) {
                cx.report.count(Count::OwedInOrder);
                if is_missing {
                    return Err(format!("{id} arrives, and {before} before it has not"));
                }
            }
        }
        Ok(())
    }

    pub(super) fn check_nothing_owed(&self, cx: &mut Context) -> Verdict {
        let now_ms = cx.report.now_ms;
        let promised = cx.messages.promised(now_ms);
        for (id, message) in promised.filter(|(_, message)| self.is_owed(message, now_ms)) {
            let is_will = matches!(message.source, Source::Will(_));
            cx.report.count(if is_will { Count::OwedWills } else { Count::OwedDeliveries });
            self.demand(id, cx)?;
        }
        for id in self.kept_at_qos0(cx) {
            cx.report.count(Count::OwedToBridges);
            self.demand(id, cx)?;
        }
        Ok(())
    }

    /// Checks that the message has arrived, unless a backlog cap explains its loss.
    fn demand(&self, id: MessageId, cx: &mut Context) -> Verdict {
        let message = &cx.messages[id];
        if self.arrived.contains_key(&id) {
            Ok(())
        } else if self.may_have_lost(message, cx) {
            cx.report.count(Count::CutMessages);
            Ok(())
        } else {
            Err(format!("{} never got {id}, from {:?}", self.client, message.source))
        }
    }

    fn may_have_lost(&self, message: &Message, cx: &Context) -> bool {
        // QoS 0 stored for a bridge in a shared queue does not count towards other backlogs.
        cx.space.may_have_cut(message, cx.messages, |other| {
            self.ceiling(other) > QoS::AtMostOnce
                && self.covering(&other.content.topic).next().is_some()
        })
    }

    /// The QoS 0 messages that a bridge must get: those followed on their connection by an
    /// acknowledged one.
    fn kept_at_qos0(&self, cx: &Context) -> Vec<MessageId> {
        if self.raises_from != Some(QoS::AtMostOnce) {
            return Vec::new();
        }
        let now_ms = cx.report.now_ms;
        let safe = cx.messages.promised(now_ms).map(|(_, message)| message);
        let safe = safe.filter(|message| message.times_sent == 1 && self.is_owed(message, now_ms));
        let safe = safe.filter_map(|message| Some((message.connection?, message.sent)));
        let last_safe = BTreeMap::from_iter(safe);
        let kept = cx.messages.iter().filter(|(_, message)| {
            message.content.qos == QoS::AtMostOnce
                && message.connection.and_then(|began| last_safe.get(&began)) > Some(&message.sent)
                && message.can_arrive(now_ms)
                && !cx.space.was_short_since(message.sent)
                && self.takes_for_sure(message)
        });
        kept.map(|(id, _)| id).collect()
    }

    /// Whether a subscription that was there when the message took effect can explain its arrival.
    fn check_subscribed(
        &self,
        id: MessageId,
        message: &Message,
        qos: QoS,
        cx: &Context,
    ) -> Verdict {
        let is_own = matches!(message.source, Source::Client { id, .. } if id == self.client);
        let covering = || self.covering(&message.content.topic);
        let states =
            |to| covering().flat_map(move |history| history.states(message.sent, to)).flatten();
        // Not even a bridge keeps QoS 0 in a full store.
        let is_unstored =
            message.content.qos == QoS::AtMostOnce && cx.space.was_short_since(message.sent);
        // MQTT leaves open which options apply to a message that waits while they change.
        if states(message.settled).next().is_none() {
            Err(format!("{id} arrives, but was published while it had no such subscription"))
        } else if is_own && states(Moment::MAX).all(|options| options.no_local) {
            Err(format!("{id} comes back to its publisher, despite No Local"))
        } else if states(Moment::MAX).map(|options| options.qos).max() < Some(qos) {
            Err(format!("{id} arrives at {qos:?}, which no subscription asked for"))
        } else if Some(qos) < self.sure_qos(message) && !is_unstored {
            Err(format!("{id} arrives at {qos:?}, which is lower than it subscribed at"))
        } else {
            Ok(())
        }
    }

    /// Whether the session must get it. Unsubscribing, or lowering to QoS 0, forfeits the backlog.
    fn is_owed(&self, message: &Message, now_ms: u64) -> bool {
        message.must_be_kept(now_ms) && self.takes_for_sure(message)
    }

    fn takes_for_sure(&self, message: &Message) -> bool {
        self.has_room_for(message) && self.sure_qos(message) > Some(QoS::AtMostOnce)
    }

    fn sure_qos(&self, message: &Message) -> Option<QoS> {
        let lowest =
            |history: &History| history.lowest_qos(message.sent, message.is_from(self.client));
        let highest = self.covering(&message.content.topic).filter_map(lowest).max()?;
        Some(highest.min(self.ceiling(message)))
    }
}
