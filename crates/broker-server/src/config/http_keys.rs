//! The keys of `[http]`, and what an operator should know about them.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use super::Config;
use super::keys::{Key, Section};
use super::value::{Checked, show_path, show_size};

pub(super) const HTTP: Section<Config> = Section {
    name: "http",
    keys: &[
        Key {
            name: "listen",
            read: |config, value| {
                let off = value.choice(&[("off", ())]).is_ok();
                config.http = if off { None } else { Some(value.endpoint()?) };
                Ok(())
            },
            show: |config| {
                Some(config.http.as_ref().map_or("off".into(), ToString::to_string).into())
            },
        },
        Key {
            name: "admin_token_file",
            read: |config, value| {
                value.path().map(|path| config.http_settings.admin_token_file = Some(path))
            },
            show: |config| show_file(&config.http_settings.admin_token_file),
        },
        Key {
            name: "allow_anonymous",
            read: |config, value| {
                value.boolean().map(|allow| config.http_settings.allow_anonymous = allow)
            },
            show: |config| config.http_settings.allow_anonymous.then_some(true.into()),
        },
        Key {
            name: "hosts",
            read: |config, value| value.list(host).map(|names| config.http_settings.hosts = names),
            show: |config| {
                let hosts = &config.http_settings.hosts;
                (!hosts.is_empty()).then(|| hosts.clone().into())
            },
        },
        Key {
            name: "cert",
            read: |config, value| value.path().map(|path| config.http_settings.cert = Some(path)),
            show: |config| show_file(&config.http_settings.cert),
        },
        Key {
            name: "key",
            read: |config, value| value.path().map(|path| config.http_settings.key = Some(path)),
            show: |config| show_file(&config.http_settings.key),
        },
        Key {
            name: "max_connections",
            read: |config, value| {
                let count = NonZeroUsize::new(value.number(1..=1_000_000)?);
                config.http_settings.max_connections = count.expect("it is at least 1");
                Ok(())
            },
            show: |config| Some((config.http_settings.max_connections.get() as i64).into()),
        },
        Key {
            name: "max_connections_per_address",
            read: |config, value| {
                let count = NonZeroUsize::new(value.number(1..=1_000_000)?);
                config.http_settings.max_connections_per_address = count.expect("it is at least 1");
                Ok(())
            },
            show: |config| {
                Some((config.http_settings.max_connections_per_address.get() as i64).into())
            },
        },
        Key {
            name: "max_total_body_bytes",
            read: |config, value| {
                value
                    .size(1..=1 << 40)
                    .map(|bytes| config.http_settings.max_total_body_bytes = bytes)
            },
            show: |config| Some(show_size(config.http_settings.max_total_body_bytes as u64).into()),
        },
    ],
};

fn show_file(path: &Option<PathBuf>) -> Option<toml::Value> {
    path.as_deref().map(|path| show_path(path).into())
}

fn host(name: &str) -> Checked<()> {
    let in_name = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    if !name.is_empty() && name.bytes().all(in_name) {
        return Ok(());
    }
    Err(format!("{name:?} is not a name such as \"broker.example\", with no scheme, port or *"))
}

impl Config {
    pub(super) fn http_warnings(&self) -> Vec<String> {
        let Some(address) = self.http.as_ref().filter(|address| !address.is_loopback()) else {
            return Vec::new();
        };
        let (settings, mut warnings) = (&self.http_settings, Vec::new());
        let scheme = if settings.cert.is_some() { "https" } else { "http" };
        if settings.allow_anonymous {
            warnings.push(format!("anybody who can reach {scheme}://{address} can post messages"));
        }
        if settings.admin_token_file.is_some() && settings.cert.is_none() {
            warnings.push(format!(
                "the admin token reaches http://{address} unencrypted; set cert and key in [http]"
            ));
        }
        warnings
    }
}
