//! SUBSCRIBE and UNSUBSCRIBE.
//!
//! A session's progress is recorded before its subscriptions change. So recovery never applies new
//! subscriptions to a message that was delivered under the old ones.

use std::collections::BTreeSet;
use std::num::NonZeroU32;

use mqtt_codec::{
    Filter, Packet, Properties, PropertiesBuf, Property, QoS, ReasonCode, RetainHandling, SubAck,
    Subscribe, SubscribeOptions, Unsubscribe, check_text,
};
use segment_store::{Offset, QueueId};

use super::violation::Violation;
use super::{Scratch, State, announce, events, pump, replay, room};
use crate::connection::Phase;
use crate::context::Context;
use crate::delivery::{Client, Session};
use crate::event::{Detail, Request, Why};
use crate::history::Coverage;
use crate::ids::SessionId;
use crate::log::SessionChange;
use crate::position::Position;
use crate::routing::{Retained, Router};
use crate::subscription::{
    Feed, Purpose, RetainedCursor, Subscription, scope_memory_bytes, subscription_memory_bytes,
};

const TOO_DEEP: &str = "the filter has more levels than max_topic_levels allows";

pub(super) fn handle_subscribe(
    state: &mut State,
    scratch: &mut Scratch,
    client: Client,
    request: &Subscribe<'_>,
) -> Result<(), Violation> {
    Violation::check_properties(request.properties)?;
    let id = request.properties.iter().find_map(|property| match property {
        Property::SubscriptionIdentifier(id) => Some(id),
        _ => None,
    });
    state.sessions[client.session].record_progress(&mut state.cx.journal);
    let (mut reasons, mut system, mut granted) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
    let (mut problem, mut new_feed_bytes) = (None, 0);
    let (mut replays, replay_from) = (Vec::new(), replay::asked_position(request.properties));
    for &(asked, options) in &request.filters {
        let split = replay::split(asked, replay_from);
        let filter = split.as_ref().map_or(asked, |(plain, _)| *plain);
        let queue = QueueId::named(filter.as_str());
        let wants_sys_values = filter.as_str().starts_with("$SYS/")
            && wants_retained(options, state.sessions[client.session].subscriptions().get(queue));
        let checked = split.and_then(|(_, from)| {
            check_filter(&state.cx, &state.sessions[client.session], filter)?;
            let planned = from.map(|from| replay::plan(state, client, filter, from));
            Ok((from, planned.transpose()?.flatten()))
        });
        let outcome = match checked {
            Ok((replay_from, planned)) => {
                let wanted = Wanted { filter, options, id, replay_from };
                let outcome = subscribe(state, client, wanted, &mut new_feed_bytes);
                if let Some((replay, coverage)) = planned.filter(|_| outcome.is_ok()) {
                    replay::start(state, client.session, replay, coverage);
                    replays.push(coverage);
                }
                outcome
            }
            Err(cause) => {
                if problem.replace(cause.clone()).is_none() {
                    let client_id = &state.sessions[client.session].client_id;
                    tracing::warn!(?client_id, cause, "refusing a subscription");
                }
                Err((
                    ReasonCode::TOPIC_FILTER_INVALID,
                    Why { code: "bad_filter", text: cause.into() },
                ))
            }
        };
        let shared = state.router.intern(filter);
        let (reason, event) = match outcome {
            Ok(()) => (ReasonCode::granted(options.qos), Detail::Subscribed(shared, options.qos)),
            Err((reason, why)) => (reason, Detail::Refused(Request::Subscribe(shared), why, 1)),
        };
        events::report(state, client, event);
        granted.extend((!reason.is_error()).then_some(queue));
        state.cx.stats.subscriptions_refused += u64::from(reason.is_error());
        system.extend((wants_sys_values && !reason.is_error()).then_some(queue));
        reasons.push(reason);
    }
    let (granted, rights) = (Vec::from_iter(granted), &state.connections[client.connection].rights);
    let session = &mut state.sessions[client.session];
    session.narrow(&granted, rights, &mut state.router, &mut state.cx.journal);
    if !replays.is_empty() {
        session.record_progress(&mut state.cx.journal);
    }
    let gap = replays.into_iter().find(|coverage| *coverage != Coverage::Whole);
    let problem = problem.or(gap.map(|gap| format!("the replay is incomplete: {gap}")));
    let negotiated = state.connections[client.connection].negotiated;
    let properties = problem
        .map_or(PropertiesBuf::new(), |text| negotiated.explain_problem(&text, reasons.len()));
    let suback =
        SubAck { packet_id: request.packet_id, properties: properties.as_properties(), reasons };
    reply(state, client, &Packet::SubAck(suback));
    for queue in system {
        if state.connections[client.connection].phase == Phase::Open(client.session)
            && let Some(new) = state.sessions[client.session].subscriptions().get(queue).cloned()
        {
            announce::send_sys_values(state, scratch, client, &new);
            if new.filter.as_str() == announce::SESSION_IDENTIFIER {
                announce::announce_assigned_id(state, client, new.options.qos);
            }
        }
    }
    Ok(())
}

