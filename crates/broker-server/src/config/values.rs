//! The formats that belong to particular settings: choices, names, addresses and secrets.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::num::{NonZeroU32, NonZeroU64};

use broker_connectors::bridge::{self, BridgeProtocol, Budget, Period};
use broker_connectors::dispatcher::endpoint::{self, HIDDEN};
use broker_connectors::dispatcher::{self, AckBy, BodyFormat, Sasl, Transform};
use broker_core::dispatch::Start;
use broker_core::{Position, WhenFull};
use broker_runtime::listener::{Address, ListenUrl};
use broker_runtime::origin::check_origin;
use mqtt_client::{BrokerUrl, UrlError};
use mqtt_codec::{FilterBuf, QoS};
use toml::Value;
use tracing::Level;

use super::format::{Checked, Count, Format, Size, expected, text};
use crate::cluster::NodeId;
use crate::logging::LogFormat;

pub(super) const MAX_NODE: NodeId = u32::MAX as NodeId;

/// Implements `Format` for each enum. Its words match in any letter case.
macro_rules! choices {
    ($($name:ident { $($word:literal => $variant:ident),* })*) => {$(
        impl Format for $name {
            type Setting = Self;

            fn read(value: &Value) -> Checked<Self> {
                $(if is_word(value, $word) { return Ok(Self::$variant); })*
                Err(format!("{:?} is not one of {}", text(value)?, [$($word),*].join(", ")))
            }

            fn show(choice: &Self) -> Option<Value> {
                $(if *choice == Self::$variant { return Some($word.into()); })*
                None
            }
        }
    )*};
}

choices! {
    WhenFull { "refuse" => Refuse, "drop-oldest" => DropOldest }
    Level { "error" => ERROR, "warn" => WARN, "info" => INFO, "debug" => DEBUG, "protocol" => TRACE }
    LogFormat { "text" => Text, "json" => Json }
    BodyFormat { "json" => Json, "lines" => Lines }
    AckBy { "auto" => Auto, "body" => Body, "status" => Status }
    Period { "day" => Day, "month" => Month }
    Sasl { "plain" => Plain, "scram-sha-256" => ScramSha256, "scram-sha-512" => ScramSha512 }
    BridgeProtocol { "auto" => Auto, "5" => V5, "3.1.1" => V3_1_1, "3.1.1-plain" => V3_1_1Plain }
}

/// Declares formats that take either a word, which means `None`, or a value in the format `F`. An
/// error ends with `$hint` and then the word.
macro_rules! word_or {
    ($($name:ident: $word:literal, $hint:literal;)*) => {$(
        pub(super) struct $name<F>(PhantomData<F>);

        impl<F: Format> Format for $name<F> {
            type Setting = Option<F::Setting>;

            fn read(value: &Value) -> Checked<Self::Setting> {
                let setting = (!is_word(value, $word)).then(|| F::read(value));
                setting.transpose().map_err(|cause| format!("{cause}{} {:?}", $hint, $word))
            }

            fn show(setting: &Self::Setting) -> Option<Value> {
                setting.as_ref().map_or(Some($word.into()), F::show)
            }
        }
    )*};
}

word_or! {
    AlwaysOr: "always", ", or";
    ForeverOr: "forever", ", or";
    OffOr: "off", "; to turn it off, write";
}

/// Declares formats for strings that must pass a check. `=> function` hides the secrets in one.
macro_rules! strings {
    ($($name:ident: $check:expr $(=> $hide:expr)?,)*) => {$(
        pub(super) struct $name;

        impl Format for $name {
            type Setting = String;

            fn read(value: &Value) -> Checked<String> {
                let text = text(value)?;
                $check(text).map(|_| text.into())
            }

            fn show(text: &String) -> Option<Value> {
                $(let text = $hide(text)?;)?
                Some(text.to_string().into())
            }
        }
    )*};
}

strings! {
    Text: Checked::Ok,
    Name: dispatcher::check_name,
    HostName: check_host_name,
    Origin: |origin| check_origin(origin).map_err(|cause| format!("{origin:?}: {cause}")),
    Pattern: dispatcher::pattern,
    DispatcherFilter: dispatcher::filter,
    DispatcherUrl: dispatcher::show_url => |url: &str| dispatcher::show_url(url).ok(),
    Program: Transform::new,
    BridgeFilter: bridge::filter,
    BridgeUrl: parse_bridge_url => show_bridge_url,
    Prefix: bridge::check_prefix,
    Password: check_not_hidden => |_| Some(HIDDEN),
}

/// Implements `Format` through `FromStr` and `Display`.
macro_rules! parsed {
    ($($name:ident),*) => {$(
        impl Format for $name {
            type Setting = Self;

            fn read(value: &Value) -> Checked<Self> {
                text(value)?.parse::<Self>().map_err(|cause| cause.to_string())
            }

            fn show(setting: &Self) -> Option<Value> {
                Some(setting.to_string().into())
            }
        }
    )*};
}

parsed!(Address, ListenUrl);

impl Format for FilterBuf {
    type Setting = Self;

    fn read(value: &Value) -> Checked<Self> {
        let text = text(value)?;
        text.parse().map_err(|cause| format!("cannot use the filter {text:?}: {cause}"))
    }

    fn show(filter: &Self) -> Option<Value> {
        Some(filter.as_str().into())
    }
}

/// `latest`, or a position in the history. The default, which ignores histories, has no spelling.
impl Format for Start {
    type Setting = Self;

