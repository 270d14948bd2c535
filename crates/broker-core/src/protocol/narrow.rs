//! Narrowing subscriptions to what their clients may read, so that the log keeps nothing else for them.

use mqtt_codec::FilterBuf;
use segment_store::{Offset, QueueId};

use crate::access::{Rights, Scope};
use crate::session::{Feed, FeedView, SessionChange, SessionId};
use crate::state::State;

/// Brings every session's subscriptions in line with the rules in force. It cannot be spread over
/// time, since a message that came in between would not be kept for a client that may now read it.
#[cold]
pub(super) fn apply_rules(state: &mut State) {
    state.rules.are_applied = true;
    state.sessions.ids().into_iter().for_each(|id| apply_to_session(state, id));
}

/// Brings one session's subscriptions, and its standing in its groups, in line with its rights.
pub(super) fn apply_to_session(state: &mut State, id: SessionId) {
    let session = &state.sessions[id];
    let subscriptions = session.subscriptions();
    for group in subscriptions.groups() {
        state.router.members.join(
            group,
            id,
            state.rules.rights(&session.owner, &session.client_id),
        );
    }
    let queues = match state.rules.authorizer {
        Some(_) => Vec::from_iter(subscriptions.iter().map(|(queue, _)| queue)),
        None => Vec::from_iter(subscriptions.narrowed().map(|(queue, _)| queue)),
    };
    apply_to(state, id, &queues);
}

/// Forgets the closed feeds of a session that has caught up.
#[inline]
pub(super) fn forget_drained(state: &mut State, id: SessionId) {
    let closing = Vec::from_iter(state.sessions[id].subscriptions().closing());
    apply_to(state, id, &closing);
}

/// Narrows or widens a session's subscriptions to `queues`.
pub(super) fn apply_to(state: &mut State, id: SessionId, queues: &[QueueId]) {
    if queues.is_empty() {
        return;
    }
    let session = &state.sessions[id];
    let absent_rights;
    let rights = match session.connection {
        Some(connection) => &state.connections[connection].rights,
        None => {
            absent_rights = state.rules.rights(&session.owner, &session.client_id);
            &absent_rights
        }
    };
    let changes = Vec::from_iter(queues.iter().filter_map(|queue| plan(state, id, *queue, rights)));
    if changes.is_empty() {
        return;
    }
    let State { sessions, journal, router, connections, .. } = state;
    let session = &mut sessions[id];
    // Replay must not judge by the new feeds a message that was delivered through the old ones.
    session.record_progress(journal);
    for (queue, feeds) in changes {
        let (subscriptions, is_persistent) = (session.subscriptions(), session.is_persistent());
        let subscription = subscriptions.get(queue).expect("it was there for the plan");
        router.add_subscription(subscription, feeds.as_deref(), is_persistent, Offset::ZERO);
        router.remove_subscription(subscription, subscriptions.narrowing(queue), is_persistent);
        session.change(journal, SessionChange::Narrowed(queue, feeds));
    }
    if let Some(connection) = session.connection {
        connections[connection].frontier = None;
    }
}

/// The feeds that the subscription to `queue` should have, if they are not those that it has.
fn plan(
    state: &State,
    id: SessionId,
    queue: QueueId,
    rights: &Rights,
) -> Option<(QueueId, Option<Vec<Feed>>)> {
    let session = &state.sessions[id];
    let subscription = session.subscriptions().get(queue).filter(|found| !found.is_shared())?;
    // Nothing waits in the log for a subscription that is not paced.
    let scopes = subscription.is_paced().then(|| rights.narrow(&subscription.filter)).flatten();
    let current = session.subscriptions().narrowing(queue);
    if scopes.is_none() && current.is_none() {
        return None;
    }
    let (now, checkpoint) =
        (state.journal.next_offset(), session.position.checkpoint(&state.journal));
    let mut feeds = open_feeds(&subscription.filter, scopes, now);
    let open_count = feeds.len();
    let whole = [Feed::new(&subscription.filter, None, Offset::ZERO)];
    for old in current.unwrap_or(&whole) {
        let has_backlog =
            state.router.backlog(&FeedView::of(subscription, old), checkpoint).is_some();
        match feeds[..open_count].binary_search_by(|feed| feed.scope.cmp(&old.scope)) {
            Ok(index) if old.is_open() || has_backlog => feeds[index].span.start = old.span.start,
            Err(_) if has_backlog => {
                feeds.push(Feed { span: old.span.start..old.span.end.min(now), ..old.clone() });
            }
            _ => {}
        }
    }
    let is_whole = matches!(&feeds[..], [only] if only.scope.is_none() && only.is_open());
    let feeds = (!is_whole).then_some(feeds);
    (feeds.as_deref() != current).then_some((queue, feeds))
}

/// A feed for each of `scopes`, in their order, or with none the feed of the whole filter.
fn open_feeds(filter: &FilterBuf, scopes: Option<Vec<Scope>>, start: Offset) -> Vec<Feed> {
    match scopes {
        Some(scopes) => {
            scopes.into_iter().map(|scope| Feed::new(filter, Some(scope), start)).collect()
        }
        None => vec![Feed::new(filter, None, start)],
    }
}