/// Checks a filter's depth, and its characters unless an earlier release stored it for the session.
fn check_filter(cx: &Context, session: &Session, filter: Filter<'_>) -> Result<(), String> {
    if cx.settings.is_too_deep(filter.as_str()) {
        return Err(TOO_DEEP.into());
    }
    match check_text(filter.as_str()) {
        Err(character)
            if session.subscriptions().get(QueueId::named(filter.as_str())).is_none() =>
        {
            Err(format!("cannot use the filter: {character}"))
        }
        _ => Ok(()),
    }
}

pub(super) fn handle_unsubscribe(state: &mut State, client: Client, request: &Unsubscribe<'_>) {
    state.sessions[client.session].record_progress(&mut state.cx.journal);
    let reasons =
        request.filters.iter().map(|&filter| unsubscribe(state, client, filter)).collect();
    let unsuback = SubAck { packet_id: request.packet_id, properties: Properties::EMPTY, reasons };
    reply(state, client, &Packet::UnsubAck(unsuback));
}

/// Removes a subscription from the router, and ends its group if it was the last member.
pub(super) fn forget(
    state: &mut State,
    session: SessionId,
    subscription: &Subscription,
    feeds: Option<&[Feed]>,
    is_persistent: bool,
) {
    let was_last = state.router.remove_subscription(subscription, feeds, is_persistent);
    if subscription.is_shared() {
        state.router.members.leave(subscription.queue(), session);
        if was_last {
            state.group_reader().end(&subscription.filter);
        }
    }
}

/// Notes that any messages waiting for the session's subscription to queue `id` are dropped.
pub(super) fn release_backlog(cx: &mut Context, router: &Router, session: &Session, id: QueueId) {
    let checkpoint = session.reader.checkpoint(&cx.journal);
    let mut feeds = session.subscriptions().feeds_of(id);
    if feeds.any(|feed| router.backlog(&feed, checkpoint).is_some()) {
        cx.note_dropped(checkpoint);
    }
}

fn reply(state: &mut State, client: Client, packet: &Packet<'_>) {
    let gate = state.sessions[client.session].gate();
    state.recipient(client).acknowledge(gate, packet);
    // Start reads now, since the next packet may be a message for the new subscription.
    pump(state, client.connection);
}

/// One filter of a SUBSCRIBE, with all that the packet asks for it.
struct Wanted<'a> {
    filter: Filter<'a>,
    options: SubscribeOptions,
    id: Option<NonZeroU32>,
    replay_from: Option<Position>,
}

/// Adds or replaces a subscription for one of a bridge's lanes, which sends no SUBSCRIBE.
/// Returns false if it is refused.
pub(crate) fn subscribe_lane(
    state: &mut State,
    client: Client,
    filter: Filter<'_>,
    options: SubscribeOptions,
) -> bool {
    subscribe(state, client, Wanted { filter, options, id: None, replay_from: None }, &mut 0)
        .is_ok()
}

