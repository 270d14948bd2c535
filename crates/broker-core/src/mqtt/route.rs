//! Storing a message if anything may need it later, and giving it to whoever can take it now.

mod lane;

use mqtt_codec::{PacketId, Properties, QoS};
use segment_store::{Offset, QueueId};
use smallvec::SmallVec;

use super::room::{self, Accounts, NoRoom, TopicTable};
use super::{State, access};
use crate::connection::{EncodeBuffers, Outgoing};
use crate::context::Context;
use crate::delivery::{Client, Sessions};
use crate::ids::{RETAINED_QUEUE, SessionId, history_queue_beside, history_topic_queue};
use crate::log::{Account, Gate, Origin, Record, Source, StoredMessage};
use crate::message::{DeliveryOptions, Message, Sender, SubscriptionOptions};
use crate::routing::{Matches, Route, Router, Subscriber};
use crate::time::Mark;

#[derive(Debug, Default)]
pub(crate) struct RouteBuffers {
    matches: Matches,
    queues: Vec<QueueId>,
    is_queued: bool,
    pub(super) encode: EncodeBuffers,
}

impl RouteBuffers {
    /// Whether any subscription, dispatcher or history matched the last message.
    pub(super) fn was_wanted(&self) -> bool {
        self.is_queued || !self.matches.routes.is_empty() || !self.matches.histories.is_empty()
    }

