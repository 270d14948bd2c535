//! Storing a message if anything may need it later, and giving it to whoever can take it now.

use mqtt_codec::{PacketId, Properties, QoS};
use segment_store::{Offset, QueueId};

use super::{Client, access, deliver, group};
use crate::connection::{EncodeBuffers, Outgoing};
use crate::fetch::Position;
use crate::journal::Gate;
use crate::message::{Grant, Message};
use crate::record::{Origin, Record, StoredMessage};
use crate::retained;
use crate::router::{Matches, Subscriber};
use crate::session::{SessionId, Source};
use crate::state::State;

#[derive(Debug, Default)]
pub(super) struct RouteBuffers {
    matches: Matches,
    queues: Vec<QueueId>,
    is_queued: bool,
    pub(super) encode: EncodeBuffers,
}

impl RouteBuffers {
    /// Whether any subscription or dispatcher matched the last message.
    pub(super) fn was_wanted(&self) -> bool {
        self.is_queued || !self.matches.routes.is_empty()
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Publisher<'a> {
    /// With the packet id, if the message came at QoS 2.
    Client(SessionId, Option<PacketId>),
    /// The broker, for the client with this id.
    Will(&'a str),
    Post,
    /// The broker itself, whose messages are never stored.
    System,
}

impl Publisher<'_> {
    /// Whether No Local keeps the message from a subscription [MQTT5-3.8.3-3].
    #[inline]
    fn is_echo(self, subscriber: &Subscriber) -> bool {
        subscriber.wish.options.no_local
            && matches!(self, Self::Client(own, _) if own == subscriber.session)
    }
}

/// Takes a message to everything that wants it, and returns the gate for its acknowledgement.
/// Gives none, and does nothing, if the message must be stored and there is no room.
#[inline]
pub(super) fn route(
    state: &mut State,
    buffers: &mut RouteBuffers,
    message: Message<'_>,
    publisher: Publisher<'_>,
) -> Option<Gate> {
    let RouteBuffers { matches, queues, is_queued, encode } = buffers;
    state.router.find_matches(message.topic, matches);
    *is_queued = matches!(publisher, Publisher::Post) || state.dispatching.wants(message.topic);
    let mut entry = Entry {
        message,
        publisher,
        matches,
        is_queued: *is_queued,
        may_wait: true,
        queues,
        offset: None,
    };
    let mut durable_gate = Gate::OPEN;
    if !state.capacity.has_room(&state.journal, message.len_bytes()) && entry.is_refused(state) {
        state.capacity.note_misfit(&state.journal);
        state.stats.publishes_refused += 1;
        // QoS 0 cannot be refused, so it still goes to whoever is there.
        if message.qos > QoS::AtMostOnce {
            return None;
        }
        entry.may_wait = false;
        // The value that it replaces must not outlive it [MQTT-3.3.1-7].
        if message.retain && state.retained.has(message.topic) {
            let message = Message { payload: &[], properties: Properties::EMPTY, ..message };
            Entry { message, is_queued: false, queues: &mut Vec::new(), ..entry }.store(state);
        }
    } else if entry.has_durable_taker(state) {
        entry.store(state);
        durable_gate = state.journal.gate();
    }
    if message.qos > QoS::AtMostOnce {
        durable_gate = state.acknowledgement_gate(durable_gate);
    }
    // If a crash undid it, its publisher would send it again and it would arrive twice.
    let gate = if message.qos == QoS::ExactlyOnce { durable_gate } else { Gate::OPEN };
    entry.hand_out(state, encode, gate);
    Some(durable_gate)
}

/// Gives a QoS 0 message of the broker's own to whoever is there.
pub(super) fn announce(state: &mut State, buffers: &mut RouteBuffers, message: Message<'_>) {
    let RouteBuffers { matches, queues, encode, .. } = buffers;
    state.router.find_matches(message.topic, matches);
    let (publisher, is_queued, may_wait) = (Publisher::System, false, false);
    Entry { message, publisher, matches, is_queued, may_wait, queues, offset: None }.hand_out(
        state,
        encode,
        Gate::OPEN,
    );
}

/// Gives a bridge a message that cannot be kept for it, unless that would overtake those that were.
#[cold]
fn offer_unkept(state: &mut State, client: Client, outgoing: &mut Outgoing<'_>, grant: Grant) {
    if can_take_directly(state, client) {
        let grant = Grant { qos: QoS::AtMostOnce, ..grant };
        deliver::send_droppable(state, client, outgoing, &grant, Gate::OPEN);
    }
}

#[inline(always)]
fn can_take_directly(state: &State, client: Client) -> bool {
    let session = &state.sessions[client.session];
    session.position == Position::Live
        && !session.subscriptions().has_cursor()
        && deliver::room(state, client) > 0
}

/// A message's place in the log, which it takes only once something needs it there.
struct Entry<'a> {
    message: Message<'a>,
    publisher: Publisher<'a>,
    matches: &'a Matches,
    /// Whether it enters its topic queue.
    is_queued: bool,
    /// Whether it may enter the queues of filters.
    may_wait: bool,
    queues: &'a mut Vec<QueueId>,
    offset: Option<Offset>,
}

