//! Starts a bridge: its lanes' sessions, and one task that runs its lanes and chooses its links.

use std::sync::Arc;

use broker_core::dispatch::{DEFAULT_LANE, lane_id};
use broker_runtime::Error;
use broker_runtime::engine::Engine;
use broker_runtime::shutdown::Work;
use futures_util::future::join_all;
use tokio::sync::mpsc;
use tracing::{Instrument, error_span};

use super::budget::Ledger;
use super::forwarder::{RunState, Siblings};
use super::lane::LaneTask;
use super::links::Links;
use super::local::Local;
use super::monitor::Monitor;
use super::remote::{Caller, Dialer};
use super::{Bridge, Lane};
use crate::dispatcher::random_seed;

/// Returns once the lanes' subscriptions are durable. The bridge connects in the background.
pub(super) fn start(engine: &Engine, bridge: &Bridge, work: Work) -> Result<Arc<Monitor>, Error> {
    let (earlier_id, usage) = engine.queues(|queues| {
        let own = queues.bridge(&bridge.name);
        (own.remote_session().client_id, own.usage())
    })?;
    let planned = bridge.plan(&removed_lanes(engine, bridge)?);
    let (plans, links) = planned.map_err(|reason| Error::invalid_bridge(&bridge.name, reason))?;
    let known_id = bridge.client_id.clone().or(Some(earlier_id).filter(|id| !id.is_empty()));
    let has_new_id = known_id.is_none();
    let client_id = known_id.unwrap_or_else(|| format!("bridge{:016x}", random_seed()));
    let lanes = Vec::from_iter(plans.into_iter().map(|plan| {
        let client_id = lane_id(&client_id, &plan.lane.name);
        Arc::new(Caller::new(plan, client_id))
    }));
    let locals = pollster::block_on(Local::open_all(engine, &lanes))?;

    let ledger = Arc::new(Ledger::new(engine, bridge, &links, &usage));
    let dialers = links.into_iter().enumerate();
    let dialers = dialers
        .map(|(index, link)| Arc::new(Dialer::new(link, index, ledger.clone(), engine.settings())));
    let monitor = Arc::new(Monitor::new(engine, &bridge.name, lanes.clone(), dialers.collect()));
    let (senders, receivers): (Vec<_>, Vec<_>) =
        lanes.iter().map(|_| mpsc::unbounded_channel()).unzip();
    let (links, siblings) =
        (Links::new(bridge, monitor.clone(), senders), Arc::<Siblings>::default());
    let tasks = Vec::from_iter(lanes.into_iter().zip(receivers).map(|(lane, passages)| {
        let name = Some(lane.plan.lane.name.clone()).filter(|name| name != DEFAULT_LANE);
        let run = RunState::new(has_new_id, siblings.clone());
        (name, LaneTask::new(monitor.clone(), lane, passages, run))
    }));
    let span = error_span!("bridge", name = bridge.name);
    let running = async move {
        // They are polled in the order of urgency.
        let lanes = join_all(tasks.into_iter().zip(locals).map(|((name, task), local)| {
            let span = name.map_or_else(tracing::Span::none, |name| error_span!("lane", name));
            task.run(local, &work).instrument(span)
        }));
        tokio::select! {
            biased;
            _ = lanes => {}
            () = links.run() => {}
        }
        ledger.close();
    };
    engine.spawn(running.instrument(span));
    Ok(monitor)
}

/// The lanes that have left the settings and still have a session, as they last ran.
fn removed_lanes(engine: &Engine, bridge: &Bridge) -> Result<Vec<Lane>, Error> {
    engine.queues(|queues| {
        let mut names = queues.bridge(&bridge.name).lanes();
        names.retain(|name| bridge.lanes.iter().all(|lane| lane.name != *name));
        Vec::from_iter(names.into_iter().map(|name| {
            let key = lane_id(&bridge.name, &name);
            let session = queues.bridge(&key);
            let mut prefixes = session.prefixes();
            let (local_prefix, remote_prefix) = (prefixes.local.pop(), prefixes.remote.pop());
            Lane { local_prefix, remote_prefix, qos: session.qos(), ..Lane::new(name) }
        }))
    })
}