    /// Whether the last message matched a reader that keeps a backlog of QoS 1 messages.
    pub(super) fn was_for_backlog(&self, router: &Router) -> bool {
        let Matches { routes, subscribers, dispatchers, .. } = &self.matches;
        !dispatchers.is_empty()
            || routes.iter().any(|route| router[*route].keeps(QoS::AtLeastOnce))
            || subscribers.iter().any(|subscriber| subscriber.is_paced)
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Publisher<'a> {
    /// A client, with the packet id if the message came at QoS 2.
    Client(SessionId, Option<PacketId>),
    /// The broker, publishing the will of this client.
    Will(Sender<'a>),
    /// The broker, replaying a forbidden publish of this client.
    Replay(Sender<'a>),
    Post,
    /// An administrator, through the API.
    Administrator,
    /// The last dispatcher of this path, which is that of [`Origin::Republished`].
    Dispatcher(&'a [u8]),
    /// The broker's `$SYS` messages, which are never stored.
    System,
    /// The broker, publishing an event. Unless it `may_queue`, it joins no backlog.
    Event {
        may_queue: bool,
    },
}

impl Publisher<'_> {
    /// Whether No Local keeps the message from a subscription [MQTT5-3.8.3-3].
    #[inline]
    fn is_echo(self, subscriber: &Subscriber) -> bool {
        subscriber.wanted.options.no_local
            && matches!(self, Self::Client(session, _) if session == subscriber.session)
    }
}

/// Stores and delivers a message, and returns the gate for its acknowledgement. On an error nothing
/// has been done. QoS 0 is never refused: without room it still goes to online clients.
#[inline]
pub(crate) fn route(
    state: &mut State,
    buffers: &mut RouteBuffers,
    message: Message<'_>,
    publisher: Publisher<'_>,
) -> Result<Gate, NoRoom> {
    // Recovery publishes events before the driver has had the chance to set its rules.
    if !state.rules.are_applied && !matches!(publisher, Publisher::Event { .. }) {
        access::apply_rules(state);
    }
    let RouteBuffers { matches, queues, is_queued, encode } = buffers;
    state.router.find_matches(message.topic, matches);
    if message.qos > QoS::AtMostOnce && state.rules.authorizer.is_some() {
        state.group_reader().leave_out_unreadable(&mut matches.routes, message.topic);
    }
    *is_queued = matches!(publisher, Publisher::Post) || !matches.dispatchers.is_empty();
    let mut routed = RoutedMessage {
        message,
        publisher,
        matches,
        is_queued: *is_queued,
        is_kept: !matches.histories.is_empty(),
        may_retain: true,
        may_wait: true,
        is_large: state.connections.is_too_large_to_hold(message.payload.len(), &state.cx.settings),
        queues,
        offset: None,
    };
    let may_store = match publisher {
        Publisher::Event { may_queue } => routed.admit_event(state, may_queue),
        _ => routed.admit(state)?,
    };
    // Events have a topic for each client, which would swamp the list of topics.
    if !matches!(publisher, Publisher::Event { .. }) {
        state.seen.note(matches.topic_hash, &message, state.cx.clock.now());
    }
    let mut durable_gate = Gate::OPEN;
    if may_store && routed.must_be_durable(&state.router, &state.sessions) {
        routed.store(state);
        durable_gate = state.cx.journal.gate();
    }
    if message.qos > QoS::AtMostOnce {
        durable_gate = state.cx.acknowledgement_gate(durable_gate);
    }
    // QoS 2 is delivered only once durable, or after a crash the resend would arrive twice.
    let gate = if message.qos == QoS::ExactlyOnce { durable_gate } else { Gate::OPEN };
    routed.hand_out(state, encode, gate);
    Ok(durable_gate)
}

/// Whether a will must wait, because it would add to an oversized backlog.
pub(super) fn would_add_to_oversized(state: &mut State, message: &Message<'_>) -> bool {
    if message.qos == QoS::AtMostOnce || !state.cx.capacity.is_half_spent(&state.cx.journal) {
        return false;
    }
    let mut matches = Matches::default();
    state.router.find_matches(message.topic, &mut matches);
    let Matches { routes, dispatchers, .. } = matches;
    let queues = routes.iter().map(|&id| (Account::Queue(state.router[id].queue), Some(id)));
    let dispatchers = dispatchers.iter().map(|&id| (Account::Dispatcher(id), None));
    let accounts = queues.chain(dispatchers).collect();
    room::find_oversized(&mut state.cx, &state.router, &state.dispatching, &accounts).is_some()
}

/// Gives one of the broker's `$SYS` messages to the online subscribers, at QoS 0.
pub(super) fn announce(state: &mut State, buffers: &mut RouteBuffers, message: Message<'_>) {
    let RouteBuffers { matches, queues, encode, .. } = buffers;
    state.router.find_matches(message.topic, matches);
    let mut routed = RoutedMessage {
        message,
        publisher: Publisher::System,
        matches,
        is_queued: false,
        is_kept: false,
        may_retain: false,
        may_wait: false,
        is_large: false,
        queues,
        offset: None,
    };
    routed.hand_out(state, encode, Gate::OPEN);
}

/// Sends a bridge, at QoS 0, a message that cannot be stored, unless it would overtake others.
#[cold]
fn offer_unstored(
    state: &mut State,
    client: Client,
    outgoing: &mut Outgoing<'_>,
    options: DeliveryOptions,
) {
    if can_take_directly(state, client) {
        let options = DeliveryOptions { qos: QoS::AtMostOnce, ..options };
        state.recipient(client).send_in_turn(outgoing, &options, Gate::OPEN);
    }
}

#[inline(always)]
fn can_take_directly(state: &State, client: Client) -> bool {
    let session = &state.sessions[client.session];
    session.reader.is_live() && !session.subscriptions().has_cursor() && state.room(client) > 0
}

/// A message that is being routed. It is appended to the log only once something needs it there.
struct RoutedMessage<'a> {
    message: Message<'a>,
    publisher: Publisher<'a>,
    matches: &'a Matches,
    /// Whether the message enters its topic queue, as a post or for a dispatcher.
    is_queued: bool,
    /// Whether the message enters the histories that it matches.
    is_kept: bool,
    /// Whether the message may become its topic's retained message, if it has the retain flag.
    may_retain: bool,
    /// Whether the message may enter the queues of filters, to wait for subscribers.
    may_wait: bool,
    /// Whether QoS 1 and 2 subscribers read the payload from the log, to save memory.
    is_large: bool,
    queues: &'a mut Vec<QueueId>,
    offset: Option<Offset>,
}

impl RoutedMessage<'_> {
    #[inline]
    fn must_be_durable(&self, router: &Router, sessions: &Sessions) -> bool {
        let session = match self.publisher {
            Publisher::Client(session, _) => Some(session),
            Publisher::Event { .. } => None,
            _ => return true,
        };
        let keeps = |route: &_| router[*route].keeps(self.message.qos);
        (self.message.retain && self.may_retain)
            || self.is_queued
            || self.is_kept
            || (self.may_wait && self.matches.routes.iter().any(keeps))
            || (self.message.qos > QoS::AtMostOnce
                && session.is_some_and(|id| sessions[id].is_persistent()))
    }

    #[inline]
    fn hand_out(&mut self, state: &mut State, encode: &mut EncodeBuffers, gate: Gate) {
        let Self { message, publisher, matches, .. } = *self;
        let mut outgoing = Outgoing::new(message, encode, state.cx.clock.now());
        for subscribers in matches.by_session() {
            match subscribers {
                [only] if publisher.is_echo(only) => {}
                // One subscription has its own arm, so that the usual case compiles to no loops.
                [only] => self.offer(state, &mut outgoing, std::iter::once(only), gate),
                _ => {
                    let others =
                        subscribers.iter().filter(|subscriber| !publisher.is_echo(subscriber));
                    self.offer(state, &mut outgoing, others, gate);
                }
            }
        }
        // Groups go last, as their delivery may record a session's checkpoint past this message.
        for &route in &matches.routes {
            if state.router[route].is_shared {
                state.group_reader().offer_live(
                    route,
                    &mut outgoing,
                    self.offset,
                    self.is_large,
                    gate,
                );
            }
        }
        if self.is_large && self.offset.is_some() {
            // A subscriber that has room gets no later event to start its read, so start it now.
            matches
                .subscribers
                .iter()
                .for_each(|subscriber| state.session_reader(subscriber.into()).advance());
        }
    }

    /// Gives the message to one session, for its matching `subscribers`, or leaves it in the log.
    #[inline(always)]
    fn offer<'s>(
        &mut self,
        state: &mut State,
        outgoing: &mut Outgoing<'_>,
        subscribers: impl Iterator<Item = &'s Subscriber> + Clone,
        gate: Gate,
    ) {
        let Some(first) = subscribers.clone().next() else { return };
        let (client, is_lane) = (Client::from(first), first.wanted.raises_from.is_some());
        if is_lane && self.offer_to_lane(state, client, subscribers.clone()) {
            return;
        }
        if !state.recipient(client).check_read(self.message.topic) {
            return;
        }
        if self.is_kept && subscribers.clone().any(|subscriber| subscriber.wanted.is_replay) {
            let wanted =
                SmallVec::<[_; 2]>::from_iter(subscribers.map(|subscriber| subscriber.wanted));
            return self.offer_to_replay(state, outgoing, client, &wanted, gate);
        }
        let may_forge = !self.message.properties.is_empty()
            && subscribers.clone().any(|subscriber| subscriber.wanted.is_replay);
        if may_forge {
            outgoing.hide_forgeries(true);
        }
        let is_paced = subscribers
            .clone()
            .any(|subscriber| subscriber.is_paced && subscriber.wanted.waits_at(self.message.qos));
        let options =
            DeliveryOptions::new(&self.message, subscribers.map(|subscriber| subscriber.wanted));
        if !is_paced {
            state.recipient(client).send_in_turn(outgoing, &options, gate);
        } else if !self.may_wait {
            offer_unstored(state, client, outgoing, options);
        } else if !self.is_large && can_take_directly(state, client) {
            state.recipient(client).send(outgoing, options, self.source(), gate);
        } else {
            self.leave_in_log(state, client);
        }
        if may_forge {
            outgoing.hide_forgeries(false);
        }
    }

