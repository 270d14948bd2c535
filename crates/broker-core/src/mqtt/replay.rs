//! Subscriptions that ask for the past: `$replay/POSITION/FILTER`, or the user property
//! `replay-from` beside a plain filter.
//!
//! Either is a subscription to the plain filter. What is older than the subscription comes from the
//! histories, and the rest from its own queues, so the two meet with no gap and no repeat.

use mqtt_codec::{Filter, Properties, Property};
use segment_store::QueueId;

use super::State;
use crate::access::Login;
use crate::delivery::Client;
use crate::history::Coverage;
use crate::ids::SessionId;
use crate::log::{Replay, Topics};
use crate::position::{Position, PositionError};
use crate::subscription::Purpose;

const PREFIX: &str = "$replay/";
const PROPERTY: &str = "replay-from";

/// The most replays that one session may have under way.
const MAX_REPLAYS: usize = 64;

/// The plain filter of a SUBSCRIBE's `filter`, and the position that it is to be replayed from.
pub(super) fn split<'a>(
    filter: Filter<'a>,
    asked: Option<Result<Position, PositionError>>,
) -> Result<(Filter<'a>, Option<Position>), String> {
    let unshared = filter.shared().map_or(filter, |(_, inner)| inner);
    let (plain, position) = match unshared.as_str().strip_prefix(PREFIX) {
        Some(rest) => {
            let parts =
                rest.split_once('/').map(|(position, plain)| (position, Filter::new(plain)));
            let Some((position, Ok(plain))) = parts else {
                return Err("a replay is written $replay/POSITION/FILTER".into());
            };
            (plain, position.parse())
        }
        None => match asked {
            Some(position) => (filter, position),
            None => return Ok((filter, None)),
        },
    };
    if filter.shared().or(plain.shared()).is_some() {
        return Err("a shared subscription cannot ask for a replay; rewind its group".into());
    }
    let position = position.map_err(|cause| format!("cannot replay: {cause}"))?;
    Ok((plain, Some(position)))
}

/// The position that a SUBSCRIBE's properties ask for, for all its plain filters.
pub(super) fn asked_position(
    properties: Properties<'_>,
) -> Option<Result<Position, PositionError>> {
    properties.iter().find_map(|property| match property {
        Property::UserProperty(PROPERTY, position) => Some(position.parse()),
        _ => None,
    })
}

/// The replay that a subscription starts, and how much of it is kept. A client that subscribes
/// again from the same position, as most do on each connection, starts none.
pub(super) fn plan(
    state: &State,
    client: Client,
    filter: Filter<'_>,
    position: Position,
) -> Result<Option<(Replay, Coverage)>, String> {
    let (session, queue) = (&state.sessions[client.session], QueueId::named(filter.as_str()));
    let (replays, now) = (session.reader.replays(), state.cx.journal.next_offset());
    let earlier = replays.iter().find(|replay| replay.subscription == Some(queue));
    let end = match session.subscriptions().get(queue).map(|old| (&old.purpose, old)) {
        Some((Purpose::Replay(from), _)) if **from == position => return Ok(None),
        // Its backlog has all that the histories have, so the replay ends where that begins.
        Some((Purpose::Replay(_), old)) => {
            old.span.start.max(session.unsent_from(&state.cx.journal))
        }
        _ => now,
    };
    if matches!(state.connections[client.connection].login, Login::Bridge(_)) {
        return Err("a bridge cannot ask its own broker for a replay; rewind it".into());
    }
    if earlier.is_none() && replays.len() >= MAX_REPLAYS {
        return Err(format!("the session has {MAX_REPLAYS} replays under way already"));
    }
    match state.cx.plan_replay(Some(&Topics::of([filter.to_buf()])), position, end) {
        (_, nothing @ Coverage::Nothing) => Err(format!("cannot replay: {nothing}")),
        (replay, coverage) => Ok(Some((Replay { subscription: Some(queue), ..replay }, coverage))),
    }
}

/// Starts a replay, and reports it if it reaches past what is kept.
pub(crate) fn start(state: &mut State, session: SessionId, replay: Replay, coverage: Coverage) {
    let session = &mut state.sessions[session];
    if let Some(connection) = session.connection {
        state.connections[connection].defer_behind(replay.range.end);
    }
    session.reader.start_replay(replay, &state.cx.journal);
    if coverage != Coverage::Whole {
        let address = session.connection.and_then(|id| state.connections[id].peer);
        state.cx.report_history_gap(session.subject(address), coverage);
    }
}