/// Adds one subscription. `new_feed_bytes` sums the memory of the feeds that this SUBSCRIBE adds.
fn subscribe(
    state: &mut State,
    client: Client,
    Wanted { filter, mut options, id, replay_from }: Wanted<'_>,
    new_feed_bytes: &mut usize,
) -> Result<(), (ReasonCode, Why)> {
    if state.connections[client.connection].negotiated.bridge {
        options.no_local = filter.shared().is_none();
        options.retain_as_published = true;
    }
    let (session, now) = (&state.sessions[client.session], state.cx.journal.next_offset());
    let old = session.subscriptions().get(QueueId::named(filter.as_str())).cloned();
    let login = &state.connections[client.connection].login;
    if old.is_none()
        && session.subscriptions().len() >= state.cx.settings.max_subscriptions
        && !login.is_trusted()
    {
        let (client_id, cause) = (&session.client_id, "the session is at max_subscriptions");
        tracing::warn!(?client_id, cause, "refusing a subscription");
        return Err((ReasonCode::QUOTA_EXCEEDED, Why::new("subscription_limit", cause)));
    }
    // A replay waits in the log at any QoS.
    let paced_at = if replay_from.is_some() { QoS::AtLeastOnce } else { options.qos };
    let gets_feeds = paced_at > QoS::AtMostOnce
        && filter.shared().is_none()
        && old.as_ref().is_none_or(|old| !old.is_paced());
    let scopes =
        gets_feeds.then(|| state.connections[client.connection].rights.narrow(&filter.to_buf()));
    let feed_bytes: usize = scopes.iter().flatten().flatten().map(scope_memory_bytes).sum();
    if old.is_none() || feed_bytes > 0 {
        // A session takes half of what is free at most, so that others can still subscribe.
        let own_bytes =
            session.subscriptions().memory_bytes() + subscription_memory_bytes(filter.as_str());
        if own_bytes + 2 * (*new_feed_bytes + feed_bytes) > state.free_memory_bytes()
            && !login.is_trusted()
        {
            room::report_no_memory(&mut state.cx, "a subscription");
            return Err((ReasonCode::QUOTA_EXCEEDED, Violation::NoMemory.why()));
        }
        let is_recorded = session.is_persistent() || filter.shared().is_some();
        if is_recorded
            && !state.cx.capacity.admit(&state.cx.journal, filter.as_str().len() + feed_bytes)
        {
            return Err((ReasonCode::QUOTA_EXCEEDED, Violation::StorageFull.why()));
        }
        *new_feed_bytes += feed_bytes;
    }

    let raises_from = login.raises_from().filter(|_| {
        session.is_persistent() && filter.shared().is_none() && options.qos > QoS::AtMostOnce
    });
    let purpose = match replay_from {
        Some(position) => Purpose::Replay(position.into()),
        None => raises_from.map_or(Purpose::Plain, Purpose::Bridge),
    };
    let new = Subscription {
        filter: state.router.intern(filter),
        options,
        id,
        purpose,
        span: Subscription::span(old.as_ref(), paced_at, session.reader.is_live(), now),
        // The history has the retained messages in their places.
        retained: retained_cursor(&state.cx, &state.retained, filter, options, old.as_ref())
            .filter(|_| replay_from.is_none()),
    };

    // Add before removing, so that replacing a subscription never ends its route.
    let is_persistent = session.is_persistent();
    let feeds = session.subscriptions().narrowing(new.queue()).map(Vec::from);
    let group_rights =
        new.is_shared().then(|| state.rules.rights(&session.owner, &session.client_id));
    state.router.add_subscription(&new, feeds.as_deref(), is_persistent, Offset::ZERO);
    if let Some(old) = &old {
        state.router.detach(client.connection, old);
        forget(state, client.session, old, feeds.as_deref(), is_persistent);
    }
    state.router.attach(client.connection, client.session, &new);
    if let Some(rights) = group_rights {
        state.router.members.join(new.queue(), client.session, rights);
        state.groups.open(&mut state.cx.journal, &new.filter, now);
    }
    if let Some(cursor) = &new.retained {
        state.connections[client.connection].defer_behind(cursor.as_of);
    }
    state.sessions[client.session].change(&mut state.cx.journal, SessionChange::Subscribed(new));
    Ok(())
}

/// A cursor over the retained messages to send a subscription, if there may be any.
fn retained_cursor(
    cx: &Context,
    retained: &Retained,
    filter: Filter<'_>,
    options: SubscribeOptions,
    old: Option<&Subscription>,
) -> Option<Box<RetainedCursor>> {
    if filter.shared().is_some() {
        return None;
    }
    if !wants_retained(options, old) {
        return old?.retained.clone();
    }
    let cursor = RetainedCursor { as_of: cx.journal.next_offset(), after: None };
    let first = retained.step(filter, &cursor, 1, cx.clock.now());
    first.resume_after.is_some().then(|| Box::new(cursor))
}

/// Whether a subscription is sent the retained messages [MQTT-3.8.4-3] [MQTT5-3.3.1-9]
/// [MQTT5-3.3.1-10] [MQTT5-3.3.1-11].
fn wants_retained(options: SubscribeOptions, old: Option<&Subscription>) -> bool {
    match options.retain_handling {
        RetainHandling::Always => true,
        RetainHandling::IfNew => old.is_none(),
        RetainHandling::Never => false,
    }
}

/// Removes a subscription and drops its backlog. Deliveries in flight continue [MQTT-3.10.4-3].
pub(crate) fn unsubscribe(state: &mut State, client: Client, filter: Filter<'_>) -> ReasonCode {
    let session = &state.sessions[client.session];
    let plain = replay::split(filter, None).map_or(filter, |(plain, _)| plain);
    // An earlier release may have stored a filter that starts with `$replay/` as it stands.
    let is_stored = session.subscriptions().get(QueueId::named(filter.as_str())).is_some();
    let queue = QueueId::named(if is_stored { filter } else { plain }.as_str());
    let Some(old) = session.subscriptions().get(queue).cloned() else {
        return ReasonCode::NO_SUBSCRIPTION_EXISTED;
    };
    let (feeds, is_persistent) =
        (session.subscriptions().narrowing(queue).map(Vec::from), session.is_persistent());
    release_backlog(&mut state.cx, &state.router, session, queue);
    state.sessions[client.session]
        .change(&mut state.cx.journal, SessionChange::Unsubscribed(queue));
    state.router.detach(client.connection, &old);
    forget(state, client.session, &old, feeds.as_deref(), is_persistent);
    if is_persistent {
        state.cx.note_state_shrunk();
    }
    // The group's next message may have been held for this member alone.
    state.group_reader().pump(queue);
    events::report(state, client, Detail::Unsubscribed(old.filter));
    ReasonCode::SUCCESS
}
