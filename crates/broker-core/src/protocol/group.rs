//! Handing a shared group's messages to its members, in turn among those that have room.
//!
//! While the group is behind, its live QoS 0 messages wait in memory for their turn.

use mqtt_codec::{FilterBuf, QoS, Topic};
use segment_store::{Offset, QueueId};

use super::{Client, deliver};
use crate::connection::{EncodeBuffers, Outgoing};
use crate::fetch::{self, Page, Position, Purpose, Query};
use crate::journal::Gate;
use crate::message::Grant;
use crate::record::{Origin, Record, StoredMessage};
use crate::router::{RouteId, Subscriber};
use crate::session::Source;
use crate::shared_group::DeferredMessage;
use crate::state::State;

/// Takes out of `routes` the groups in which no member may read `topic`, so that it is not kept for them.
pub(super) fn leave_out_unreadable(state: &mut State, routes: &mut Vec<RouteId>, topic: Topic<'_>) {
    let count = routes.len();
    routes.retain(|&route| !state.router[route].is_shared || has_reader(state, route, topic));
    state.stats.deliveries_forbidden += (count - routes.len()) as u64;
}

/// Offers a message that has just been published. At QoS 1 and 2 it has been stored at `offset`, and
/// if it `is_large` it is sent from there.
pub(super) fn offer_live(
    state: &mut State,
    route: RouteId,
    outgoing: &mut Outgoing<'_>,
    offset: Option<Offset>,
    is_large: bool,
    gate: Gate,
) {
    let queue = state.router[route].queue;
    let is_caught_up = state.groups.get(queue).is_some_and(|group| group.is_caught_up());
    let Some(offset) = offset.filter(|_| outgoing.message.qos > QoS::AtMostOnce) else {
        return match is_caught_up {
            true => offer_droppable(state, route, outgoing, gate),
            false => defer(state, route, outgoing),
        };
    };
    if (is_large || !is_caught_up || !offer(state, route, outgoing, offset, gate))
        && let Some(group) = state.groups.get_mut(queue)
    {
        group.position.fall_behind(offset);
    }
    if is_large {
        pump(state, queue);
    }
}

/// Starts a read for a group that is behind and has a member with room.
pub(crate) fn pump(state: &mut State, queue: QueueId) {
    release_deferred(state, queue);
    let Some(group) = state.groups.get_mut(queue) else { return };
    if group.fetch.is_some() || group.is_caught_up() {
        return;
    }
    let Some(route) = state.router.find(&group.filter) else { return };
    let checkpoint = group.position.checkpoint(&state.journal);
    if state.router[route].end <= checkpoint {
        group.position = Position::Live;
    }
    if group.is_caught_up() {
        return;
    }
    let (too_small_bytes, has_returned) =
        (group.too_small_bytes, group.returned().next().is_some());

    // If the members that could take the next message have left, it is read again to be dropped.
    let restricted = state.router.members.restricted(queue);
    let topic = (restricted.filter(|(offset, _)| has_returned || *offset >= checkpoint))
        .map(|(_, topic)| topic.as_topic())
        .filter(|topic| has_reader(state, route, *topic));
    let is_awaited = too_small_bytes > 0 && has_larger_member(state, route, topic, too_small_bytes);
    let members = readers(state, route, topic)
        .filter(|member| !is_awaited || max_packet_bytes(state, member) > too_small_bytes);
    let rooms =
        members.map(|member| deliver::room(state, Client::from(member))).filter(|room| *room > 0);
    let room = rooms.take(fetch::MAX_MESSAGES).sum::<usize>().min(fetch::MAX_MESSAGES);
    let Some(group) = state.groups.get_mut(queue).filter(|_| room > 0) else { return };
    let returned: Vec<_> = group.returned().take(room).map(|at| (queue, at)).collect();
    let query = if returned.is_empty() {
        Query::scan(vec![queue], checkpoint..Offset::MAX, room, &state.journal)
    } else {
        Query::Each(returned)
    };
    group.fetch = Some(state.fetches.start(Purpose::Group(queue), query, state.journal.durable()));
}