impl Entry<'_> {
    #[inline]
    fn has_durable_taker(&self, state: &State) -> bool {
        let Publisher::Client(session, _) = self.publisher else { return true };
        self.message.retain
            || self.is_queued
            || self.matches.routes.iter().any(|route| state.router[*route].keeps(self.message.qos))
            || (self.message.qos > QoS::AtMostOnce && state.sessions[session].is_persistent())
    }

    #[inline]
    fn hand_out(&mut self, state: &mut State, encode: &mut EncodeBuffers, gate: Gate) {
        let Self { message, publisher, matches, .. } = *self;
        let mut outgoing = Outgoing::new(message, encode, state.clock.now());
        for subscribers in matches.by_session() {
            match subscribers {
                [only] if publisher.is_echo(only) => {}
                // Spelled out, so that the usual case compiles to no loops.
                [only] => self.offer(state, &mut outgoing, std::iter::once(only), gate),
                _ => {
                    let others = subscribers.iter().filter(|own| !publisher.is_echo(own));
                    self.offer(state, &mut outgoing, others, gate);
                }
            }
        }
        // Groups come second: a delivery may record its session's progress as past this message.
        for &route in &matches.routes {
            if state.router[route].is_shared {
                group::offer_live(state, route, &mut outgoing, self.offset, gate);
            }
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
        let Some(client) = subscribers.clone().next().map(Client::from) else { return };
        if !access::check_read(state, client, self.message.topic) {
            return;
        }
        let is_paced =
            subscribers.clone().any(|own| own.is_paced && own.wish.waits_at(self.message.qos));
        let grant = Grant::new(&self.message, subscribers.map(|own| own.wish));
        if !is_paced {
            deliver::send_droppable(state, client, outgoing, &grant, gate);
        } else if !self.may_wait {
            offer_unkept(state, client, outgoing, grant);
        } else if can_take_directly(state, client) {
            deliver::send(state, client, outgoing, grant, self.source(), gate);
        } else {
            let offset = self.store(state);
            state.sessions[client.session].position.fall_behind(offset);
            if let Some(frontier) = &mut state.connections[client.connection].frontier {
                frontier.note_waiting(
                    state.sessions[client.session].subscriptions(),
                    self.queues,
                    offset,
                );
            }
        }
    }

    /// Whether a store that has no room keeps the message out. A will has been admitted already,
    /// and clearing a retained message frees space.
    #[cold]
    fn is_refused(&self, state: &State) -> bool {
        let Self { message, publisher, .. } = *self;
        let must_wait = |found: &Subscriber| {
            found.is_paced
                && message.qos > QoS::AtMostOnce
                && !can_take_directly(state, found.into())
        };
        let is_clearing =
            message.retain && message.payload.is_empty() && state.retained.has(message.topic);
        !(is_clearing || matches!(publisher, Publisher::Will(_)))
            && (self.has_durable_taker(state) || self.matches.subscribers.iter().any(must_wait))
    }

    /// Where a QoS 1 or 2 delivery finds the message again.
    #[inline]
    fn source(&self) -> Source {
        self.offset.map_or(Source::Unstored, |offset| Source::Subscription(self.queues[0], offset))
    }

    fn store(&mut self, state: &mut State) -> Offset {
        if let Some(offset) = self.offset {
            return offset;
        }
        let Self { message, publisher, matches, .. } = *self;
        let topic_queue =
            self.is_queued.then(|| state.dispatching.open_queue(&mut state.journal, message.topic));
        let offset = *self.offset.insert(state.journal.next_offset());
        self.queues.clear();
        for &route in &matches.routes {
            let route = &mut state.router[route];
            // QoS 0 waits for nobody but a bridge.
            if self.may_wait && (message.qos > QoS::AtMostOnce || route.keeps(message.qos)) {
                route.end = offset.next();
                self.queues.push(route.queue);
            }
        }
        if message.retain {
            if let Some(old) = state.retained.apply(offset, &message) {
                state.note_released(old);
            }
            self.queues.push(retained::QUEUE);
        }
        self.queues.extend(topic_queue);
        let (origin, publisher) = match publisher {
            Publisher::Post => (Origin::Posted(state.clock.now()), None),
            Publisher::System => (Origin::Plain, None),
            Publisher::Will(client_id) => (Origin::Will(client_id), Some(client_id)),
            Publisher::Client(session, receipt) => {
                let session = &state.sessions[session];
                let held = session.number.zip(receipt);
                let may_echo = message.retain
                    || matches.subscribers.iter().any(|found| publisher.is_echo(found));
                let origin = held.map_or(Origin::Plain, |(number, id)| Origin::Receipt(number, id));
                (origin, may_echo.then_some(&*session.client_id))
            }
        };
        let stored = StoredMessage { origin, publisher, message };
        if let Some(queue) = topic_queue {
            state.dispatching.add_message(queue, offset, &stored, state.settings.retention);
        }
        state.stats.messages_stored += 1;
        state.journal.append_to(self.queues, &Record::Message(stored))
    }
}
