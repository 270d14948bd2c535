//! Brings a running broker into line with its settings, at the start and on SIGHUP.
//!
//! Access control, each port's TLS, and all that forwards messages are three kinds of unit. A unit
//! changes whole or not at all, and a fault in one does not hold up the others.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use anyhow::bail;
use tracing::{error, info, warn};

use crate::bridge::Bridge;
use crate::config::{Config, DeadLetterFile, Listener};
use crate::dead_letter::{CounterQueue, FileWriter, TimerQueue};
use crate::{Broker, Dispatcher};

/// What is in force.
pub(super) struct Running {
    pub(super) started_with: Config,
    /// Where each of its listeners was bound, in order.
    pub(super) listeners: Vec<SocketAddr>,
    pub(super) http: Option<SocketAddr>,
}

/// Brings all that forwards messages into line with the settings, wherever that runs.
pub(super) trait Forward: FnOnce(&Config) -> anyhow::Result<()> {}

impl<F: FnOnce(&Config) -> anyhow::Result<()>> Forward for F {}

/// The dispatchers, bridges and dead-letter queues that run, by name.
#[derive(Default)]
pub(super) struct Forwarding {
    dispatchers: BTreeMap<String, Dispatcher>,
    bridges: BTreeMap<String, Bridge>,
    queues: BTreeMap<String, DeadLetterFile>,
}

impl Running {
    pub(super) fn reload(
        &self,
        broker: &Broker,
        config: anyhow::Result<Config>,
        forward: impl Forward,
    ) {
        // A file that was caught half written is valid, and would open the broker to everybody.
        let config = config.and_then(|config| match self.lock_missing_from(broker, &config) {
            Some(lock) => bail!("they drop {lock}, which only a restart may do"),
            None => Ok(config),
        });
        let outcomes = match config {
            Ok(config) => self.apply(broker, &config, forward),
            // A renewed certificate or a removed user must not wait for a typing error to be mended.
            Err(cause) => vec![
                ("settings", Err(cause)),
                ("passwords, ACLs or certificates", broker.reload().map_err(Into::into)),
            ],
        };
        let mut faults = 0;
        for (what, cause) in outcomes.into_iter().filter_map(|(what, own)| Some((what, own.err()?)))
        {
            error!(
                cause = format_args!("{cause:#}"),
                "cannot reload the {what}; the old ones stay in force"
            );
            faults += 1;
        }
        info!(faults, "reloaded");
    }

    fn lock_missing_from(&self, broker: &Broker, new: &Config) -> Option<&'static str> {
        broker.auth().lock_missing_from(&new.auth).or_else(|| {
            self.successors(new).find_map(|(address, listener)| {
                let listener = listener?;
                if broker.origins(address)?.is_set() && listener.settings.origins.is_none() {
                    return Some("origins");
                }
                broker.acceptor(address)?.lock_missing_from(&listener.tls_files().ok()??)
            })
        })
    }

    /// What `new` has for each open listener. One that it lacks keeps its files and its origins.
    fn successors<'a>(
        &'a self,
        new: &'a Config,
    ) -> impl Iterator<Item = (SocketAddr, Option<&'a Listener>)> {
        let open = self.started_with.listeners.iter().zip(&self.listeners);
        open.enumerate().map(|(place, (listener, address))| {
            // Its own place comes first, since listeners on port 0 can look alike.
            let mut candidates = new.listeners.get(place).into_iter().chain(&new.listeners);
            (*address, candidates.find(|own| own.fixed_part() == listener.fixed_part()))
        })
    }

    fn apply(
        &self,
        broker: &Broker,
        new: &Config,
        forward: impl Forward,
    ) -> Vec<(&'static str, anyhow::Result<()>)> {
        let old = &self.started_with;
        let keys = old.keys_that_need_a_restart(new);
        if !keys.is_empty() {
            warn!(settings = keys.join(", "), "these changes take effect only at a restart");
        }
        for warning in new.warnings().iter().filter(|own| !old.warnings().contains(own)) {
            warn!("{warning}");
        }

        broker.set_connection_limits(new.limits);
        let mut outcomes =
            vec![("passwords and ACLs", broker.set_auth(&new.auth).map_err(Into::into))];
        for (address, listener) in self.successors(new) {
            if let Some((origins, listener)) = broker.origins(address).zip(listener) {
                origins.set(listener.settings.origins.clone());
            }
            let files = listener.and_then(|listener| listener.tls_files().ok()?);
            outcomes.push(("certificates", broker.reload_tls(address, files).map_err(Into::into)));
        }
        broker.auth().review_sources();
        if let Some(address) = self.http {
            let files = new.http_settings.tls_files();
            let reloaded = files.and_then(|files| broker.reload_tls(address, files));
            outcomes.push(("certificates", reloaded.map_err(Into::into)));
            outcomes.push(("admin credentials", broker.reload_tokens().map_err(Into::into)));
        }
        outcomes.push(("dispatchers and bridges", forward(new)));
        outcomes
    }
}

