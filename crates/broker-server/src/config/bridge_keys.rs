//! The keys of `[[bridge]]`.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use broker_connectors::bridge::{self, Bridge, BridgeProtocol};
use mqtt_client::BrokerUrl;
use mqtt_codec::QoS;

use super::DeadLetterFile;
use super::keys::{DAY, Key, Section, positive};
use super::value::{Checked, Value, show_choice, show_duration, show_list, show_path};
use crate::dispatcher::check_name;
use crate::dispatcher::endpoint::HIDDEN;

const PROTOCOLS: &[(&str, BridgeProtocol)] = &[
    ("auto", BridgeProtocol::Auto),
    ("5", BridgeProtocol::V5),
    ("3.1.1", BridgeProtocol::V3_1_1),
    ("3.1.1-plain", BridgeProtocol::V3_1_1Plain),
];
const SHORTEST: Duration = Duration::from_millis(10);

pub(super) const BRIDGE: Section<Bridge> = Section {
    name: "bridge",
    keys: &[
        Key {
            name: "name",
            read: |own, value| text(value, check_name).map(|name| own.name = name),
            show: |own| show_text(&own.name),
        },
        Key {
            name: "url",
            read: |own, value| text(value, |url| parse_url(url).map(drop)).map(|url| own.url = url),
            show: |own| Some(show_url(&parse_url(&own.url).ok()?).into()),
        },
        Key {
            name: "out",
            read: |own, value| value.list(bridge::filter).map(|list| own.outbound = list),
            show: |own| show_list(&own.outbound),
        },
        Key {
            name: "in",
            read: |own, value| value.list(bridge::filter).map(|list| own.inbound = list),
            show: |own| show_list(&own.inbound),
        },
        Key {
            name: "local_prefix",
            read: |own, value| {
                text(value, bridge::check_prefix).map(|text| own.local_prefix = text)
            },
            show: |own| show_text(&own.local_prefix),
        },
        Key {
            name: "remote_prefix",
            read: |own, value| {
                text(value, bridge::check_prefix).map(|text| own.remote_prefix = text)
            },
            show: |own| show_text(&own.remote_prefix),
        },
        Key {
            name: "qos",
            read: |own, value| {
                own.qos = QoS::from_level(value.number(1..=2)?).expect("1 and 2 are levels");
                Ok(())
            },
            show: |own| Some(own.qos.level().into()),
        },
        Key {
            name: "keep_qos0",
            read: |own, value| value.boolean().map(|keep| own.keep_qos0 = keep),
            show: |own| Some(own.keep_qos0.into()),
        },
        Key {
            name: "compress",
            read: |own, value| value.boolean().map(|compress| own.compress = compress),
            show: |own| Some(own.compress.into()),
        },
        Key {
            name: "dead_letters",
            read: |own, value| value.list(check_name).map(|list| own.dead_letters = list),
            show: |own| show_list(&own.dead_letters),
        },
        Key {
            name: "client_id",
            read: |own, value| value.text().map(|id| own.client_id = Some(id.into())),
            show: |own| own.client_id.as_deref().map(Into::into),
        },
        Key {
            name: "username",
            read: |own, value| value.text().map(|name| own.username = Some(name.into())),
            show: |own| own.username.as_deref().map(Into::into),
        },
        Key {
            name: "password",
            read: |own, value| text(value, check_unhidden).map(|text| own.password = Some(text)),
            show: |own| own.password.as_ref().map(|_| HIDDEN.into()),
        },
        Key {
            name: "password_file",
            read: |own, value| value.path().map(|path| own.password_file = Some(path)),
            show: |own| show_file(&own.password_file),
        },
        Key {
            name: "ca",
            read: |own, value| value.path().map(|path| own.ca = Some(path)),
            show: |own| show_file(&own.ca),
        },
        Key {
            name: "cert",
            read: |own, value| value.path().map(|path| own.cert = Some(path)),
            show: |own| show_file(&own.cert),
        },
        Key {
            name: "key",
            read: |own, value| value.path().map(|path| own.key = Some(path)),
            show: |own| show_file(&own.key),
        },
        Key {
            name: "protocol",
            read: |own, value| value.choice(PROTOCOLS).map(|protocol| own.protocol = protocol),
            show: |own| Some(show_choice(PROTOCOLS, own.protocol).into()),
        },
        Key {
            name: "max_inflight",
            read: |own, value| positive(value).map(|count| own.max_inflight = count),
            show: |own| Some(u32::from(own.max_inflight.get()).into()),
        },
        Key {
            name: "keep_alive",
            read: |own, value| {
                let range = Duration::from_secs(1)..=Duration::from_hours(18);
                value.duration(range).map(|time| own.keep_alive = time)
            },
            show: |own| Some(show_duration(own.keep_alive).into()),
        },
        Key {
            name: "timeout",
            read: |own, value| value.duration(SHORTEST..=DAY).map(|time| own.timeout = time),
            show: |own| Some(show_duration(own.timeout).into()),
        },
        Key {
            name: "min_bytes_per_second",
            read: |own, value| {
                let rate = NonZeroU32::new(value.size(1..=1 << 30)?);
                own.min_bytes_per_second = rate.expect("the rate is at least 1");
                Ok(())
            },
            show: |own| Some(own.min_bytes_per_second.get().into()),
        },
        Key {
            name: "max_retry_delay",
            read: |own, value| {
                value.duration(SHORTEST..=DAY).map(|time| own.max_retry_delay = time)
            },
            show: |own| Some(show_duration(own.max_retry_delay).into()),
        },
    ],
};

