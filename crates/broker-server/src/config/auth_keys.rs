//! The keys of `[auth]` and `[[listener]]`, and what an operator should know about them.

use std::path::PathBuf;

use super::keys::{Key, Section};
use super::value::{Checked, show_path, show_size};
use super::{Config, Listener};
use crate::tls::RECORD_BYTES;
use crate::websocket::check_origin;

pub(super) const AUTH: Section<Config> = Section {
    name: "auth",
    keys: &[
        Key {
            name: "password_file",
            read: |config, value| value.path().map(|path| config.auth.password_file = Some(path)),
            show: |config| show_file(&config.auth.password_file),
        },
        Key {
            name: "acl_file",
            read: |config, value| value.path().map(|path| config.auth.acl_file = Some(path)),
            show: |config| show_file(&config.auth.acl_file),
        },
        Key {
            name: "allow_anonymous",
            read: |config, value| {
                value.boolean().map(|allow| config.auth.allow_anonymous = Some(allow))
            },
            show: |config| {
                // Written back unasked, `true` would outlast the adding of a password file.
                let auth = &config.auth;
                auth.allow_anonymous.or(auth.has_passwords().then_some(false)).map(Into::into)
            },
        },
        Key {
            name: "bind_client_ids",
            read: |config, value| value.boolean().map(|on| config.auth.bind_client_ids = on),
            show: |config| config.auth.bind_client_ids.then_some(true.into()),
        },
    ],
};

pub(super) const LISTENER: Section<Listener> = Section {
    name: "listener",
    keys: &[
        Key {
            name: "url",
            read: |own, value| value.endpoint().map(|url| own.url = url),
            show: |own| Some(own.url.to_string().into()),
        },
        Key {
            name: "cert",
            read: |own, value| value.path().map(|path| own.settings.cert = Some(path)),
            show: |own| show_file(&own.settings.cert),
        },
        Key {
            name: "key",
            read: |own, value| value.path().map(|path| own.settings.key = Some(path)),
            show: |own| show_file(&own.settings.key),
        },
        Key {
            name: "client_ca",
            read: |own, value| value.path().map(|path| own.settings.client_ca = Some(path)),
            show: |own| show_file(&own.settings.client_ca),
        },
        Key {
            name: "client_crl",
            read: |own, value| value.path().map(|path| own.settings.client_crl = Some(path)),
            show: |own| show_file(&own.settings.client_crl),
        },
        Key {
            name: "client_cert_optional",
            read: |own, value| value.boolean().map(|on| own.settings.client_cert_optional = on),
            show: |own| own.settings.client_cert_optional.then_some(true.into()),
        },
        Key {
            name: "cert_as_user",
            read: |own, value| value.boolean().map(|on| own.settings.cert_as_user = on),
            show: |own| own.settings.cert_as_user.then_some(true.into()),
        },
        Key {
            name: "proxy_protocol",
            read: |own, value| value.boolean().map(|on| own.settings.proxy_protocol = on),
            show: |own| own.settings.proxy_protocol.then_some(true.into()),
        },
        Key {
            name: "origins",
            read: |own, value| {
                let check =
                    |text: &str| check_origin(text).map_err(|why| format!("{text:?}: {why}"));
                value.list(check).map(|origins| own.settings.origins = Some(origins))
            },
            show: |own| own.settings.origins.clone().map(Into::into),
        },
        Key {
            name: "max_tls_record_bytes",
            read: |own, value| {
                let range = *RECORD_BYTES.start() as u64..=*RECORD_BYTES.end() as u64;
                value.size(range).map(|bytes| own.settings.max_tls_record_bytes = Some(bytes))
            },
            show: |own| own.settings.max_tls_record_bytes.map(|max| show_size(max as u64).into()),
        },
    ],
};

pub(super) fn check_listener(listener: &Listener, _earlier: &[Listener]) -> Checked<()> {
    listener.tls_files().map(drop).map_err(|cause| cause.to_string())
}

fn show_file(path: &Option<PathBuf>) -> Option<toml::Value> {
    path.as_deref().map(|path| show_path(path).into())
}

impl Config {
    pub(super) fn access_warnings(&self) -> Vec<String> {
        let urls = |is_meant: fn(&Listener) -> bool| {
            let listeners = self.listeners.iter().filter(|listener| is_meant(listener));
            let urls: Vec<_> = (listeners.filter(|one| !one.settings.requires_certificate()))
                .map(|listener| listener.url.to_string())
                .collect();
            (!urls.is_empty()).then(|| urls.join(" and "))
        };
        let (auth, mut warnings) = (&self.auth, Vec::new());
        if auth.is_open() {
            warnings.extend(urls(Listener::is_exposed).map(|urls| {
                format!(
                    "anonymous clients can connect from other machines through {urls}; take \
                     allow_anonymous away, or listen on 127.0.0.1, to keep them out"
                )
            }));
            let for_any_site = urls(|one| one.url.is_websocket() && one.settings.origins.is_none());
            warnings.extend(for_any_site.map(|urls| {
                format!("any site's web page can connect through {urls}; list your own in origins")
            }));
        } else if auth.allows_anonymous() {
            let shut = urls(|one| one.is_exposed() && one.settings.client_ca.is_none());
            warnings.extend(shut.map(|urls| {
                format!(
                    "only this machine may connect through {urls}; set a password_file, or open the \
                     broker to everybody with --allow-anonymous or allow_anonymous = true in [auth]"
                )
            }));
        }
        if !auth.has_passwords() && !self.listeners.iter().any(|one| one.settings.cert_as_user) {
            if !auth.allows_anonymous() {
                let cause = "allow_anonymous is false, and there is no password_file";
                warnings.push(format!("no client can connect: {cause}"));
            } else if auth.acl_file.is_some() {
                warnings.push(
                    "the ACL takes user names on trust, since there is no password_file".into(),
                );
            }
            if auth.bind_client_ids {
                warnings.push("bind_client_ids has no effect, since nothing verifies users".into());
            }
        }
        warnings
    }
}

impl Listener {
    /// Whether other machines can reach it, be it through a load balancer.
    fn is_exposed(&self) -> bool {
        !self.url.address().is_loopback() || self.settings.proxy_protocol
    }
}
