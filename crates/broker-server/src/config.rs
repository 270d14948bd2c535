//! The settings that the server runs with, and the files that they are read from.
//!
//! A [`Config`] starts as the defaults, and each source in turn changes what it mentions.

mod bridge_keys;
mod dispatch_keys;
mod hrotti;
mod http_keys;
mod keys;
mod source;
#[cfg(test)]
mod tests;
mod toml_file;
mod value;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use broker_core::Settings;

pub(crate) use self::dispatch_keys::DeadLetterFile;
pub(crate) use self::source::ConfigError;
use self::source::Source;
use crate::listener::{Address, ListenUrl};
use crate::logging::LogSettings;
use crate::{Dispatcher, HttpSettings};

#[derive(Clone)]
pub(crate) struct Config {
    pub(crate) storage: Storage,
    pub(crate) mqtt: Settings,
    pub(crate) log: LogSettings,
    pub(crate) listeners: Vec<Listener>,
    pub(crate) http: Option<Address>,
    pub(crate) http_settings: HttpSettings,
    pub(crate) dispatchers: Vec<Dispatcher>,
    pub(crate) dead_letters: Vec<DeadLetterFile>,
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

#[derive(Clone, Default)]
pub(crate) struct Listener {
    /// Its name in Hrotti's file.
    pub(crate) name: Option<String>,
    pub(crate) url: ListenUrl,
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
            log: LogSettings::default(),
            listeners: vec![Listener::default()],
            http: Some(SocketAddr::from((Ipv4Addr::LOCALHOST, 8080)).into()),
            http_settings: HttpSettings::default(),
            dispatchers: Vec::new(),
            dead_letters: Vec::new(),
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

    /// Every setting, as a file that loads to the same effect once its secrets are filled in.
    pub(crate) fn to_toml(&self) -> String {
        toml_file::write(self)
    }

    /// What an operator should know before relying on these settings, a line each.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let mut warnings = self.ignored.clone();
        let exposed: Vec<_> = (self.listeners.iter())
            .filter(|listener| !listener.url.address().is_loopback())
            .map(|listener| listener.url.to_string())
            .collect();
        if !exposed.is_empty() {
            let exposed = exposed.join(" and ");
            warnings.push(format!(
                "anonymous clients can connect from other machines through {exposed}; \
                 listen on 127.0.0.1 to keep them out"
            ));
        }
        if let Some(address) = self.http.as_ref().filter(|address| !address.is_loopback())
            && self.http_settings.allow_anonymous
        {
            warnings.push(format!("anybody who can reach http://{address} can post messages"));
        }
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

impl From<ListenUrl> for Listener {
    fn from(url: ListenUrl) -> Self {
        Self { name: None, url }
    }
}
