//! Applies the settings to a running process, at the start and on SIGHUP.
//!
//! Access control, each port's TLS, and the connectors are reloaded separately. Each changes whole or
//! not at all, and an error in one does not hold up the others.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use anyhow::bail;
use broker_connectors::Connectors;
use broker_connectors::bridge::Bridge;
use broker_connectors::dead_letter::{CounterQueue, FileWriter, TimerQueue};
use broker_connectors::dispatcher::Dispatcher;
use broker_runtime::Error;
use broker_runtime::listener::{Frontend, ListenerSettings};
use tracing::{error, info, warn};

use crate::config::{Config, DeadLetterFile};
use crate::http::HttpPort;

/// The ports of this process, and the settings that they were opened with.
pub(super) struct OpenPorts<'a> {
    pub(super) frontend: &'a Frontend,
    pub(super) started_with: Config,
    /// The bound address of each listener in `started_with`, in order.
    pub(super) listeners: Vec<SocketAddr>,
    pub(super) http: Option<HttpPort>,
}

#[derive(Default)]
pub(super) struct RunningConnectors {
    dispatchers: BTreeMap<String, Dispatcher>,
    bridges: BTreeMap<String, Bridge>,
    queues: BTreeMap<String, DeadLetterFile>,
}

impl OpenPorts<'_> {
    /// Applies the settings that have just been read, and logs what cannot be applied.
    pub(super) fn reload(
        &self,
        config: anyhow::Result<Config>,
        apply_connectors: impl FnOnce(&Config) -> anyhow::Result<()>,
    ) {
        // A half-written file may be valid, and would open the broker to everybody.
        let config = config.and_then(|config| match self.protection_dropped_by(&config) {
            Some(setting) => bail!("they drop {setting}, which only a restart may do"),
            None => Ok(config),
        });
        let outcomes = match config {
            Ok(config) => {
                let mut outcomes = self.apply(&config);
                outcomes.push(("dispatchers and bridges", apply_connectors(&config)));
                outcomes
            }
            // A renewed certificate or a removed user must not wait for a typing error to be fixed.
            Err(cause) => {
                let files =
                    self.frontend.reload().and(self.http.as_ref().map_or(Ok(()), HttpPort::reload));
                vec![
                    ("settings", Err(cause)),
                    ("passwords, ACLs or certificates", files.map_err(Into::into)),
                ]
            }
        };
        let mut faults = 0;
        for (what, cause) in
            outcomes.into_iter().filter_map(|(what, outcome)| Some((what, outcome.err()?)))
        {
            error!(
                cause = format_args!("{cause:#}"),
                "cannot reload the {what}; the old ones stay in force"
            );
            faults += 1;
        }
        info!(faults, "reloaded");
    }

    fn protection_dropped_by(&self, new: &Config) -> Option<&'static str> {
        self.frontend.auth().protection_dropped_by(&new.auth).or_else(|| {
            (self.new_listener_settings(new))
                .find_map(|(address, new)| self.frontend.protection_dropped_by(address, new?))
        })
    }

    /// The address of each open listener, and its settings in `new`. A listener that is missing
    /// from `new` gets `None`, and keeps its TLS files and origins.
    fn new_listener_settings<'a>(
        &'a self,
        new: &'a Config,
    ) -> impl Iterator<Item = (SocketAddr, Option<&'a ListenerSettings>)> {
        let open = self.started_with.listeners.iter().zip(&self.listeners);
        open.enumerate().map(|(index, (listener, address))| {
            // The one at the same index is tried first, since listeners on port 0 can look alike.
            let mut candidates = new.listeners.get(index).into_iter().chain(&new.listeners);
            let found =
                candidates.find(|candidate| candidate.fixed_part() == listener.fixed_part());
            (*address, found.map(|listener| &listener.settings))
        })
    }

    fn apply(&self, new: &Config) -> Vec<(&'static str, anyhow::Result<()>)> {
        let old = &self.started_with;
        let keys = old.keys_that_need_a_restart(new);
        if !keys.is_empty() {
            warn!(settings = keys.join(", "), "these changes take effect only at a restart");
        }
        for warning in new.warnings().iter().filter(|warning| !old.warnings().contains(warning)) {
            warn!("{warning}");
        }

        self.frontend.set_connection_limits(new.limits);
        let mut outcomes = vec![("passwords and ACLs", self.frontend.auth().set(&new.auth))];
        for (address, settings) in self.new_listener_settings(new) {
            outcomes.push(("certificates", self.frontend.reload_listener(address, settings)));
        }
        self.frontend.auth().review_sources();
        if let Some(http) = &self.http {
            let files = new.http_settings.tls_files();
            outcomes.push(("certificates", files.and_then(|files| http.reload_tls(files))));
            outcomes.push(("admin credentials", http.reload_token()));
        }
        outcomes.into_iter().map(|(what, outcome)| (what, outcome.map_err(Into::into))).collect()
    }
}