pub(super) fn check_bridge(
    bridge: &Bridge,
    earlier: &[Bridge],
    queues: &[DeadLetterFile],
) -> Checked<()> {
    let name = &bridge.name;
    let address = |own: &Bridge| parse_url(&own.url).ok().map(|url| url.to_string());
    let is_rival = |other: &&Bridge| {
        bridge.client_id.is_some()
            && other.client_id == bridge.client_id
            && address(other) == address(bridge)
    };
    let unknown =
        bridge.dead_letters.iter().find(|own| queues.iter().all(|queue| queue.name != **own));
    let outcome = match (earlier.iter().find(is_rival), unknown) {
        _ if earlier.iter().any(|other| other.name == *name) => {
            Err("there is another of that name".into())
        }
        (Some(rival), _) => {
            Err(format!("{:?} has the same client_id at the same far end", rival.name))
        }
        (_, Some(queue)) => Err(format!("no [[dead_letter]] is called {queue:?}")),
        (None, None) => bridge.check(),
    };
    outcome.map_err(|reason| format!("{name:?}: {reason}"))
}

fn text(value: &Value<'_>, check: fn(&str) -> Checked<()>) -> Checked<String> {
    value.text().and_then(|text| check(text).map(|()| text.into()))
}

fn parse_url(text: &str) -> Checked<BrokerUrl> {
    check_unhidden(text)?;
    text.parse().map_err(|cause: mqtt_client::UrlError| cause.to_string())
}

fn check_unhidden(text: &str) -> Checked<()> {
    if text.contains(HIDDEN) {
        return Err("`check` has hidden a part of this; write the real value".into());
    }
    Ok(())
}

fn show_url(url: &BrokerUrl) -> String {
    let shown = bridge::without_query(url);
    let shown = if shown == url.to_string() { shown } else { format!("{shown}?{HIDDEN}") };
    match url.credentials() {
        Some(_) => shown.replacen("://", &format!("://{HIDDEN}@"), 1),
        None => shown,
    }
}

fn show_text(text: &str) -> Option<toml::Value> {
    (!text.is_empty()).then(|| text.into())
}

fn show_file(path: &Option<PathBuf>) -> Option<toml::Value> {
    path.as_deref().map(|path| show_path(path).into())
}
