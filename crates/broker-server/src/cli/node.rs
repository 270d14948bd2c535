//! Runs the process as a node of a cluster: its ports all the time, and a broker whenever it leads.

use std::time::Duration;

use anyhow::Context;
use broker_cluster::{LeaderEpoch, LeaderLog};
use tokio::runtime::Runtime;
use tracing::subscriber::{self, NoSubscriber};
use tracing::{error, warn};

use super::Options;
use super::reload::{Forwarding, check_dead_letter_folders};
use super::serve::{self, Signals};
use crate::cluster::{ClusterSettings, Gateway};
use crate::config::Config;
use crate::engine::Leadership;
use crate::http::Backend;
use crate::listener::Reserved;
use crate::{Broker, Error, PersistenceError, Settings};

/// For links to other nodes, the Raft log and snapshots.
const DESCRIPTORS: usize = 64;

/// For a dispatcher or bridge that could not be started.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

struct Server {
    front: Broker,
    gateway: Gateway,
    /// As at the start, since a change to them takes a restart.
    settings: Settings,
    /// As last loaded, for the dispatchers and bridges of the next term.
    config: Config,
    leading: Option<Leading>,
}

struct Leading {
    broker: Broker,
    epoch: LeaderEpoch,
    forwarding: Forwarding,
    /// Why some of that could not be started.
    failure: Option<String>,
}

enum Event {
    Reload,
    Stop,
    Elected(LeaderLog),
    TermEnded,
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
    let node = cluster.start(&config.storage, &config.mqtt)?;
    let gateway = Gateway::new(node.cluster().clone());
    // It would log that it has recovered no sessions, which reads as if they were lost.
    let start_front = || Broker::fronting(gateway.clone(), config.mqtt.clone());
    let front = subscriber::with_default(NoSubscriber::new(), start_front)?;
    let mut settings = config.mqtt.clone();
    settings.acknowledges_only_by_commit = true;
    let mut server = Server { front, gateway, settings, config: config.clone(), leading: None };

    let served = serve::open(&server.front, config, |_: &Config| Ok(())).and_then(|running| {
        loop {
            match runtime.block_on(server.next_event(&mut signals)) {
                Event::Stop => return Ok(()),
                Event::Elected(term) => server.lead(term)?,
                Event::TermEnded => server.step_down()?,
                Event::Retry => server.start_forwarding(),
                Event::Reload => {
                    let Server { front, config, leading, .. } = &mut server;
                    running.reload(front, options.config(), |new: &Config| {
                        check_dead_letter_folders(new)?;
                        if let Some(Leading { broker, forwarding, .. }) = leading {
                            forwarding.apply(broker, new)?;
                        }
                        *config = new.clone();
                        Ok(())
                    });
                }
            }
        }
    });
    let stepped_down = server.step_down();
    // Before the front, so that the leader sees a node go and not each of its clients.
    node.stop().context("this node has left the cluster")?;
    server.front.stop()?;
    served.and(stepped_down)
}

impl Server {
    async fn next_event(&self, signals: &mut Signals) -> Event {
        let change = async {
            let Some(Leading { broker, epoch, failure, .. }) = &self.leading else {
                return self.gateway.cluster().lead().await.map_or(Event::Stop, Event::Elected);
            };
            tokio::select! {
                _ = epoch.ended() => Event::TermEnded,
                () = broker.failed() => Event::TermEnded,
                () = tokio::time::sleep(RETRY_INTERVAL), if failure.is_some() => Event::Retry,
            }
        };
        tokio::select! {
            biased;
            reloads = signals.wants_reload(&self.front) => if reloads { Event::Reload } else { Event::Stop },
            event = change => event,
        }
    }

    /// Clients come last, so that none gets past a rule, and no message past a dispatcher.
    fn lead(&mut self, term: LeaderLog) -> anyhow::Result<()> {
        let epoch = term.epoch();
        let leadership = term.take_replay().map(|replay| Leadership { replay, is_deposed });
        let resume = |leadership| Broker::resume(term, self.settings.clone(), Some(leadership));
        let broker = match leadership.map_err(Error::from).and_then(resume) {
            Err(Error::Persistence(cause)) if is_deposed(&cause) => return Ok(()),
            started => started.context("cannot recover the cluster's log")?,
        };
        let (engine, http) = (broker.engine().clone(), Backend::new(&self.front, &broker)?);
        let (forwarding, failure) = Default::default();
        self.leading = Some(Leading { broker, epoch: epoch.clone(), forwarding, failure });
        match self.front.auth().extend_to(Some(engine.clone())) {
            Err(_) if epoch.has_ended() => return Ok(()),
            extended => extended?,
        }
        self.start_forwarding();
        if !epoch.has_ended() {
            self.gateway.open(&epoch, engine, self.front.auth().clone(), http);
        }
        Ok(())
    }

    /// A file that has gone since the start must not cost the cluster a second node.
    fn start_forwarding(&mut self) {
        let Some(Leading { broker, epoch, forwarding, failure }) = &mut self.leading else {
            return;
        };
        let cause =
            forwarding.start_missing(broker, &self.config).err().map(|own| format!("{own:#}"));
        if let Some(cause) = cause.as_ref().filter(|_| cause != *failure && !epoch.has_ended()) {
            error!(%cause, "cannot start a dispatcher or bridge, and will keep trying");
        }
        *failure = cause;
    }

    /// Fails if the broker did, for any other reason than the end of its term.
    fn step_down(&mut self) -> anyhow::Result<()> {
        let Some(Leading { broker, epoch, .. }) = self.leading.take() else { return Ok(()) };
        self.gateway.close();
        if epoch.has_ended() {
            broker.engine().abandon();
            warn!("{}", pollster::block_on(epoch.ended()));
        }
        self.front.auth().extend_to(None)?;
        match broker.stop() {
            Err(Error::Persistence(cause)) if is_deposed(&cause) => Ok(()),
            stopped => Ok(stopped?),
        }
    }
}

/// Whether an error only means that this node no longer leads.
fn is_deposed(error: &PersistenceError) -> bool {
    let PersistenceError::Store(cause) = error else { return false };
    matches!(cause.downcast_ref(), Some(broker_cluster::Error::Deposed { .. }))
}