impl Forwarding {
    /// One that changes is stopped and started again. Meanwhile its messages wait in the log.
    pub(super) fn apply(&mut self, broker: &Broker, config: &Config) -> anyhow::Result<()> {
        check_dead_letter_folders(config)?;

        // A restart is also how a dispatcher comes to read its `ca` again.
        let is_stale =
            |_: &_, own: &mut Dispatcher| own.ca.is_some() || !config.dispatchers.contains(own);
        for (name, _) in self.dispatchers.extract_if(.., is_stale) {
            broker.remove_dispatcher(&name);
        }
        for (name, _) in self.bridges.extract_if(.., |_, own| !config.bridges.contains(own)) {
            broker.remove_bridge(&name);
        }
        for (name, _) in self.queues.extract_if(.., |_, own| !config.dead_letters.contains(own)) {
            broker.remove_dead_letter_queue(&name);
        }

        self.start_missing(broker, config)
    }

    /// Starts all that it can of what is not running, and gives the first failure.
    pub(super) fn start_missing(&mut self, broker: &Broker, config: &Config) -> anyhow::Result<()> {
        let add_queue = |DeadLetterFile { name, dir, count, interval, .. }: &DeadLetterFile| {
            let file = FileWriter::new(dir, name)?;
            Ok(match *interval {
                Some(interval) => broker.add_dead_letter_queue(name, TimerQueue(interval), file),
                None => broker.add_dead_letter_queue(
                    name,
                    CounterQueue(count.map_or(1, u64::from)),
                    file,
                ),
            }?)
        };
        let add_dispatcher = |own: &_| Ok(broker.add_dispatcher(own)?);
        let add_bridge = |own: &_| Ok(broker.connectors.add_bridge(own)?);
        start_each(&mut self.queues, &config.dead_letters, |own| &own.name, add_queue)
            .and(start_each(
                &mut self.dispatchers,
                &config.dispatchers,
                |own| &own.name,
                add_dispatcher,
            ))
            .and(start_each(&mut self.bridges, &config.bridges, |own| &own.name, add_bridge))?;
        Ok(broker.connectors.warn_of_removed()?)
    }
}

fn start_each<T: Clone>(
    running: &mut BTreeMap<String, T>,
    wanted: &[T],
    name: fn(&T) -> &String,
    start: impl Fn(&T) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut outcome = Ok(());
    for own in wanted {
        if running.contains_key(name(own)) {
            continue;
        }
        let started = start(own);
        if started.is_ok() {
            running.insert(name(own).clone(), own.clone());
        }
        outcome = outcome.and(started);
    }
    outcome
}

/// Finds a fault before anything is stopped, and on a follower before it is needed.
pub(super) fn check_dead_letter_folders(config: &Config) -> anyhow::Result<()> {
    let mut queues = config.dead_letters.iter();
    queues.try_for_each(|own| Ok(FileWriter::new(&own.dir, &own.name).map(drop)?))
}