    /// As [`Self::offer`], for a message of a history and a subscription that began with a replay.
    #[inline(never)]
    fn offer_to_replay(
        &mut self,
        state: &mut State,
        outgoing: &mut Outgoing<'_>,
        client: Client,
        wanted: &[SubscriptionOptions],
        gate: Gate,
    ) {
        let message = Message { qos: self.message.qos.max(QoS::AtLeastOnce), ..self.message };
        let options = DeliveryOptions::new(&message, wanted.iter().copied());
        let (offset, now) = (self.store(state), state.cx.clock.now());
        if !self.is_large && can_take_directly(state, client) {
            outgoing.set_stamp(state.recipient(client).stamp(offset, Some(now)));
            state.recipient(client).send(outgoing, options, self.source(), gate);
            outgoing.set_stamp(None);
        } else if self.may_wait {
            self.leave_in_log(state, client);
        } else {
            state.recipient(client).drop_for_slowness(message.topic);
        }
    }

    #[inline]
    fn leave_in_log(&mut self, state: &mut State, client: Client) {
        let offset = self.store(state);
        let (reader, subscriptions) = state.sessions[client.session].reader_and_subscriptions();
        reader.leave_in_log(subscriptions, self.queues, offset);
        state.connections[client.connection].defer_behind(offset.next());
    }

    /// Refuses a message that there is no room for. Returns whether it may be stored.
    #[inline]
    fn admit(&mut self, state: &mut State) -> Result<bool, NoRoom> {
        if self.message.retain || self.is_queued {
            self.admit_to_memory(state)?;
        }
        let Context { capacity, journal, .. } = &state.cx;
        if capacity.is_half_spent(journal) || !capacity.has_room(journal, self.message.len_bytes())
        {
            return self.admit_to_store(state);
        }
        Ok(true)
    }

