//! The keys of `[http]`.

use super::Config;
use super::keys::{Key, Section};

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
            name: "allow_anonymous",
            read: |config, value| {
                value.boolean().map(|allow| config.http_settings.allow_anonymous = allow)
            },
            show: |config| config.http_settings.allow_anonymous.then_some(true.into()),
        },
    ],
    not_built: &["admin_token_file", "cert", "key"],
};
