//! The keys of `[auth]` and `[[listener]]`.

use std::path::PathBuf;

use super::keys::{Key, Section};
use super::value::{Checked, show_path};
use super::{Config, Listener};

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
    ],
};

pub(super) fn check_listener(listener: &Listener, _earlier: &[Listener]) -> Checked<()> {
    listener.tls_files().map(drop).map_err(|cause| cause.to_string())
}

fn show_file(path: &Option<PathBuf>) -> Option<toml::Value> {
    path.as_deref().map(|path| show_path(path).into())
}
