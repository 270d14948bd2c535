//! Which messages each of a bridge's lanes takes.

use std::time::Duration;

use mqtt_codec::{FilterBuf, QoS, RetainHandling, SubscribeOptions};
use segment_store::QueueId;

use super::queues::{QueueError, Queues};
use crate::access::{ClientKey, Owner, Scope};
use crate::delivery::{Client, bridge_client_id};
use crate::mqtt::{self, State};

/// What one lane takes from this broker, for [`Queues::set_intakes`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[expect(clippy::exhaustive_structs, reason = "callers write it as a literal")]
pub struct Intake {
    /// The lane's name for [`Queues::bridge`].
    pub name: String,
    /// Its filters, each less those of more urgent lanes.
    pub scopes: Vec<Scope>,
    /// The QoS that it gets every message at, 1 or 2.
    pub qos: QoS,
    /// If set, only the newest message of each topic waits, and is sent at most this often.
    pub latest_only: Option<Duration>,
    /// Whether its bridge has other lanes.
    pub has_siblings: bool,
}

impl Queues<'_> {
    /// Changes the subscriptions of connected lanes, all at one offset. What waits for a lane stays
    /// in it, even under a filter that it no longer has.
    ///
    /// Call this for each new connection of a lane, before its window opens.
    pub fn set_intakes(&mut self, intakes: &[Intake]) -> Result<(), QueueError> {
        let state = &mut *self.state;
        let clients = intakes.iter().map(|intake| connected(state, &intake.name));
        let clients = clients.collect::<Option<Vec<_>>>().ok_or(QueueError::NoBridgeSession)?;
        // Only subscribing can fail, so no lane gives up a topic until all have subscribed.
        for (intake, client) in intakes.iter().zip(&clients) {
            subscribe(state, *client, intake)?;
        }
        intakes.iter().zip(clients).for_each(|(intake, client)| narrow(state, client, intake));
        Ok(())
    }
}

fn connected(state: &State, name: &str) -> Option<Client> {
    let key = ClientKey { client_id: bridge_client_id(name).into(), owner: Owner::Bridge };
    let session = state.sessions.find(&key)?;
    Some(Client { connection: state.sessions[session].connection?, session })
}

/// The lane's scopes, and one for the topic on which it gets replayed dead letters.
fn scopes(intake: &Intake) -> Vec<Scope> {
    let replays =
        bridge_client_id(&intake.name).parse().ok().map(|own| Scope::new(own, Vec::new()));
    intake.scopes.iter().cloned().chain(replays).collect()
}

fn filters(state: &State, client: Client) -> Vec<FilterBuf> {
    let subscriptions = state.sessions[client.session].subscriptions().iter();
    subscriptions.map(|(_, subscription)| subscription.filter.clone()).collect()
}

fn subscribe(state: &mut State, client: Client, intake: &Intake) -> Result<(), QueueError> {
    // Progress goes first, or replay would apply the new subscriptions to delivered messages.
    state.sessions[client.session].record_progress(&mut state.cx.journal);
    let (qos, retain_handling) = (intake.qos, RetainHandling::IfNew);
    let options =
        SubscribeOptions { qos, no_local: true, retain_as_published: true, retain_handling };
    let mut all = filters(state, client);
    let new = scopes(intake).into_iter().map(|scope| scope.filter);
    all.extend(Vec::from_iter(new.filter(|filter| !all.contains(filter))));
    for filter in all {
        if !mqtt::subscribe_lane(state, client, filter.as_filter(), options) {
            return Err(QueueError::Full);
        }
    }
    Ok(())
}

fn narrow(state: &mut State, client: Client, intake: &Intake) {
    let scopes = scopes(intake);
    for filter in filters(state, client) {
        let (queue, session) =
            (QueueId::named(filter.as_str()), &mut state.sessions[client.session]);
        let scope = scopes.iter().find(|scope| scope.filter == filter);
        if !session.set_scope(queue, scope, &mut state.router, &mut state.cx.journal) {
            mqtt::unsubscribe(state, client, filter.as_filter());
        }
    }
    let lane = state.sessions[client.session].lane.get_or_insert_default();
    (lane.scopes, lane.has_siblings) = (scopes, intake.has_siblings);
    (lane.opened_at, lane.latest.min_interval) =
        (state.cx.journal.next_offset(), intake.latest_only);
    mqtt::pump(state, client.connection);
}
