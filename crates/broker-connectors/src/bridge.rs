//! Store-and-forward links to other brokers.
//!
//! A bridge splices two MQTT connections: one to the core, in a persistent session, and one to the
//! far end. Packet ids and acknowledgements pass through. So the backlog on disk, the gates, resends
//! and exactly-once are the core's, the same as for any client.

mod far;
mod mapping;
mod near;
mod settings;
mod splice;
mod status;
mod task;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use broker_core::dispatch::{Letters, bridge_client_id};
use broker_runtime::Error;
use broker_runtime::engine::Engine;
use broker_runtime::shutdown::{Shutdown, Work};
use parking_lot::Mutex;

pub use self::mapping::{check_prefix, filter};
pub use self::settings::without_query;
#[doc(inline)]
pub use broker_core::admin::Backlog;
pub use mqtt_codec::Version;

pub use self::settings::{Bridge, BridgeProtocol};
use self::status::Gauge;
pub use self::status::{BridgeState, BridgeStatus};
use self::task::Task;

/// A bridge ends within one wait for its far end, which is far shorter.
const STOP_PATIENCE: Duration = Duration::from_secs(5);

/// The bridges that are running, by name.
#[derive(Clone, Default)]
pub(crate) struct Bridges(Arc<Mutex<BTreeMap<String, Running>>>);

#[derive(Clone)]
struct Running {
    gauge: Gauge,
    shutdown: Shutdown,
}

impl Bridges {
    /// Returns once the bridge's subscriptions are durable. It connects in the background.
    pub(crate) fn start(&self, engine: &Engine, bridge: &Bridge, work: Work) -> Result<(), Error> {
        let invalid = |reason| Error::invalid_bridge(&bridge.name, reason);
        let plan = bridge.plan().map_err(invalid)?;
        let running = Running { gauge: Gauge::new(&plan.options), shutdown: Shutdown::default() };
        let Running { gauge, shutdown } = running.clone();
        if self.0.lock().entry(bridge.name.clone()).or_insert(running).gauge != gauge {
            return Err(invalid("a bridge of that name is already running".into()));
        }
        let task = Task::new(engine.clone(), plan, gauge);
        let near = pollster::block_on(task.open_near());
        let near = near.inspect_err(|_| drop(self.0.lock().remove(&bridge.name)))?;
        let own = shutdown.work();
        engine.spawn(async move {
            let ending =
                async { tokio::select!(() = work.ending() => {}, () = own.ending() => {}) };
            task.run(near, ending).await;
        });
        Ok(())
    }

    /// Returns once the bridge has ended. Its session goes on collecting messages.
    pub(crate) fn stop(&self, name: &str) {
        let running = self.0.lock().remove(name);
        if let Some(running) = running {
            running.shutdown.finish(STOP_PATIENCE);
        }
    }

    /// By name, with those of earlier runs that have left a session or dead letters.
    pub(crate) fn statuses(&self, engine: &Engine) -> Result<Vec<BridgeStatus>, Error> {
        let (now, running) = (Instant::now(), self.0.lock().clone());
        engine.core(|core| {
            let statuses = core.queues(now).bridges().into_iter().filter_map(|name| {
                let client_id = bridge_client_id(&name);
                let backlog =
                    core.admin(now).session(client_id.as_str()).map(|session| session.backlog);
                let dead_letters = core.queues(now).count_letters(Letters::Dispatcher(&client_id));
                let status = match running.get(&name) {
                    Some(running) => running.gauge.read(now),
                    None if backlog.is_some() || dead_letters > 0 => BridgeStatus::default(),
                    None => return None,
                };
                Some(BridgeStatus {
                    name,
                    backlog: backlog.unwrap_or_default(),
                    dead_letters,
                    ..status
                })
            });
            statuses.collect()
        })
    }

    pub(crate) fn warn_of_removed(&self, engine: &Engine) -> Result<(), Error> {
        let mut names = engine.queues(|queues| queues.bridges())?;
        names.retain(|name| !self.0.lock().contains_key(name));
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