    /// Events have stricter limits of their own, and are never refused.
    fn admit_event(&mut self, state: &mut State, may_queue: bool) -> bool {
        (self.may_wait, self.is_queued) = (may_queue, self.is_queued && may_queue);
        let Context { capacity, journal, histories, clock, .. } = &mut state.cx;
        let has_room = capacity.has_room(journal, self.message.len_bytes());
        if !has_room {
            histories.note_missed(
                &self.matches.histories,
                Mark { offset: journal.next_offset(), at: clock.now() },
            );
            self.is_kept = false;
        }
        has_room
    }

    /// Refuses to retain or queue a new topic when memory is short. A QoS 0 message is still
    /// delivered live. A will is exempt, since publishing it frees memory.
    #[inline]
    fn admit_to_memory(&mut self, state: &mut State) -> Result<(), NoRoom> {
        let Message { topic, qos, retain, payload, .. } = self.message;
        let cannot_retain =
            retain && !payload.is_empty() && room::lacks_memory_to_retain(state, topic);
        let cannot_queue = self.is_queued && room::lacks_memory_to_queue(state, topic);
        if (cannot_retain || cannot_queue) && !matches!(self.publisher, Publisher::Will(_)) {
            room::report_no_memory(&mut state.cx, "a message on a new topic");
            state.cx.stats.publishes_refused += 1;
            if qos > QoS::AtMostOnce {
                let table = if cannot_retain { TopicTable::Retained } else { TopicTable::Queues };
                return Err(NoRoom::Memory(table));
            }
            (self.may_retain, self.is_queued) = (!cannot_retain, self.is_queued && !cannot_queue);
        }
        Ok(())
    }

    /// Refuses a message that the store, or a backlog in it, has no room for. A QoS 0 message only
    /// skips the backlogs that are full. Returns whether the message may be stored at all.
    #[inline(never)]
    fn admit_to_store(&mut self, state: &mut State) -> Result<bool, NoRoom> {
        let Self { message, .. } = *self;
        if !self.needs_room(state) {
            return Ok(true);
        }
        let (mut accounts, mut is_refused) = (self.accounts(&state.router), false);
        while let Some(account) =
            room::find_oversized(&mut state.cx, &state.router, &state.dispatching, &accounts)
        {
            if message.qos > QoS::AtMostOnce {
                state.cx.stats.publishes_refused += 1;
                return Err(NoRoom::Backlog(account));
            }
            match account {
                Account::Queue(_) => self.may_wait = false,
                Account::Dispatcher(_) | Account::Posts => self.is_queued = false,
            }
            (accounts, is_refused) = (self.accounts(&state.router), true);
        }
        let has_room = state.cx.capacity.has_room(&state.cx.journal, message.len_bytes());
        if has_room && !room::would_overshoot(&state.cx, &accounts, message.len_bytes()) {
            state.cx.stats.publishes_refused += u64::from(is_refused);
            room::charge(&mut state.cx, &accounts, message.len_bytes());
            return Ok(true);
        }
        if !has_room {
            state.cx.capacity.note_no_space(&state.cx.journal);
            state.cx.histories.note_refused(message.len_bytes());
        }
        state.cx.stats.publishes_refused += 1;
        if message.qos > QoS::AtMostOnce {
            return Err(NoRoom::Store);
        }
        if self.is_kept {
            let here = Mark { offset: state.cx.journal.next_offset(), at: state.cx.clock.now() };
            state.cx.histories.note_missed(&self.matches.histories, here);
        }
        (self.may_wait, self.is_kept) = (false, false);
        // The new value cannot be stored, but the old one must still be cleared [MQTT-3.3.1-7].
        if message.retain && state.retained.has(message.topic) {
            let message = Message { payload: &[], properties: Properties::EMPTY, ..message };
            RoutedMessage { message, is_queued: false, queues: &mut Vec::new(), ..*self }
                .store(state);
        }
        Ok(false)
    }

    /// Whether to check the store's room for this message. A will has been checked already, and
    /// clearing a retained message frees space.
    fn needs_room(&self, state: &State) -> bool {
        let Self { message, publisher, .. } = *self;
        let is_clearing =
            message.retain && message.payload.is_empty() && state.retained.has(message.topic);
        let must_wait = |subscriber: &Subscriber| self.must_wait(state, subscriber);
        !(is_clearing || matches!(publisher, Publisher::Will(_)))
            && (self.must_be_durable(&state.router, &state.sessions)
                || self.matches.subscribers.iter().any(must_wait))
    }