impl RunningConnectors {
    /// Stops the connectors that `config` changes or removes, then starts all that are not running.
    /// A restarted connector's messages wait in the log meanwhile.
    pub(super) fn apply(&mut self, connectors: &Connectors, config: &Config) -> anyhow::Result<()> {
        check_dead_letter_folders(config)?;
        // A dispatcher with a `ca` is always restarted, so that it reads that file again.
        let is_stale =
            |_: &_, old: &mut Dispatcher| old.ca.is_some() || !config.dispatchers.contains(old);
        for (name, _) in self.dispatchers.extract_if(.., is_stale) {
            connectors.remove_dispatcher(&name);
        }
        for (name, _) in self.bridges.extract_if(.., |_, old| !config.bridges.contains(old)) {
            connectors.remove_bridge(&name);
        }
        for (name, _) in self.queues.extract_if(.., |_, old| !config.dead_letters.contains(old)) {
            connectors.remove_dead_letter_queue(&name);
        }
        self.start_missing(connectors, config)
    }

    /// Tries to start each connector that is not running, and returns the first failure.
    pub(super) fn start_missing(
        &mut self,
        connectors: &Connectors,
        config: &Config,
    ) -> anyhow::Result<()> {
        let add_queue = |DeadLetterFile { name, dir, count, interval, .. }: &DeadLetterFile| {
            let (file, count) = (FileWriter::new(dir, name)?, count.map_or(1, u64::from));
            match *interval {
                Some(interval) => {
                    connectors.add_dead_letter_queue(name, TimerQueue(interval), file)
                }
                None => connectors.add_dead_letter_queue(name, CounterQueue(count), file),
            }
        };
        let add_dispatcher = |new: &_| connectors.add_dispatcher(new);
        let add_bridge = |new: &_| connectors.add_bridge(new);
        start_each(&mut self.queues, &config.dead_letters, |new| &new.name, add_queue)
            .and(start_each(
                &mut self.dispatchers,
                &config.dispatchers,
                |new| &new.name,
                add_dispatcher,
            ))
            .and(start_each(&mut self.bridges, &config.bridges, |new| &new.name, add_bridge))?;
        Ok(connectors.warn_of_removed()?)
    }
}

fn start_each<T: Clone>(
    running: &mut BTreeMap<String, T>,
    wanted: &[T],
    name: fn(&T) -> &String,
    start: impl Fn(&T) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut outcome = Ok(());
    for connector in wanted {
        if !running.contains_key(name(connector)) {
            let started = start(connector)
                .map(|()| drop(running.insert(name(connector).clone(), connector.clone())));
            outcome = outcome.and(started);
        }
    }
    outcome
}

/// Finds a bad folder before any connector is stopped, and on a follower before it becomes leader.
pub(super) fn check_dead_letter_folders(config: &Config) -> anyhow::Result<()> {
    let mut queues = config.dead_letters.iter();
    queues.try_for_each(|queue| Ok(FileWriter::new(&queue.dir, &queue.name).map(drop)?))
}
