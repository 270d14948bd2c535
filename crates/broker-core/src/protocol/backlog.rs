//! What a session pulls from the log, as its client makes room.
//!
//! In order: deliveries to resend, messages from before a subscription that is owed retained ones,
//! those retained messages, and then the rest. Live QoS 0 messages wait in memory meanwhile, and each
//! is let out at its place in that order. After [`pump`], a session has a read under way, has
//! no room, or is owed nothing. So it is called whenever one of the first two may have changed.

use itertools::Itertools;
use mqtt_codec::{Ack, Packet, QoS, Version};
use segment_store::{Offset, QueueId};
use smallvec::SmallVec;

use super::{Cause, Client, Violation, access, acknowledge, close, deliver, group, narrow};
use crate::connection::{ConnectionId, EncodeBuffers, Phase, Refused};
use crate::fetch::{self, Found, Frontier, Need, Page, Plan, Position, Purpose, Query};
use crate::journal::Gate;
use crate::message::Grant;
use crate::retained::{self, RetainedCursor, Step};
use crate::session::{
    FeedView, Sequence, Session, SessionChange, SessionId, Source, Stage, Subscription,
};
use crate::state::State;

/// This may close the connection, and so end its session.
pub(crate) fn pump(state: &mut State, id: ConnectionId) {
    let Phase::Open(session) = state.connections[id].phase else { return };
    advance(state, Client { connection: id, session });
    let groups: SmallVec<[QueueId; 4]> = state.sessions[session].subscriptions().groups().collect();
    groups.into_iter().for_each(|queue| group::pump(state, queue));

    let connection = &state.connections[id];
    if connection.refused == Refused::All
        && connection.terms.version != Version::V5
        && is_drained(state, session)
    {
        close(state, id, Cause::Violation(Violation::StorageFull));
    }
}

/// Starts the session's next read, if it needs one and has room, and lets out the QoS 0 that is due.
#[inline]
pub(super) fn advance(state: &mut State, client: Client) {
    if state.connections[client.connection].fetch.is_none()
        && let Some((need, query)) = next_read(state, client)
    {
        let purpose = Purpose::Session(client.connection, need);
        let ticket = state.fetches.start(purpose, query, state.journal.durable());
        state.connections[client.connection].fetch = Some(ticket);
    }
    release_deferred(state, client);
}

/// Lets out the QoS 0 messages that no older message still waits ahead of.
#[inline]
fn release_deferred(state: &mut State, client: Client) {
    let session = &state.sessions[client.session];
    if !state.connections[client.connection].outbox.is_deferring() || session.inflight.has_resends()
    {
        return;
    }
    let checkpoint = session.position.checkpoint(&state.journal);
    let retained_from =
        session.subscriptions().next_cursor().map_or(Offset::MAX, |(_, cursor)| cursor.as_of);
    state
        .connections
        .release_deferred(client.connection, |mark| mark <= checkpoint && mark < retained_from);
}

fn is_drained(state: &State, id: SessionId) -> bool {
    let (session, subscriptions) = (&state.sessions[id], state.sessions[id].subscriptions());
    session.position == Position::Live
        && session.inflight.len() == 0
        && subscriptions
            .groups()
            .filter_map(|queue| state.groups.get(queue))
            .all(|group| group.is_caught_up())
}

pub(super) fn handle_page(
    state: &mut State,
    buffers: &mut EncodeBuffers,
    client: Client,
    need: Need,
    page: &Page,
) {
    match need {
        Need::Resend(sequences) => resend(state, buffers, client, &sequences, page),
        Need::Backlog => send_backlog(state, buffers, client, page),
        Need::Seek(sought) => {
            if let Some(frontier) = &mut state.connections[client.connection].frontier {
                frontier.handle_sought(&sought, page);
            }
        }
        Need::Retained(queue, cursor, step) => {
            // The client may have subscribed again or unsubscribed meanwhile.
            let current = state.sessions[client.session].subscriptions().get(queue);
            if let Some(own) = current.filter(|own| own.retained.as_deref() == Some(&cursor)) {
                send_retained(state, buffers, client, own.clone(), cursor, step, page);
            }
        }
    }
}

fn next_read(state: &mut State, client: Client) -> Option<(Need, Query)> {
    if state.sessions[client.session].inflight.has_resends() {
        return resend_read(state, client);
    }
    let room = deliver::room(state, client);
    if room == 0 {
        return None;
    }
    backlog_read(state, client, room).or_else(|| retained_read(state, client, room))
}

fn resend_room(state: &State, client: Client) -> usize {
    let connection = &state.connections[client.connection];
    let room = state.sessions[client.session].inflight.resend_room(connection.terms.window);
    if state.connections.has_paced_room(client.connection, &state.settings) { room } else { 0 }
}

