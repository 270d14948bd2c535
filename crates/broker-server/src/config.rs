//! The settings that the server runs with, and the files that they are read from.
//!
//! A [`Config`] starts as the defaults, and each source in turn changes what it mentions.

mod auth_keys;
mod bridge_keys;
mod cluster_keys;
mod dispatch_keys;
mod hrotti;
mod http_keys;
mod keys;
pub(crate) mod mmmq;
mod source;
#[cfg(test)]
mod tests;
mod toml_file;
mod value;

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use broker_core::Settings;
use broker_runtime::auth::{AuthSettings, Policy};

pub(crate) use self::dispatch_keys::DeadLetterFile;
pub(crate) use self::source::ConfigError;
use self::source::Source;
use crate::bridge::Bridge;
use crate::cluster::ClusterSettings;
use crate::listener::{Address, ConnectionLimits, ListenError, ListenUrl, ListenerSettings};
use crate::logging::LogSettings;
use crate::tls::{Acceptor, TlsFiles};
use crate::{Dispatcher, HttpSettings};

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
    /// What the files said that had no effect.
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
            log: LogSettings::default(),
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

    /// Also switches to Hrotti's defaults, which include having no listener.
    pub(crate) fn read_hrotti(&mut self, path: &Path) -> Result<(), ConfigError> {
        hrotti::read(self, &Source::open(path)?)
    }

    /// Adds the dispatchers of mmmq's file, but for those whose names are taken.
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

    /// Reads every file that the settings name, so that a bad one is found before a long recovery.
    pub(crate) fn check_files(&self) -> anyhow::Result<()> {
        self.check_cluster()?;
        Policy::load(&self.auth)?;
        for listener in &self.listeners {
            listener.tls_files()?.map(Acceptor::load).transpose()?;
        }
        if self.http.is_some() {
            self.http_settings.check_files()?;
        }
        self.dead_letters.iter().try_for_each(DeadLetterFile::check_dir)
    }

    /// The keys that `new` changes, and a reload cannot.
    pub(crate) fn keys_that_need_a_restart(&self, new: &Self) -> Vec<String> {
        // With all that a reload does change taken as it was, any difference is left over.
        let Self { limits, auth, http_settings: HttpSettings { cert, key, .. }, .. } = self.clone();
        let mut rest = Self { limits, auth, ..new.clone() };
        if cert.is_some() && rest.http_settings.cert.is_some() {
            (rest.http_settings.cert, rest.http_settings.key) = (cert, key);
        }
        let mut keys = toml_file::differences(self, &rest);
        let lacks = |all: &[Listener], own: &Listener| {
            all.iter().all(|other| other.fixed_part() != own.fixed_part())
        };
        let removed = self.listeners.iter().filter(|own| lacks(&new.listeners, own));
        let added = new.listeners.iter().filter(|own| lacks(&self.listeners, own));
        let urls =
            BTreeSet::from_iter(removed.chain(added).map(|own| format!("listener {}", own.url)));
        keys.extend(urls);
        keys.extend((self.cluster != new.cluster).then(|| "cluster".into()));
        keys
    }

    /// What an operator should know before relying on these settings, a line each.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let mut warnings = self.ignored.clone();
        warnings.extend(self.access_warnings());
        warnings.extend(self.http_warnings());
        warnings.extend(self.cluster_warnings());
        if self.storage.memory {
            warnings.push("running in memory: nothing will survive a restart".into());
        } else if let Some(interval) = self.storage.log.sync_interval {
            let interval = value::show_duration(interval);
            warnings.push(format!(
                "syncing every {interval}: a power cut can lose that much of what was acknowledged"
            ));
        }
        warnings
    }
}

impl Listener {
    pub(crate) fn tls_files(&self) -> Result<Option<TlsFiles>, ListenError> {
        self.settings.tls_files(&self.url)
    }

    /// What stays as it is for as long as the listener is open.
    pub(crate) fn fixed_part(&self) -> impl PartialEq {
        (&self.url, self.settings.cert_as_user, self.settings.proxy_protocol)
    }
}

impl From<ListenUrl> for Listener {
    fn from(url: ListenUrl) -> Self {
        Self { url, ..Self::default() }
    }
}
