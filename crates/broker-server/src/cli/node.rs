//! Runs the process as a node of a cluster: its ports all the time, and an engine while it leads.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use broker_cluster::{LeaderEpoch, Term};
use broker_connectors::Connectors;
use broker_core::{PersistenceError, Settings};
use broker_runtime::Error;
use broker_runtime::engine::{Engine, Leadership, Threads};
use broker_runtime::listener::{Frontend, Reserved};
use broker_runtime::workers::Workers;
use tokio::runtime::Runtime;
use tracing::{error, warn};

use super::Options;
use super::reload::{RunningConnectors, check_dead_letter_folders};
use super::serve::{self, Signals};
use crate::cluster::{ClusterSettings, Leader};
use crate::config::Config;
use crate::http::{self, Backend, Gateway, HttpPort};

/// File descriptors kept for the links to other nodes, the Raft log and snapshots.
const DESCRIPTORS: usize = 64;

/// How often to retry a dispatcher or bridge that failed to start.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

struct Server<'a> {
    frontend: &'a Frontend,
    http: Option<HttpPort>,
    gateway: Gateway,
    /// The engine's settings. A reload changes only the histories among them.
    settings: Settings,
    /// The settings as last loaded, from which each leader epoch starts its connectors.
    config: Config,
    leading: Option<Leading>,
}

/// What runs during one leader epoch: one unbroken period in which this node leads.
struct Leading {
    epoch: LeaderEpoch,
    engine: Engine,
    threads: Threads,
    connectors: Arc<Connectors>,
    running: RunningConnectors,
    /// Why some connector could not be started.
    failure: Option<String>,
}

enum Event {
    Reload,
    Stop,
    Elected(Term),
    EpochEnded,
    Retry,
}

pub(super) fn run(
    options: &Options,
    config: Config,
    cluster: &ClusterSettings,
    runtime: &Runtime,
    mut signals: Signals,
) -> anyhow::Result<()> {
    check_dead_letter_folders(&config)?;
    let _descriptors = Reserved::new(DESCRIPTORS);
    let node = cluster.start(&config.storage.data_dir, &config.storage.log, &config.mqtt)?;
    let gateway = Gateway::new(node.cluster().clone());
    let (workers, _worker_threads) = Workers::start()?;
    let frontend = &Frontend::new(workers, &config.mqtt, gateway.clone());
    let mut settings = config.mqtt.clone();
    settings.acknowledges_only_by_commit = true;

    let open_http =
        |address: &_, settings: &_| HttpPort::for_node(frontend, &gateway, address, settings);
    let ports = serve::open(frontend, config.clone(), |_| Ok(()), open_http);
    let http = ports.as_ref().ok().and_then(|ports| ports.http.clone());
    let mut server = Server { frontend, http, gateway, settings, config, leading: None };
    let served = ports.and_then(|ports| {
        loop {
            match runtime.block_on(server.next_event(&mut signals)) {
                Event::Stop => return Ok(()),
                Event::Elected(log) => server.lead(log)?,
                Event::EpochEnded => server.step_down()?,
                Event::Retry => server.start_connectors(),
                Event::Reload => ports.reload(options.config(), |new| server.reconfigure(new)),
            }
        }
    });
    let stepped_down = server.step_down();
    // Stop the node before its ports, so that the leader sees one lost node, not many lost clients.
    let stopped = node.stop().context("this node has left the cluster");
    http::stop(server.http.as_slice());
    stopped.and(served).and(stepped_down)
}

impl Server<'_> {
    async fn next_event(&self, signals: &mut Signals) -> Event {
        let change = async {
            let Some(Leading { engine, epoch, failure, .. }) = &self.leading else {
                return self.gateway.cluster().lead().await.map_or(Event::Stop, Event::Elected);
            };
            tokio::select! {
                _ = epoch.ended() => Event::EpochEnded,
                () = engine.stopping() => Event::EpochEnded,
                () = tokio::time::sleep(RETRY_INTERVAL), if failure.is_some() => Event::Retry,
            }
        };
        tokio::select! {
            biased;
            reloads = signals.wants_reload(self.frontend.workers()) => if reloads { Event::Reload } else { Event::Stop },
            event = change => event,
        }
    }

    /// Starts an engine on `log`. Clients are let in last, after the access rules and the connectors.
    fn lead(&mut self, log: Term) -> anyhow::Result<()> {
        let epoch = log.epoch();
        let leadership = log.take_replay().map(|replay| Leadership { replay, is_deposed });
        let start = |leadership| Engine::start(log, self.settings.clone(), Some(leadership));
        let (engine, threads) = match leadership.map_err(Error::from).and_then(start) {
            Err(Error::Persistence(cause)) if is_deposed(&cause) => return Ok(()),
            started => started.context("cannot recover the cluster's log")?,
        };
        let connectors = Arc::new(Connectors::new(engine.clone()));
        let http = Backend::new(self.frontend, self.http.as_ref(), &engine, &connectors);
        let (running, failure) = Default::default();
        self.leading = Some(Leading {
            epoch: epoch.clone(),
            engine: engine.clone(),
            threads,
            connectors,
            running,
            failure,
        });
        let leader = Leader { engine, auth: self.frontend.auth().clone(), http: http? };
        match leader.auth.enforce_on(Some(leader.engine.clone())) {
            Err(_) if epoch.has_ended() => return Ok(()),
            enforced => enforced?,
        }
        self.start_connectors();
        if !epoch.has_ended() {
            self.gateway.open(&epoch, leader);
        }
        Ok(())
    }

    /// A failure is logged and retried. Otherwise a missing file would take down the new leader too.
    fn start_connectors(&mut self) {
        let Some(Leading { epoch, connectors, running, failure, .. }) = &mut self.leading else {
            return;
        };
        let cause =
            running.start_missing(connectors, &self.config).err().map(|cause| format!("{cause:#}"));
        if let Some(cause) = cause.as_ref().filter(|_| cause != *failure && !epoch.has_ended()) {
            error!(%cause, "cannot start a dispatcher or bridge, and will keep trying");
        }
        *failure = cause;
    }

    /// Applies `new` to the histories and then the connectors if this node leads, and keeps it for
    /// later epochs.
    fn reconfigure(&mut self, new: &Config) -> anyhow::Result<()> {
        self.settings.history = new.mqtt.history.clone();
        if let Some(Leading { engine, .. }) = &self.leading {
            engine.core(|core| core.set_history(new.mqtt.history.clone()))?;
        }
        check_dead_letter_folders(new)?;
        if let Some(Leading { connectors, running, .. }) = &mut self.leading {
            running.apply(connectors, new)?;
        }
        self.config = new.clone();
        Ok(())
    }

    /// Stops the engine, and returns its failure unless that was only the loss of leadership.
    fn step_down(&mut self) -> anyhow::Result<()> {
        let Some(Leading { epoch, engine, threads, connectors, .. }) = self.leading.take() else {
            return Ok(());
        };
        self.gateway.close();
        if epoch.has_ended() {
            engine.abandon();
            warn!("{}", pollster::block_on(epoch.ended()));
        }
        self.frontend.auth().enforce_on(None)?;
        connectors.stop();
        match threads.stop(&engine) {
            Err(Error::Persistence(cause)) if is_deposed(&cause) => Ok(()),
            stopped => Ok(stopped?),
        }
    }
}

fn is_deposed(error: &PersistenceError) -> bool {
    let PersistenceError::Store(cause) = error else { return false };
    matches!(cause.downcast_ref(), Some(broker_cluster::Error::Deposed { .. }))
}
