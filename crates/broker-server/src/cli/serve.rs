//! Runs the broker as a process: recover, open the ports, and wait for a signal or a failure.

use std::io;

use anyhow::Context;
use broker_core::{MemoryPersistence, SegmentPersistence};
use broker_runtime::listener::{Address, Frontend};
use broker_runtime::workers::Workers;
use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::{debug, info, warn};

use super::Options;
use super::reload::{OpenPorts, RunningConnectors};
use crate::config::Config;
use crate::http::{HttpPort, HttpSettings};
use crate::{Broker, Error, cluster, import, logging};

pub(super) fn run(options: &Options) -> anyhow::Result<()> {
    let config = options.config()?;
    config.check_files()?;
    super::allocator::tune();
    let _log = logging::start(config.log)?;
    for warning in config.warnings() {
        warn!("{warning}");
    }
    // Each client costs a descriptor, and the usual soft limit is 1,024.
    match rlimit::increase_nofile_limit(u64::MAX) {
        Ok(limit) => debug!(limit, "open files allowed"),
        Err(cause) => warn!(%cause, "cannot raise the limit on open files"),
    }

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.context("cannot start the main runtime")?;
    // Signals are caught from here on, so one that comes during recovery takes effect after it.
    let signals = runtime.block_on(Signals::catch()).context("cannot catch signals")?;

    match config.cluster.clone() {
        None => run_alone(options, config, &runtime, signals)?,
        #[cfg(feature = "cluster")]
        Some(cluster) => super::node::run(options, config, &cluster, &runtime, signals)?,
        #[cfg(not(feature = "cluster"))]
        Some(_) => unreachable!("check_files refuses a [cluster] section"),
    }
    info!("stopped");
    Ok(())
}

fn run_alone(
    options: &Options,
    config: Config,
    runtime: &Runtime,
    mut signals: Signals,
) -> anyhow::Result<()> {
    let (broker, mut connectors) = (start(&config)?, RunningConnectors::default());
    let mut apply = |config: &Config| {
        // First, since a new dispatcher may start in a history.
        broker.engine.core(|core| core.set_history(config.mqtt.history.clone()))?;
        connectors.apply(&broker.connectors, config)
    };
    let open_http = |address: &_, settings: &_| broker.open_http(address, settings);
    let opened = open(&broker.frontend, config, &mut apply, open_http).map(|ports| {
        while runtime.block_on(signals.wants_reload(broker.frontend.workers())) {
            ports.reload(options.config(), &mut apply);
        }
    });
    broker.stop()?;
    opened
}

pub(super) fn start(config: &Config) -> anyhow::Result<Broker> {
    let (storage, settings) = (&config.storage, config.mqtt.clone());
    if storage.memory {
        return Ok(Broker::start(MemoryPersistence::new(), settings)?);
    }
    let dir = &storage.data_dir;
    let failure = || format!("cannot use the data folder {}", dir.display());
    // A single broker would write records that no other node has, at offsets that the cluster also uses.
    anyhow::ensure!(
        !dir.join(cluster::FOLDER).join("log").exists(),
        "{} belongs to a node of a cluster; to use it alone and for good, delete {:?} from it",
        dir.display(),
        cluster::FOLDER
    );
    info!(data_dir = %dir.display(), "opening the store");
    let store = SegmentPersistence::open_with(dir, storage.log.clone()).with_context(|| {
        // Opening a folder that is not a store fails without changing it.
        if !import::holds_mmmq_data(dir) {
            return failure();
        }
        let dir = dir.display();
        format!(
            "{dir} holds mmmq's data, which `broker-server import-mmmq {dir} --data-dir NEW_DIR` \
             brings in"
        )
    })?;
    Broker::start(store, settings).with_context(failure)
}

/// Applies `config`. The ports open last, so that no client connects before the access rules are in
/// force, and no message arrives before the dispatchers and bridges that want it.
pub(super) fn open<'a>(
    frontend: &'a Frontend,
    config: Config,
    start_connectors: impl FnOnce(&Config) -> anyhow::Result<()>,
    open_http: impl FnOnce(&Address, &HttpSettings) -> Result<HttpPort, Error>,
) -> anyhow::Result<OpenPorts<'a>> {
    frontend.set_connection_limits(config.limits);
    frontend.auth().set(&config.auth)?;
    if config.listeners.iter().any(|listener| listener.settings.cert_as_user) {
        frontend.auth().expect_certified_users();
    }
    start_connectors(&config)?;
    let mut listeners = Vec::new();
    for listener in &config.listeners {
        let opened = frontend.listen(&listener.url, &listener.settings);
        listeners.push(match &listener.name {
            Some(name) => opened.with_context(|| format!("listener {name:?}"))?,
            None => opened?,
        });
    }
    let http = config.http.as_ref().map(|address| open_http(address, &config.http_settings));
    let http =
        http.transpose().context("the HTTP port, which --http moves and --no-http turns off")?;
    Ok(OpenPorts { frontend, started_with: config, listeners, http })
}

pub(super) struct Signals {
    interrupt: Signal,
    terminate: Signal,
    hangup: Signal,
}

impl Signals {
    async fn catch() -> io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: signal(SignalKind::hangup())?,
        })
    }

    /// Waits, and returns true for SIGHUP. It returns false if the process is to stop: on SIGINT or
    /// SIGTERM, or when a failure of storage has stopped `workers`.
    pub(super) async fn wants_reload(&mut self, workers: &Workers) -> bool {
        let signal = tokio::select! {
            _ = self.interrupt.recv() => "SIGINT",
            _ = self.terminate.recv() => "SIGTERM",
            _ = self.hangup.recv() => return true,
            () = workers.stopping() => return false,
        };
        info!(%signal, "stopping");
        false
    }
}