    /// Whether the message would be left in the log for a subscriber that is online.
    fn must_wait(&self, state: &State, subscriber: &Subscriber) -> bool {
        let rights = &state.connections[subscriber.connection].rights;
        subscriber.is_paced
            && self.message.qos > QoS::AtMostOnce
            && (self.is_large || !can_take_directly(state, subscriber.into()))
            && rights.may_read(self.message.topic)
    }

    fn accounts(&self, router: &Router) -> Accounts {
        let routes = self.matches.routes.iter().filter(|route| self.enters(&router[**route]));
        let queues = routes.map(|&route| (Account::Queue(router[route].queue), Some(route)));
        let dispatchers = self.matches.dispatchers.iter().copied().filter(|_| self.is_queued);
        let is_post = matches!(self.publisher, Publisher::Post);
        let others = dispatchers.map(Account::Dispatcher).chain(is_post.then_some(Account::Posts));
        queues.chain(others.map(|account| (account, None))).collect()
    }

    /// Whether the message, if it is stored, enters the queue of this matching route.
    #[inline]
    fn enters(&self, route: &Route) -> bool {
        // A QoS 0 message is queued only for a bridge or a replay.
        self.may_wait
            && (self.message.qos > QoS::AtMostOnce
                || route.keeps(self.message.qos)
                || (self.is_kept && route.is_for_replay))
    }

    /// Where a QoS 1 or 2 delivery rereads the message to resend it.
    #[inline]
    fn source(&self) -> Source {
        self.offset.map_or(Source::Unstored, |offset| Source::Subscription(self.queues[0], offset))
    }

    fn store(&mut self, state: &mut State) -> Offset {
        if let Some(offset) = self.offset {
            return offset;
        }
        let Self { publisher, matches, .. } = *self;
        let message = Message { retain: self.message.retain && self.may_retain, ..self.message };
        let topic_queue = self.is_queued.then(|| {
            state.dispatching.open_queue(&mut state.cx.journal, message.topic, &matches.dispatchers)
        });
        let offset = *self.offset.insert(state.cx.journal.next_offset());
        self.queues.clear();
        for &route in &matches.routes {
            let route = &mut state.router[route];
            if self.enters(route) {
                route.end = offset.next();
                self.queues.push(route.queue);
            }
        }
        if message.retain {
            if let Some(old) = state.retained.apply(offset, &message) {
                state.cx.note_released(old);
            }
            self.queues.push(RETAINED_QUEUE);
        }
        if self.is_kept {
            self.queues.extend_from_slice(&matches.histories);
            // A route for just this topic has hashed it already.
            self.queues.push(match matches.routes.first().map(|route| &state.router[*route]) {
                Some(route) if route.is_exact => history_queue_beside(route.queue),
                _ => history_topic_queue(message.topic),
            });
        }
        self.queues.extend(topic_queue);
        let (origin, publisher) = match publisher {
            Publisher::Post => (Origin::Posted(state.cx.clock.now()), None),
            Publisher::System | Publisher::Administrator | Publisher::Event { .. } => {
                (Origin::Plain, None)
            }
            Publisher::Dispatcher(path) => (Origin::Republished(path), None),
            Publisher::Will(sender) | Publisher::Replay(sender) => (Origin::Plain, Some(sender)),
            Publisher::Client(session, receipt) => {
                let session = &state.sessions[session];
                let held = session.number.zip(receipt);
                let names_sender = self.is_kept
                    || self.is_queued
                    || message.retain
                    || session.lane.as_ref().is_some_and(|lane| lane.has_siblings)
                    || matches.subscribers.iter().any(|subscriber| publisher.is_echo(subscriber));
                let origin = held.map_or(Origin::Plain, |(number, id)| Origin::Receipt(number, id));
                (origin, names_sender.then(|| session.short_sender()))
            }
        };
        // A post has its time in its origin.
        let is_dispatched = self.is_queued && !matches!(origin, Origin::Posted(_));
        let time = (self.is_kept || is_dispatched).then(|| state.cx.clock.now());
        let stored = StoredMessage { origin, time, publisher, message };
        if let Some(queue) = topic_queue {
            state.dispatching.add_message(queue, offset, &stored, state.cx.settings.retention);
        }
        state.cx.stats.messages_stored += 1;
        let before_bytes = state.cx.journal.appended_bytes();
        state.cx.journal.append_to(self.queues, &Record::Message(stored));
        if let Some(at) = time.filter(|_| self.is_kept) {
            let bytes = (state.cx.journal.appended_bytes() - before_bytes) as usize;
            let names = |queue| matches.histories.contains(&queue);
            state.cx.histories.add(names, Mark { offset, at }, bytes);
        }
        offset
    }
}