fn resend_read(state: &State, client: Client) -> Option<(Need, Query)> {
    let inflight = state.sessions[client.session].inflight.iter();
    let (sequences, locations): (Vec<_>, _) = inflight
        .filter(|delivery| delivery.stage == Stage::ToResend)
        .filter_map(|delivery| Some((delivery.sequence, delivery.source.location()?)))
        .take(resend_room(state, client).min(fetch::MAX_MESSAGES))
        .unzip();
    (!sequences.is_empty()).then_some((Need::Resend(sequences), Query::Each(locations)))
}

/// Resends keep their order and their packet ids [MQTT-4.4.0-1] [MQTT-4.6.0-1].
fn resend(
    state: &mut State,
    buffers: &mut EncodeBuffers,
    client: Client,
    sequences: &[Sequence],
    page: &Page,
) {
    for (&sequence, (_, found)) in sequences.iter().zip(page.messages()) {
        if resend_room(state, client) == 0 {
            return;
        }
        let delivery = state.sessions[client.session].inflight.get(sequence);
        let Some(delivery) = delivery.filter(|own| own.stage == Stage::ToResend).cloned() else {
            continue;
        };
        let (Some(found), Some((queue, _))) = (found, delivery.source.location()) else {
            state.stats.count_drops(|drops| &mut drops.damaged, 1);
            give_up(state, client, sequence);
            continue;
        };
        if !access::check_read(state, client, found.stored.message.topic) {
            give_up(state, client, sequence);
            continue;
        }
        let mut outgoing = deliver::from_log(state, found, queue, buffers).duplicate();
        if state.connections[client.connection].prepare(&mut outgoing, &delivery.grant) {
            state.sessions[client.session].inflight.set_stage(sequence, Stage::Published);
            let packet_id = Some(sequence.packet_id());
            state.writer(client.connection).publish_paced(Gate::OPEN, &mut outgoing, packet_id);
        } else {
            deliver::drop_too_large(state, client, &outgoing);
            give_up(state, client, sequence);
        }
    }
}

/// Ends a delivery that cannot be resent. At QoS 2 the client may hold its id, which PUBREL frees.
fn give_up(state: &mut State, client: Client, sequence: Sequence) {
    let Some(delivery) = state.sessions[client.session].inflight.get(sequence) else { return };
    let qos = delivery.grant.qos;
    state.note_delivered(delivery.source);
    let session = &mut state.sessions[client.session];
    if qos == QoS::ExactlyOnce {
        session.change(&mut state.journal, SessionChange::Released(sequence));
        let (gate, pubrel) = (session.gate(), Packet::PubRel(Ack::new(sequence.packet_id())));
        acknowledge::send(state, client, gate, &pubrel);
    } else {
        session.inflight.remove(sequence);
        state.stats.messages_inflight -= 1;
        state.sessions.note_progress(client.session);
    }
}

fn backlog_read(state: &mut State, client: Client, room: usize) -> Option<(Need, Query)> {
    let session = &mut state.sessions[client.session];
    let Position::Behind(checkpoint) = session.position else { return None };
    let subscriptions = session.subscriptions();
    let retained_from = subscriptions.next_cursor().map_or(Offset::MAX, |(_, cursor)| cursor.as_of);
    if checkpoint >= retained_from {
        return None;
    }
    let (router, frontier) = (&state.router, &mut state.connections[client.connection].frontier);
    *frontier = frontier.take().or_else(|| Frontier::new(router, subscriptions, checkpoint));
    let plan = match frontier {
        Some(frontier) => frontier.plan(router, subscriptions, checkpoint, room),
        None => fetch::first_stretch(&router.backlogs(subscriptions, checkpoint))
            .map(|(queues, range)| Plan::Scan(queues, range)),
    };
    match plan {
        Some(Plan::Scan(queues, range)) => {
            session.position.advance_to(range.start);
            let range = range.start..range.end.min(retained_from);
            (!range.is_empty())
                .then(|| (Need::Backlog, Query::scan(queues, range, room, &state.journal)))
        }
        Some(Plan::Seek(mut list)) => {
            list.iter_mut()
                .for_each(|(_, range)| *range = fetch::readable(range.clone(), &state.journal));
            Some((Need::Seek(list.clone()), Query::Seek(list)))
        }
        None => {
            go_live(state, client);
            None
        }
    }
}

fn go_live(state: &mut State, client: Client) {
    let State { sessions, journal, router, .. } = state;
    let session = &mut sessions[client.session];
    session.position = Position::Live;
    while let Some(draining) = session.subscriptions().next_draining() {
        let now = journal.next_offset();
        let drained = Subscription { span: now..now, ..draining.clone() };
        router.attach(client.connection, client.session, &drained);
        // Its last messages were sent at QoS 0, so after a crash it is owed none of them.
        session.change(journal, SessionChange::Subscribed(drained));
    }
    narrow::forget_drained(state, client.session);
}

