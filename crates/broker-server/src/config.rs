//! The settings that the server runs with, and the files that they are read from.
//!
//! A [`Config`] starts as the defaults, and each source in turn changes what it mentions.

mod checks;
mod format;
mod hrotti;
pub(crate) mod mmmq;
mod sections;
mod source;
#[cfg(test)]
mod tests;
mod toml_file;
mod values;
mod warnings;

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use broker_connectors::bridge::Bridge;
use broker_connectors::dispatcher::Dispatcher;
use broker_core::Settings;
use broker_runtime::ListenError;
use broker_runtime::auth::AuthSettings;
use broker_runtime::listener::{Address, ConnectionLimits, ListenUrl, ListenerSettings};
use broker_runtime::tls::TlsFiles;
use tracing::Level;

pub(crate) use self::source::ConfigError;
use self::source::Source;
use crate::cluster::ClusterSettings;
use crate::http::HttpSettings;
use crate::logging::{LogFormat, LogSettings, Targets};

#[derive(Clone)]
pub(crate) struct Config {
    pub(crate) storage: Storage,
    pub(crate) mqtt: Settings,
    pub(crate) limits: ConnectionLimits,
    pub(crate) auth: AuthSettings,
    pub(crate) log: LogSettings,
    pub(crate) listeners: Vec<Listener>,
    pub(crate) http: Option<Address>,
    pub(crate) http_settings: HttpSettings,
    pub(crate) dispatchers: Vec<Dispatcher>,
    pub(crate) bridges: Vec<Bridge>,
    pub(crate) dead_letters: Vec<DeadLetterFile>,
    pub(crate) cluster: Option<ClusterSettings>,
    /// A warning for each thing in the files that had no effect.
    ignored: Vec<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct Storage {
    /// Keep nothing on disk. The other fields then have no effect.
    pub(crate) memory: bool,
    pub(crate) data_dir: PathBuf,
    pub(crate) log: segment_store::Options,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Listener {
    /// Its name in Hrotti's file.
    pub(crate) name: Option<String>,
    pub(crate) url: ListenUrl,
    pub(crate) settings: ListenerSettings,
}

/// A dead-letter queue that writes a file. It has a `count` or an `interval`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct DeadLetterFile {
    pub(crate) name: String,
    pub(crate) dir: PathBuf,
    pub(crate) count: Option<u32>,
    pub(crate) interval: Option<Duration>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            storage: Storage {
                memory: false,
                data_dir: "./data".into(),
                log: segment_store::Options::default(),
            },
            mqtt: Settings::default(),
            limits: ConnectionLimits::default(),
            auth: AuthSettings::default(),
            log: LogSettings {
                level: Level::INFO,
                format: LogFormat::Text,
                targets: Targets::default(),
            },
            listeners: vec![Listener::default()],
            http: Some(SocketAddr::from((Ipv4Addr::LOCALHOST, 8080)).into()),
            http_settings: HttpSettings::default(),
            dispatchers: Vec::new(),
            bridges: Vec::new(),
            dead_letters: Vec::new(),
            cluster: None,
            ignored: Vec::new(),
        }
    }
}

impl Config {
    pub(crate) fn read_toml(&mut self, path: &Path) -> Result<(), ConfigError> {
        toml_file::read(self, &Source::open(path)?)
    }

    /// Applies Hrotti's defaults, which have no listener, and then Hrotti's file.
    pub(crate) fn read_hrotti(&mut self, path: &Path) -> Result<(), ConfigError> {
        hrotti::read(self, &Source::open(path)?)
    }

    /// Adds the dispatchers of mmmq's file, except those whose names are taken.
    pub(crate) fn read_mmmq_dispatchers(&mut self, path: &Path) -> Result<(), ConfigError> {
        for dispatcher in mmmq::read_dispatchers(path)? {
            if self.dispatchers.iter().any(|known| known.name == dispatcher.name) {
                let (path, name) = (path.display(), dispatcher.name);
                self.ignored
                    .push(format!("{path}: the [[dispatcher]] {name:?} replaces this file's"));
            } else {
                self.dispatchers.push(dispatcher);
            }
        }
        Ok(())
    }

    /// Every setting, as a file that loads to the same effect once its secrets are filled in.
    pub(crate) fn to_toml(&self) -> String {
        toml_file::write(self)
    }

    /// The keys that differ in `new` and that a reload cannot change.
    pub(crate) fn keys_that_need_a_restart(&self, new: &Self) -> Vec<String> {
        // Undo the changes that a reload can make. Whatever still differs needs a restart.
        let Self { limits, auth, http_settings: HttpSettings { cert, key, .. }, .. } = self.clone();
        let mut rest = Self { limits, auth, ..new.clone() };
        if cert.is_some() && rest.http_settings.cert.is_some() {
            (rest.http_settings.cert, rest.http_settings.key) = (cert, key);
        }
        let mut keys = toml_file::differences(self, &rest);
        let lacks = |all: &[Listener], listener: &Listener| {
            all.iter().all(|other| other.fixed_part() != listener.fixed_part())
        };
        let removed = self.listeners.iter().filter(|listener| lacks(&new.listeners, listener));
        let added = new.listeners.iter().filter(|listener| lacks(&self.listeners, listener));
        let urls = removed.chain(added).map(|listener| format!("listener {}", listener.url));
        keys.extend(BTreeSet::from_iter(urls));
        keys.extend((self.cluster != new.cluster).then(|| "cluster".into()));
        keys
    }
}

impl Listener {
    pub(crate) fn tls_files(&self) -> Result<Option<TlsFiles>, ListenError> {
        self.settings.tls_files(&self.url)
    }

    /// The settings that cannot change while the listener is open.
    pub(crate) fn fixed_part(&self) -> impl PartialEq {
        (&self.url, self.settings.cert_as_user, self.settings.proxy_protocol)
    }
}

impl From<ListenUrl> for Listener {
    fn from(url: ListenUrl) -> Self {
        Self { url, ..Self::default() }
    }
}
