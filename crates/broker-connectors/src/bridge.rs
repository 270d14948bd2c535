//! Store-and-forward links to other brokers.
//!
//! Each of a bridge's *lanes* forwards between two MQTT connections: a local one to the core (this
//! broker's state machine), in a persistent session, and one to the remote broker. Packet ids and
//! acknowledgements pass through, so the core provides the backlog, resends and exactly-once as for
//! any client. To another Holdfast, the lanes' connections share one *trunk*.

mod budget;
mod engine_io;
mod forwarder;
mod lane;
mod links;
mod local;
mod mapping;
mod meter;
mod monitor;
mod pacer;
mod passage;
mod plan;
mod remote;
mod remote_session;
mod report;
mod secrets;
mod settings;
mod shared;
mod status;
mod system;
mod task;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use broker_core::dispatch::{bridge_client_id, lane_id};
use broker_runtime::Error;
use broker_runtime::engine::Engine;
use broker_runtime::shutdown::NamedTasks;
use parking_lot::Mutex;

pub use self::mapping::{check_prefix, filter};
#[doc(inline)]
pub use broker_core::admin::Backlog;
pub use mqtt_codec::Version;

use self::monitor::{Monitor, read_removed};
pub use self::report::{LaneReport, Report, Site};
pub use self::secrets::without_query;
pub use self::settings::{Bridge, BridgeProtocol, Budget, Lane, Link, Period};
pub use self::status::{BridgeState, BridgeStatus, BudgetStatus, LaneStatus, LinkStatus};

/// How long a removal waits for the bridge's task, which normally ends far sooner.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// The bridges that are running, by name.
type Running = Mutex<BTreeMap<String, Arc<Monitor>>>;

pub(crate) struct Bridges {
    pub(crate) tasks: NamedTasks,
    running: Arc<Running>,
}

impl Bridges {
    pub(crate) fn new(engine: &Engine) -> Self {
        let running = Arc::<Running>::default();
        let publishing = system::keep_publishing(engine.clone(), Arc::downgrade(&running));
        engine.spawn(async { drop(publishing.await) });
        Self { tasks: NamedTasks::default(), running }
    }

    /// Returns once the bridge's subscriptions are durable. It connects in the background.
    pub(crate) fn start(&self, engine: &Engine, bridge: &Bridge) -> Result<(), Error> {
        let taken = || {
            Error::invalid_bridge(&bridge.name, "a bridge of that name is already running".into())
        };
        let work = self.tasks.work(&bridge.name).ok_or_else(taken)?;
        let monitor = task::start(engine, bridge, work)?;
        self.running.lock().insert(bridge.name.clone(), monitor);
        Ok(())
    }

    /// Returns once the bridge has ended. Its sessions go on collecting messages.
    pub(crate) fn stop(&self, name: &str) {
        self.running.lock().remove(name);
        self.tasks.finish(name, STOP_TIMEOUT);
    }

    /// Sorted by name. Includes removed bridges that have left a session or dead letters.
    pub(crate) fn statuses(&self, engine: &Engine) -> Result<Vec<BridgeStatus>, Error> {
        let (running, mut statuses) = (self.running.lock().clone(), Vec::new());
        for name in engine.queues(|queues| queues.bridges())? {
            statuses.push(match running.get(&name) {
                Some(monitor) => monitor.read()?,
                None => read_removed(engine, name)?,
            });
        }
        statuses.retain(|status| !status.lanes.is_empty() || status.dead_letters > 0);
        Ok(statuses)
    }

    pub(crate) fn sites(engine: &Engine) -> Result<Vec<Site>, Error> {
        report::sites(engine)
    }

    pub(crate) fn warn_of_removed(&self, engine: &Engine) -> Result<(), Error> {
        let mut names = engine.queues(|queues| queues.bridges())?;
        names.retain(|name| !self.running.lock().contains_key(name));
        for name in names {
            for lane in read_removed(engine, name.clone())?.lanes {
                tracing::warn!(
                    bridge = ?name,
                    session = ?bridge_client_id(&lane_id(&name, &lane.name)),
                    "this bridge is not configured, and its backlog is kept and goes on growing; \
                     configure it again, or drop its session",
                );
            }
        }
        Ok(())
    }
}