fn send_backlog(state: &mut State, buffers: &mut EncodeBuffers, client: Client, page: &Page) {
    let (now, mut expired) = (state.clock.now(), 0);
    let is_finished = page.messages().all(|(offset, found)| {
        state.sessions[client.session].position.advance_to(offset);
        release_deferred(state, client);
        if deliver::room(state, client) == 0 {
            return false;
        }
        let session = &mut state.sessions[client.session];
        session.position.advance_to(offset.next());
        let Some(found) = found else { return true };
        if session.subscriptions().is_waiting(found.record, found.stored.message.qos) {
            session.tally.pass_at(offset, found.record_bytes());
        }
        match owed_grant(session, found) {
            Some(_) if found.stored.message.has_expired(now) => expired += 1,
            Some(_) if !access::check_read(state, client, found.stored.message.topic) => {}
            Some((queue, grant)) => {
                let outgoing = &mut deliver::from_log(state, found, queue, buffers);
                let source = Source::Subscription(queue, offset);
                deliver::send(state, client, outgoing, grant, source, Gate::OPEN);
            }
            None => {}
        }
        true
    });
    let session = &mut state.sessions[client.session];
    if let Some(end) = page.scanned_to.filter(|_| is_finished) {
        session.position.advance_to(end);
    }
    let client_id = session.client_id.clone();
    state.sessions.note_progress(client.session);
    deliver::report_expired(state, &client_id, expired);
}

/// The terms on which `session` is owed a stored message, and a queue that it is owed through.
fn owed_grant(session: &Session, found: Found<'_>) -> Option<(QueueId, Grant)> {
    let (offset, message) = (found.record.offset(), &found.stored.message);
    let (subscriptions, is_own) = (session.subscriptions(), session.has_published(&found.stored));
    let takes = |subscription: &Subscription| {
        let is_echo = is_own && subscription.options.no_local;
        !subscription.is_shared()
            && !is_echo
            // QoS 0 may be in the queue for a bridge that has the same filter.
            && subscription.wish().waits_at(message.qos)
            // A queue id is only a hash of its filter.
            && subscription.filter.as_filter().matches(message.topic)
    };
    let mut feeds: SmallVec<[FeedView<'_>; 2]> = (found.record.queues())
        .filter_map(|queue| subscriptions.feed(queue))
        .filter(|feed| feed.span.start <= offset && takes(feed.subscription))
        .collect();
    let queue = feeds.iter().find(|feed| feed.span.contains(&offset))?.queue;
    if feeds.len() > 1 && feeds.iter().any(|feed| feed.is_scoped) {
        // A subscription counts once, however many of its feeds the message is in.
        feeds = feeds.into_iter().unique_by(|feed| feed.subscription.filter.as_str()).collect();
    }
    let grant = Grant::new(message, feeds.iter().map(|feed| feed.subscription.wish()));
    let is_repeat = grant.qos == QoS::ExactlyOnce && session.has_had_at_qos2(offset);
    (!is_repeat).then_some((queue, grant))
}

fn retained_read(state: &State, client: Client, room: usize) -> Option<(Need, Query)> {
    let (own, cursor) = state.sessions[client.session].subscriptions().next_cursor()?;
    let limit = if own.options.qos == QoS::AtMostOnce { fetch::MAX_MESSAGES } else { room };
    let step = state.retained.step(own.filter.as_filter(), cursor, limit, state.clock.now());
    let locations = step.found.iter().map(|(_, offset)| (retained::QUEUE, *offset)).collect();
    Some((Need::Retained(own.queue(), cursor.clone(), step), Query::Each(locations)))
}

fn send_retained(
    state: &mut State,
    buffers: &mut EncodeBuffers,
    client: Client,
    mut subscription: Subscription,
    mut cursor: RetainedCursor,
    step: Step,
    page: &Page,
) {
    let now = state.clock.now();
    // Were the cursor's move lost in a crash, these would be sent again, even at QoS 0.
    let is_persistent = state.sessions[client.session].is_persistent();
    let gate = if is_persistent { state.journal.gate_ahead() } else { Gate::OPEN };
    let mut left = step.found.len();
    for ((topic, offset), (_, found)) in step.found.into_iter().zip(page.messages()) {
        if deliver::room(state, client) == 0 {
            break;
        }
        if let Some(found @ Found { stored, .. }) = found
            && state.retained.is_current(&topic, offset)
            && !stored.message.has_expired(now)
            && !(subscription.options.no_local
                && state.sessions[client.session].has_published(&stored))
            && access::check_read(state, client, stored.message.topic)
        {
            let grant = Grant::new(&stored.message, [subscription.wish()]);
            // [MQTT-3.3.1-8]
            let grant = Grant { retain: true, ..grant };
            let outgoing = &mut deliver::from_log(state, found, retained::QUEUE, buffers);
            deliver::send(state, client, outgoing, grant, Source::Retained(offset), gate);
        }
        cursor.after = Some(topic);
        left -= 1;
    }
    let is_finished = left == 0 && step.resume_after.is_none();
    if left == 0 {
        cursor.after = step.resume_after;
    }
    subscription.retained = (!is_finished).then(|| Box::new(cursor));
    // In one batch, so that a crash leaves each message either ahead of the cursor or in flight.
    let session = &mut state.sessions[client.session];
    session.change(&mut state.journal, SessionChange::Subscribed(subscription));
    session.record_progress(&mut state.journal);
}
