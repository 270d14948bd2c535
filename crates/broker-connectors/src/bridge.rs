//! Store-and-forward links to other brokers.
//!
//! A bridge forwards between two MQTT connections: a local one to the core (this broker's state
//! machine), in a persistent session, and one to the remote broker. Packet ids and acknowledgements
//! pass through, so the core provides the backlog, resends and exactly-once as for any client.

mod engine_io;
mod forwarder;
mod local;
mod mapping;
mod remote;
mod remote_session;
mod settings;
mod status;
mod task;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use broker_core::dispatch::{Letters, bridge_client_id};
use broker_runtime::Error;
use broker_runtime::engine::Engine;
use broker_runtime::shutdown::NamedTasks;
use parking_lot::Mutex;

pub use self::mapping::{check_prefix, filter};
#[doc(inline)]
pub use broker_core::admin::Backlog;
pub use mqtt_codec::Version;

use self::local::Local;
pub use self::settings::{Bridge, BridgeProtocol, without_query};
use self::status::SharedStatus;
pub use self::status::{BridgeState, BridgeStatus};
use self::task::Task;

/// How long a removal waits for the bridge's task, which normally ends far sooner.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Bridges {
    pub(crate) tasks: NamedTasks,
    statuses: Mutex<BTreeMap<String, SharedStatus>>,
}

impl Bridges {
    /// Returns once the bridge's subscriptions are durable. It connects in the background.
    pub(crate) fn start(&self, engine: &Engine, bridge: &Bridge) -> Result<(), Error> {
        let invalid = |reason| Error::invalid_bridge(&bridge.name, reason);
        let plan = bridge.plan().map_err(invalid)?;
        let taken = || invalid("a bridge of that name is already running".into());
        let work = self.tasks.work(&bridge.name).ok_or_else(taken)?;
        let status = SharedStatus::new(&plan.options);
        self.statuses.lock().insert(bridge.name.clone(), status.clone());
        let local = pollster::block_on(Local::open(engine, &plan));
        let local = local.inspect_err(|_| drop(self.statuses.lock().remove(&bridge.name)))?;
        let task = Task::new(engine.clone(), plan, status);
        engine.spawn(async move { task.run(local, work.ending()).await });
        Ok(())
    }

    /// Returns once the bridge has ended. Its session goes on collecting messages.
    pub(crate) fn stop(&self, name: &str) {
        self.statuses.lock().remove(name);
        self.tasks.finish(name, STOP_TIMEOUT);
    }

    /// Sorted by name. Includes removed bridges that have left a session or dead letters.
    pub(crate) fn statuses(&self, engine: &Engine) -> Result<Vec<BridgeStatus>, Error> {
        let (now, running) = (Instant::now(), self.statuses.lock().clone());
        engine.core(|core| {
            let statuses = core.queues(now).bridges().into_iter().filter_map(|name| {
                let client_id = bridge_client_id(&name);
                let backlog =
                    core.admin(now).session(client_id.as_str()).map(|session| session.backlog);
                let dead_letters = core.queues(now).count_letters(Letters::Dispatcher(&client_id));
                let status = match running.get(&name) {
                    Some(status) => status.read(now),
                    None if backlog.is_some() || dead_letters > 0 => BridgeStatus::default(),
                    None => return None,
                };
                let backlog = backlog.unwrap_or_default();
                Some(BridgeStatus { name, backlog, dead_letters, ..status })
            });
            statuses.collect()
        })
    }

    pub(crate) fn warn_of_removed(&self, engine: &Engine) -> Result<(), Error> {
        let mut names = engine.queues(|queues| queues.bridges())?;
        names.retain(|name| !self.statuses.lock().contains_key(name));
        for name in names {
            if engine.queues(|queues| queues.bridge(&name).exists())? {
                tracing::warn!(
                    bridge = ?name,
                    session = ?bridge_client_id(&name),
                    "this bridge is not configured, and its backlog is kept and goes on growing; \
                     configure it again, or drop its session",
                );
            }
        }
        Ok(())
    }
}
