//! Enforcing clients' rights, and changing the rules while clients are connected.

use std::sync::Arc;

use mqtt_codec::Topic;

use super::{Cause, State, close, events, pump};
use crate::access::{Authorizer, Login, Refusal};
use crate::connection::{Connection, Phase};
use crate::context::Context;
use crate::delivery::{Client, Session};
use crate::event::Why;

pub(crate) fn set_authorizer(state: &mut State, authorizer: Option<Arc<dyn Authorizer>>) {
    state.rules.authorizer = authorizer;
    let ids = state.connections.ids();
    for &id in &ids {
        if let Phase::Open(session) = state.connections[id].phase {
            let session = &state.sessions[session];
            state.connections[id].rights = state.rules.rights(&session.owner, &session.client_id);
        }
    }
    apply_rules(state);
    // A shared group may have been waiting for a member that may read its next message.
    ids.into_iter().for_each(|id| pump(state, id));
}

pub(crate) fn disconnect_logins(
    state: &mut State,
    mut is_revoked: impl FnMut(&Login) -> bool,
) -> usize {
    let mut count = 0;
    for id in state.connections.ids() {
        let connection = &mut state.connections[id];
        match connection.phase {
            Phase::AwaitingConnect if is_revoked(&connection.login) => {
                connection.login = Login::Refused(Refusal::NotAuthorized);
            }
            Phase::Open(_) if is_revoked(&connection.login) => close(state, id, Cause::Revoked),
            _ => continue,
        }
        count += 1;
    }
    count
}

/// Whether `client` may publish to `topic`. If not, counts and logs the publish as forbidden.
#[inline]
pub(super) fn check_publish(state: &mut State, client: Client, topic: Topic<'_>) -> bool {
    let is_allowed = state.connections[client.connection].rights.may_publish(topic);
    if !is_allowed {
        let State { cx, connections, sessions, .. } = state;
        let connection = &mut connections[client.connection];
        report_forbidden(cx, connection, &sessions[client.session], topic.as_str());
        events::report_refused_publish(state, client, topic, Why::FORBIDDEN);
    }
    is_allowed
}

#[cold]
fn report_forbidden(cx: &mut Context, connection: &mut Connection, session: &Session, topic: &str) {
    cx.stats.publishes_forbidden += 1;
    let (client_id, user) = (&session.client_id, session.user().map(tracing::field::debug));
    if std::mem::replace(&mut connection.has_logged_forbidden, true) {
        tracing::debug!(?client_id, user, ?topic, "the ACL forbids a publish");
    } else {
        tracing::warn!(?client_id, user, ?topic, "the ACL forbids a publish");
    }
}

/// Narrows every session's subscriptions to the current rules, all at once. Otherwise a message
/// that came meanwhile would not be stored for a client that may now read it.
#[cold]
pub(super) fn apply_rules(state: &mut State) {
    state.rules.are_applied = true;
    for id in state.sessions.ids() {
        state.sessions[id].apply_rules(id, &state.rules, &mut state.router, &mut state.cx.journal);
    }
}
