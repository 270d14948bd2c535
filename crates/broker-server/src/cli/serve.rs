//! Runs the broker as a process: recover, open the ports, and wait for a signal or a failure.

use std::io;
use std::net::SocketAddr;

use anyhow::Context;
use broker_core::{MemoryPersistence, SegmentPersistence};
use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::{debug, info, warn};

use super::reload::{Forward, Forwarding, Running};
use super::{Options, node};
use crate::config::Config;
use crate::listener::Address;
use crate::{Broker, import, logging};

pub(super) fn run(options: &Options) -> anyhow::Result<()> {
    let config = options.config()?;
    config.check_files()?;
    super::allocator::keep_freed_memory();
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
    // Caught from here on, so a signal that comes during recovery takes effect after it.
    let signals = runtime.block_on(Signals::catch()).context("cannot catch signals")?;

    match config.cluster.clone() {
        Some(cluster) => node::run(options, config, &cluster, &runtime, signals)?,
        None => run_alone(options, config, &runtime, signals)?,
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
    let (broker, mut forwarding) = (start(&config)?, Forwarding::default());
    let mut forward = |config: &Config| forwarding.apply(&broker, config);
    let opened = open(&broker, config, &mut forward).map(|running| {
        while runtime.block_on(signals.wants_reload(&broker)) {
            running.reload(&broker, options.config(), &mut forward);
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
    // What was written here would be on no other node, under offsets that the cluster uses too.
    anyhow::ensure!(
        !dir.join(broker_cluster::FOLDER).join("log").exists(),
        "{} belongs to a node of a cluster; to use it alone and for good, delete {:?} from it",
        dir.display(),
        broker_cluster::FOLDER
    );
    info!(data_dir = %dir.display(), "opening the store");
    let store = SegmentPersistence::open_with(dir, storage.log.clone()).with_context(|| {
        // The store has changed nothing in a folder that is not its own.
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

/// The ports come last, so that no client gets past a rule, and no message past a dispatcher.
pub(super) fn open(
    broker: &Broker,
    config: Config,
    forward: impl Forward,
) -> anyhow::Result<Running> {
    broker.set_connection_limits(config.limits);
    broker.set_auth(&config.auth)?;
    if config.listeners.iter().any(|listener| listener.settings.cert_as_user) {
        broker.auth().expect_certified_users(broker.engine())?;
    }
    forward(&config)?;
    let (listeners, http) = open_ports(broker, &config)?;
    Ok(Running { started_with: config, listeners, http })
}

fn open_ports(
    broker: &Broker,
    config: &Config,
) -> anyhow::Result<(Vec<SocketAddr>, Option<SocketAddr>)> {
    let mut listeners = Vec::new();
    for listener in &config.listeners {
        let opened = broker.listen_with(&listener.url.to_string(), &listener.settings);
        listeners.push(match &listener.name {
            Some(name) => opened.with_context(|| format!("listener {name:?}"))?,
            None => opened?,
        });
    }
    let listen_http =
        |address: &Address| broker.listen_http(&address.to_string(), &config.http_settings);
    let http = config.http.as_ref().map(listen_http).transpose();
    Ok((listeners, http.context("the HTTP port, which --http moves and --no-http turns off")?))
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

    /// Waits for a signal. False if the process is to stop, as it also is when its storage has failed.
    pub(super) async fn wants_reload(&mut self, broker: &Broker) -> bool {
        let signal = tokio::select! {
            _ = self.interrupt.recv() => "SIGINT",
            _ = self.terminate.recv() => "SIGTERM",
            _ = self.hangup.recv() => return true,
            () = broker.failed() => return false,
        };
        info!(%signal, "stopping");
        false
    }
}