pub(super) fn handle_page(
    state: &mut State,
    buffers: &mut EncodeBuffers,
    queue: QueueId,
    page: &Page,
) {
    let Some(filter) = state.groups.get(queue).map(|group| group.filter.clone()) else { return };
    let Some(route) = state.router.find(&filter) else { return };
    let (now, mut expired) = (state.clock.now(), 0);
    let is_finished = page.messages().all(|(offset, found)| {
        if page.scanned_to.is_some()
            && state.groups.get(queue).is_some_and(|group| group.has_deferred())
        {
            state.groups.pass_below(queue, offset);
            release_deferred(state, queue);
        }
        let is_owed = state.groups.get(queue).is_some_and(|group| !group.was_handed_over(offset));
        // A queue id is only a hash of its filter.
        match found
            .filter(|found| is_owed && filter.as_filter().matches(found.stored.message.topic))
        {
            Some(found) if found.stored.message.has_expired(now) => expired += 1,
            Some(found) => {
                let outgoing = &mut deliver::from_log(state, found, queue, buffers);
                if !offer(state, route, outgoing, offset, Gate::OPEN) {
                    return false;
                }
            }
            None => {}
        }
        if let (Some(found), Some(group), Some(_)) =
            (found, state.groups.get_mut(queue), page.scanned_to)
        {
            group.tally.pass_at(offset, found.record_bytes());
        }
        state.groups.pass(queue, offset);
        true
    });
    if let Some(end) = page.scanned_to.filter(|_| is_finished) {
        state.groups.pass_below(queue, end);
    }
    deliver::report_expired(state, filter.as_str(), expired);
}

/// Ends a group that no session subscribes to any more, with whatever waits for it.
pub(super) fn end(state: &mut State, filter: &FilterBuf) {
    let Some(group) = state.groups.end(&mut state.journal, QueueId::named(filter.as_str())) else {
        return;
    };
    if !group.is_caught_up() {
        tracing::warn!(filter = ?filter.as_str(), "dropping the backlog of a group with no member left");
        state.stats.groups_abandoned += 1;
        state.note_dropped(Offset::ZERO);
    }
}

/// Gives a stored message to the next member with room. Returns false if it has to wait for one.
fn offer(
    state: &mut State,
    route: RouteId,
    outgoing: &mut Outgoing<'_>,
    offset: Offset,
    mut gate: Gate,
) -> bool {
    let queue = state.router[route].queue;
    let topic = outgoing.message.topic;
    let (mut too_small, mut is_restricted) = (None::<Subscriber>, false);
    state.router.members.set_restricted(queue, None);
    for _ in 0..state.router[route].online().len() {
        let member = state.router[route].next_member();
        let client = Client::from(&member);
        if !may_read(state, &member, topic) {
            is_restricted = true;
            continue;
        }
        if deliver::room(state, client) == 0 {
            continue;
        }
        let grant = Grant::new(&outgoing.message, [member.wish]);
        if !state.connections[client.connection].prepare(outgoing, &grant) {
            too_small = too_small
                .into_iter()
                .chain([member])
                .max_by_key(|own| max_packet_bytes(state, own));
            continue;
        }
        set_too_small_bytes(state, queue, 0);
        match grant.qos {
            QoS::AtMostOnce => state.groups.note_progress(queue),
            QoS::AtLeastOnce => state.groups.lend(queue, offset),
            QoS::ExactlyOnce => {
                state.groups.hand_over(&mut state.journal, queue, offset);
                gate = state.journal.gate();
            }
        }
        deliver::send_prepared(state, client, outgoing, grant, Source::Group(queue, offset), gate);
        return true;
    }
    if is_restricted {
        if !has_reader(state, route, topic) {
            state.stats.deliveries_forbidden += 1;
            state.groups.note_progress(queue);
            return true;
        }
        state.router.members.set_restricted(queue, Some((offset, topic.to_buf())));
    }
    let Some(member) = too_small else { return false };
    let too_small_bytes = max_packet_bytes(state, &member);
    let must_wait = has_larger_member(state, route, Some(topic), too_small_bytes);
    set_too_small_bytes(state, queue, if must_wait { too_small_bytes } else { 0 });
    if !must_wait {
        deliver::drop_too_large(state, Client::from(&member), outgoing);
    }
    !must_wait
}

