//! The checks that involve several keys, several tables, or other files.

use std::{io, path};

use anyhow::{Context, ensure};
use broker_connectors::bridge::Bridge;
use broker_connectors::dispatcher::Dispatcher;
use broker_runtime::auth::Policy;
use broker_runtime::tls::Acceptor;

use super::format::Checked;
use super::values::parse_bridge_url;
use super::{Config, DeadLetterFile, Listener};

impl Config {
    /// Reads every file that the settings name, so that a bad one is found before a long recovery.
    pub(crate) fn check_files(&self) -> anyhow::Result<()> {
        if let Some(cluster) = &self.cluster {
            // Checked here because flags can change the storage after the file has been read.
            ensure!(
                !self.storage.memory && self.storage.log.sync_interval.is_none(),
                "a node of a [cluster] syncs every commit, so it cannot run in memory or with a \
                 sync interval"
            );
            cluster.load()?;
        }
        Policy::load(&self.auth)?;
        for listener in &self.listeners {
            listener.tls_files()?.map(Acceptor::load).transpose()?;
        }
        if self.http.is_some() {
            self.http_settings.check_files()?;
        }
        self.dead_letters.iter().try_for_each(check_dir)
    }
}

/// Checks that the queue's folder exists or can be created, without creating it.
fn check_dir(queue: &DeadLetterFile) -> anyhow::Result<()> {
    let probe = || -> io::Result<()> {
        let dir = path::absolute(&queue.dir)?;
        match dir.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok()) {
            Some(nearest) if !dir.is_dir() => tempfile::tempdir_in(nearest).map(drop),
            _ => Ok(()),
        }
    };
    // Only the error's kind is kept, since its text names the temporary folder.
    probe().map_err(|cause| io::Error::from(cause.kind())).with_context(|| {
        format!("the dead-letter queue {:?}: cannot create {}", queue.name, queue.dir.display())
    })
}

pub(super) fn check_listener(listener: &Listener, _earlier: &[Listener]) -> Checked<()> {
    listener.tls_files().map(drop).map_err(|cause| cause.to_string())
}

pub(super) fn check_dead_letter(queue: &DeadLetterFile, earlier: &[DeadLetterFile]) -> Checked<()> {
    let name = &queue.name;
    if earlier.iter().any(|other| other.name == *name) {
        Err(format!("there is another called {name:?}"))
    } else if queue.count.is_some() == queue.interval.is_some() {
        Err(format!("{name:?} needs either a count or an interval"))
    } else {
        Ok(())
    }
}

pub(super) fn check_dispatcher(
    dispatcher: &Dispatcher,
    earlier: &[Dispatcher],
    queues: &[DeadLetterFile],
) -> Checked<()> {
    let name = &dispatcher.name;
    if earlier.iter().any(|other| other.name == *name) {
        return Err(format!("there is another called {name:?}"));
    }
    let outcome = check_queues(&dispatcher.dead_letters, queues).and_then(|()| dispatcher.check());
    outcome.map_err(|cause| format!("{name:?}: {cause}"))
}

pub(super) fn check_bridge(
    bridge: &Bridge,
    earlier: &[Bridge],
    queues: &[DeadLetterFile],
) -> Checked<()> {
    let addresses = |bridge: &Bridge| {
        let urls = bridge.links.iter().map(|link| &link.url).chain([&bridge.url]);
        Vec::from_iter(urls.filter_map(|url| Some(parse_bridge_url(url).ok()?.to_string())))
    };
    let shares_session = |other: &&Bridge| {
        bridge.client_id.is_some()
            && other.client_id == bridge.client_id
            && addresses(other).iter().any(|url| addresses(bridge).contains(url))
    };
    let outcome = if earlier.iter().any(|other| other.name == bridge.name) {
        Err("there is another of that name".into())
    } else if let Some(other) = earlier.iter().find(shares_session) {
        Err(format!("{:?} has the same client_id at the same remote broker", other.name))
    } else {
        check_queues(&bridge.dead_letters, queues).and_then(|()| bridge.check())
    };
    outcome.map_err(|cause| format!("{:?}: {cause}", bridge.name))
}

fn check_queues(names: &[String], queues: &[DeadLetterFile]) -> Checked<()> {
    let unknown = names.iter().find(|name| queues.iter().all(|queue| queue.name != **name));
    unknown.map_or(Ok(()), |name| Err(format!("no [[dead_letter]] is called {name:?}")))
}