    fn read(value: &Value) -> Checked<Self> {
        let position = match value {
            _ if is_word(value, "latest") => return Ok(Self::Latest),
            _ if is_word(value, "earliest") => Ok(Position::Earliest),
            Value::Integer(offset) => offset.to_string().parse(),
            Value::Datetime(time) => time.to_string().parse(),
            _ => text(value)?.trim().parse(),
        };
        position
            .map(Self::History)
            .map_err(|cause| format!("give \"latest\" or a position; {cause}"))
    }

    fn show(start: &Self) -> Option<Value> {
        match start {
            Self::Latest => Some("latest".into()),
            Self::History(position) => Some(position.to_string().into()),
            _ => None,
        }
    }
}

impl Format for QoS {
    type Setting = Self;

    fn read(value: &Value) -> Checked<Self> {
        Ok(Self::from_level(Count::<u8, 0, 2>::read(value)?).expect("0 to 2 are levels"))
    }

    fn show(qos: &Self) -> Option<Value> {
        Some(qos.level().into())
    }
}

type BudgetBytes = Size<NonZeroU64, 1000, { 1 << 50 }>;

impl Format for Budget {
    type Setting = Self;

    fn read(value: &Value) -> Checked<Self> {
        let hint = "write it as { bytes = \"5MB\", per = \"day\" }, or with \"month\"";
        let table = value.as_table().filter(|table| table.len() == 2).ok_or(hint)?;
        let (bytes, per) = table.get("bytes").zip(table.get("per")).ok_or(hint)?;
        let bytes = BudgetBytes::read(bytes).map_err(|cause| format!("bytes: {cause}"))?;
        Ok(Self::new(bytes, Period::read(per).map_err(|cause| format!("per: {cause}"))?))
    }

    fn show(budget: &Self) -> Option<Value> {
        let (bytes, per) = (BudgetBytes::show(&budget.bytes)?, Period::show(&budget.per)?);
        Some(BTreeMap::from([("bytes", bytes), ("per", per)]).into())
    }
}

/// Bytes a second, read as a size and printed as a plain number.
pub(super) struct Rate;

impl Format for Rate {
    type Setting = NonZeroU32;

    fn read(value: &Value) -> Checked<NonZeroU32> {
        Size::<_, 1, { 1 << 30 }>::read(value)
    }

    fn show(rate: &NonZeroU32) -> Option<Value> {
        Some(rate.get().into())
    }
}

/// HTTP headers. Their values are secrets.
pub(super) struct Headers;

impl Format for Headers {
    type Setting = Vec<(String, String)>;

    fn read(value: &Value) -> Checked<Self::Setting> {
        let kind = "a table such as { Name = \"value\" }";
        let mut headers = BTreeMap::new();
        for (name, value) in value.as_table().ok_or_else(|| expected(kind, value))? {
            endpoint::header(name, text(value)?)?;
            headers.insert(name.clone(), text(value)?.to_owned());
        }
        Ok(Vec::from_iter(headers))
    }

    fn show(headers: &Self::Setting) -> Option<Value> {
        Some(BTreeMap::from_iter(headers.iter().map(|(name, _)| (name.as_str(), HIDDEN))).into())
    }
}

/// The address of each node of a cluster, by its number.
pub(super) struct Peers;

impl Format for Peers {
    type Setting = BTreeMap<NodeId, String>;

    fn read(value: &Value) -> Checked<Self::Setting> {
        let hint = "write it as { 1 = \"10.0.0.1:7883\", 2 = \"10.0.0.2:7883\" }";
        let mut peers = BTreeMap::new();
        for (name, address) in value.as_table().ok_or(hint)? {
            let id = name.parse().ok().filter(|id| (1..=MAX_NODE).contains(id));
            let id = id.ok_or_else(|| format!("{name:?} is not a node's number, from 1 up"))?;
            if peers.insert(id, text(address)?.trim().to_owned()).is_some() {
                return Err(format!("node {id} is named twice"));
            }
        }
        Ok(peers)
    }

    fn show(peers: &Self::Setting) -> Option<Value> {
        let pairs = peers.iter().map(|(id, address)| (id.to_string(), address.as_str()));
        Some(BTreeMap::from_iter(pairs).into())
    }
}

fn is_word(value: &Value, word: &str) -> bool {
    value.as_str().is_some_and(|text| text.trim().eq_ignore_ascii_case(word))
}

fn check_host_name(name: &str) -> Checked<()> {
    let in_name = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    if !name.is_empty() && name.bytes().all(in_name) {
        return Ok(());
    }
    Err(format!("{name:?} is not a name such as \"broker.example\", with no scheme, port or *"))
}

fn check_not_hidden(text: &str) -> Checked<()> {
    if text.contains(HIDDEN) {
        return Err("`check` has hidden a part of this; write the real value".into());
    }
    Ok(())
}

pub(super) fn parse_bridge_url(text: &str) -> Checked<BrokerUrl> {
    check_not_hidden(text)?;
    text.parse().map_err(|cause: UrlError| cause.to_string())
}

fn show_bridge_url(text: &str) -> Option<String> {
    let url = parse_bridge_url(text).ok()?;
    let shown = bridge::without_query(&url);
    let shown = if shown == url.to_string() { shown } else { format!("{shown}?{HIDDEN}") };
    Some(match url.credentials() {
        Some(_) => shown.replacen("://", &format!("://{HIDDEN}@"), 1),
        None => shown,
    })
}