/// QoS 0 goes to the next member that can queue it, and waits for none.
fn offer_droppable(state: &mut State, route: RouteId, outgoing: &mut Outgoing<'_>, gate: Gate) {
    let mut chosen = None;
    for _ in 0..state.router[route].online().len() {
        let member = state.router[route].next_member();
        if !may_read(state, &member, outgoing.message.topic) {
            continue;
        }
        let grant = Grant::new(&outgoing.message, [member.wish]);
        let has_room = state.connections.has_droppable_room(member.connection, &state.settings)
            && state.connections[member.connection].prepare_unaliased(outgoing, &grant);
        chosen = Some((Client::from(&member), grant));
        if has_room {
            break;
        }
    }
    // If none had room, this counts the drop.
    if let Some((client, grant)) = chosen {
        deliver::send_droppable(state, client, outgoing, &grant, gate, false);
    }
}

/// Keeps a QoS 0 message until the group has been offered all that was published before it.
#[cold]
fn defer(state: &mut State, route: RouteId, outgoing: &Outgoing<'_>) {
    let (queue, message) = (state.router[route].queue, outgoing.message);
    let Some(&member) = readers(state, route, Some(message.topic)).next() else { return };
    let State { groups, connections, settings, router, .. } = state;
    let Some(group) = groups.get_mut(queue) else { return };
    if group.deferred_bytes() >= settings.max_pending_bytes.max(1)
        || connections.pending_bytes() > settings.max_total_pending_bytes / 2
    {
        return deliver::drop_for_slowness(state, Client::from(&member));
    }
    let mut record = Vec::new();
    Record::Message(StoredMessage { origin: Origin::Plain, publisher: None, message })
        .encode(&mut record);
    group.defer(DeferredMessage {
        mark: router[route].end,
        record: connections.keep_pending(&record),
    });
    release_deferred(state, queue);
}

/// Offers the QoS 0 messages whose turn has come. With no member online they all go, to nobody.
#[inline]
fn release_deferred(state: &mut State, queue: QueueId) {
    let Some(group) = state.groups.get(queue).filter(|group| group.has_deferred()) else { return };
    let Some(route) = state.router.find(&group.filter) else { return };
    let is_deserted = state.router[route].online().is_empty();
    let reached = match group.returned().next() {
        _ if is_deserted => Offset::MAX,
        Some(_) => return,
        None => group.position.checkpoint(&state.journal),
    };
    let mut buffers = EncodeBuffers::default();
    while let Some(due) = state.groups.get_mut(queue).and_then(|group| group.pop_deferred(reached))
    {
        if let Some(Record::Message(StoredMessage { message, .. })) =
            Record::decode(&due.record.bytes)
        {
            offer_droppable(
                state,
                route,
                &mut Outgoing::new(message, &mut buffers, state.clock.now()),
                Gate::OPEN,
            );
        }
    }
}

fn may_read(state: &State, member: &Subscriber, topic: Topic<'_>) -> bool {
    state.connections[member.connection].rights.may_read(topic)
}

/// The members that are online and may read `topic`, if there is one to ask about.
fn readers<'a>(
    state: &'a State,
    route: RouteId,
    topic: Option<Topic<'a>>,
) -> impl Iterator<Item = &'a Subscriber> {
    let online = state.router[route].online().iter();
    online.filter(move |member| topic.is_none_or(|topic| may_read(state, member, topic)))
}

/// Whether any member may read `topic`, be it online, away, or yet to return after a restart.
fn has_reader(state: &State, route: RouteId, topic: Topic<'_>) -> bool {
    let (members, queue) = (&state.router.members, state.router[route].queue);
    members.count(queue) < state.router[route].subscription_count()
        || members.any_may_read(queue, topic)
}

fn has_larger_member(state: &State, route: RouteId, topic: Option<Topic<'_>>, bytes: u32) -> bool {
    readers(state, route, topic).any(|member| max_packet_bytes(state, member) > bytes)
}

fn max_packet_bytes(state: &State, member: &Subscriber) -> u32 {
    state.connections[member.connection].terms.max_packet_bytes
}

fn set_too_small_bytes(state: &mut State, queue: QueueId, bytes: u32) {
    if let Some(group) = state.groups.get_mut(queue) {
        group.too_small_bytes = bytes;
    }
}
