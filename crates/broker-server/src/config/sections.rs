//! Every key of the TOML file, in the order in which `check` prints them.

use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};

use broker_connectors::bridge::{Bridge, BridgeProtocol, Budget, Lane, Link};
use broker_connectors::dispatcher::{AckBy, BodyFormat, Dispatcher, Sasl};
use broker_core::dispatch::Start;
use broker_core::{History, WhenFull};
use broker_runtime::listener::{Address, ListenUrl};
use broker_runtime::tls::RECORD_BYTES;
use mqtt_codec::{FilterBuf, QoS};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use toml::Value;
use tracing::Level;

use super::format::{Count, Format, IfSet, Parsed, Size, Time};
use super::values::{
    AlwaysOr, BridgeFilter, BridgeUrl, DispatcherFilter, DispatcherUrl, ForeverOr, Headers,
    HostName, MAX_NODE, Name, OffOr, Origin, Password, Pattern, Peers, Prefix, Program, Rate, Text,
};
use super::{Config, DeadLetterFile, Listener};
use crate::cluster::{ClusterSettings, NodeId};
use crate::logging::LogFormat;

/// Each key of a section, with its value unless it is unset.
pub(super) type Keys = Vec<(&'static str, Option<Value>)>;

/// A table of the file, which holds only the keys that the file mentions.
pub(super) trait Section: DeserializeOwned {
    const NAME: &str;
    type Settings;

    /// Changes the settings that the table mentions. Relative paths start from `folder`.
    fn apply(self, settings: &mut Self::Settings, folder: &Path);

    fn show(settings: &Self::Settings) -> Keys;
}

/// Declares a serde struct for each section. A line reads `key: its format => the field it sets`.
macro_rules! sections {
    ($($section:ident($name:literal) for $settings:ty {
        $($(#[$attribute:meta])? $key:ident: $format:ty => $($field:ident).+,)*
    })*) => {$(
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        pub(super) struct $section {
            $($(#[$attribute])? $key: Option<Parsed<$format>>,)*
        }

        impl Section for $section {
            const NAME: &str = $name;
            type Settings = $settings;

            fn apply(self, settings: &mut $settings, folder: &Path) {
                $(if let Some(Parsed(setting)) = self.$key {
                    settings.$($field).+ = <$format>::resolve(setting, folder);
                })*
            }

            fn show(settings: &$settings) -> Keys {
                let name = |key: &'static str| key.trim_start_matches("r#");
                vec![$((name(stringify!($key)), <$format>::show(&settings.$($field).+))),*]
            }
        }
    )*};
}

/// Makes an `Option` field mandatory: serde requires any field that has a `deserialize_with`.
fn required<'de, D: Deserializer<'de>, T: Deserialize<'de>>(value: D) -> Result<T, D::Error> {
    T::deserialize(value)
}

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const TIB: u64 = 1 << 40;
const PIB: u64 = 1 << 50;
const MAX_PACKET: u64 = mqtt_codec::MAX_REMAINING_BYTES as u64;
const MIN_RECORD: u64 = *RECORD_BYTES.start() as u64;
const MAX_RECORD: u64 = *RECORD_BYTES.end() as u64;

const SECOND: u64 = 1000;
const HOUR: u64 = 3600 * SECOND;
const DAY: u64 = 24 * HOUR;
/// MQTT's 32-bit counts of seconds can hold this much.
const CENTURY: u64 = 36_500 * DAY;

type Count16<T> = Count<T, 1, { u16::MAX as u64 }>;
type Count32<T> = Count<T, 1, { u32::MAX as u64 }>;
type File = Option<PathBuf>;
type Flag = IfSet<bool>;
type List<F> = IfSet<Vec<F>>;

sections! {
    Storage("storage") for Config {
        memory: Flag => storage.memory,
        data_dir: PathBuf => storage.data_dir,
        segment_max_bytes: Size<u64, 4096, GIB> => storage.log.segment_max_bytes,
        sync: AlwaysOr<Time<1, DAY>> => storage.log.sync_interval,
        retention: ForeverOr<Time<0, CENTURY>> => mqtt.retention,
        when_full: WhenFull => mqtt.when_full,
        max_backlog_bytes: Option<Size<u64, 1, PIB>> => mqtt.max_backlog_bytes,
        max_group_backlog_bytes: Option<Size<u64, 1, PIB>> => mqtt.max_group_backlog_bytes,
        max_forbidden_bytes: Size<u64, 0, GIB> => mqtt.max_forbidden_bytes,
        max_bytes: Option<Size<u64, MIB, PIB>> => storage.log.max_bytes,
        min_free_bytes: Option<Size<u64, 0, PIB>> => storage.log.min_free_bytes,
    }

    Mqtt("mqtt") for Config {
        max_packet_bytes: Size<usize, 16, MAX_PACKET> => mqtt.max_packet_bytes,
        max_inflight: Count16<NonZeroU16> => mqtt.max_inflight,
        receive_maximum: Count16<NonZeroU16> => mqtt.receive_maximum,
        max_pending_bytes: Size<usize, 1, TIB> => mqtt.max_pending_bytes,
        max_queue_depth: Option<Count32<NonZeroUsize>> => mqtt.max_queue_depth,
        max_total_pending_bytes: Size<usize, 1, TIB> => mqtt.max_total_pending_bytes,
        max_total_unfinished_bytes: Size<usize, 1, TIB> => mqtt.max_total_unfinished_bytes,
        max_total_state_bytes: Size<usize, 1, PIB> => mqtt.max_total_state_bytes,
        max_topic_table_bytes: Size<usize, 0, TIB> => mqtt.max_topic_table_bytes,
        announce_assigned_ids: Flag => mqtt.announces_assigned_ids,
        max_subscriptions: Count32<usize> => mqtt.max_subscriptions,
        max_publish_rate: Option<Count32<NonZeroU32>> => mqtt.max_publish_rate,
        max_topic_levels: Count16<NonZeroUsize> => mqtt.max_topic_levels,
        topic_alias_maximum: Count<u16, 0, 65_535> => mqtt.topic_alias_maximum,
        connect_timeout: Time<1, DAY> => mqtt.connect_timeout,
        max_connections: Count32<usize> => limits.max_connections,
        max_connections_per_address: Count32<usize> => limits.max_connections_per_address,
        max_greeting_bytes: Size<usize, 1, TIB> => limits.max_greeting_bytes,
        will_grace: Time<0, CENTURY> => mqtt.will_grace,
        sys_interval: OffOr<Time<SECOND, DAY>> => mqtt.sys_interval,
        session_expiry: Option<Time<SECOND, CENTURY>> => mqtt.session_expiry,
    }

    Log("log") for Config {
        level: Level => log.level,
        format: LogFormat => log.format,
    }

    Auth("auth") for Config {
        password_file: File => auth.password_file,
        acl_file: File => auth.acl_file,
        allow_anonymous: Option<bool> => auth.allow_anonymous,
        bind_client_ids: Flag => auth.bind_client_ids,
    }

    Http("http") for Config {
        listen: OffOr<Address> => http,
        admin_token_file: File => http_settings.admin_token_file,
        allow_anonymous: Flag => http_settings.allow_anonymous,
        hosts: List<HostName> => http_settings.hosts,
        cert: File => http_settings.cert,
        key: File => http_settings.key,
        max_connections: Count<NonZeroUsize, 1, 1_000_000> => http_settings.max_connections,
        max_connections_per_address: Count<NonZeroUsize, 1, 1_000_000>
            => http_settings.max_connections_per_address,
        max_total_body_bytes: Size<usize, 1, TIB> => http_settings.max_total_body_bytes,
    }

    Cluster("cluster") for ClusterSettings {
        #[serde(deserialize_with = "required")]
        node: Count<NodeId, 1, MAX_NODE> => node,
        #[serde(deserialize_with = "required")]
        peers: Peers => peers,
        listen: Option<Address> => listen,
        #[serde(deserialize_with = "required")]
        secret_file: PathBuf => secret_file,
        cert: File => cert,
        key: File => key,
        ca: File => ca,
        election_timeout: Option<Time<60, { 60 * SECOND }>> => election_timeout,
    }

    ListenerTable("listener") for Listener {
        #[serde(deserialize_with = "required")]
        url: ListenUrl => url,
        cert: File => settings.cert,
        key: File => settings.key,
        client_ca: File => settings.client_ca,
        client_crl: File => settings.client_crl,
        client_cert_optional: Flag => settings.client_cert_optional,
        cert_as_user: Flag => settings.cert_as_user,
        proxy_protocol: Flag => settings.proxy_protocol,
        origins: Option<Vec<Origin>> => settings.origins,
        max_tls_record_bytes: Option<Size<usize, MIN_RECORD, MAX_RECORD>>
            => settings.max_tls_record_bytes,
    }

    HistoryTable("history") for History {
        #[serde(deserialize_with = "required")]
        filters: Vec<FilterBuf> => filters,
        keep: ForeverOr<Time<SECOND, CENTURY>> => keep,
        max_bytes: Option<Size<u64, 1024, PIB>> => max_bytes,
    }

    DispatcherTable("dispatcher") for Dispatcher {
        #[serde(deserialize_with = "required")]
        name: Name => name,
        #[serde(deserialize_with = "required")]
        url: DispatcherUrl => url,
        patterns: List<Pattern> => patterns,
        filters: List<DispatcherFilter> => filters,
        transform: Option<Program> => transform,
        batch: Option<Count16<NonZeroUsize>> => batch,
        format: BodyFormat => format,
        table: Option<Text> => table,
        sasl: Option<Sasl> => sasl,
        max_record_bytes: Option<Size<usize, { 1 << 10 }, { 96 << 20 }>> => max_record_bytes,
        password_file: File => password_file,
        cert: File => cert,
        key: File => key,
        dead_letters: List<Name> => dead_letters,
        start: Start => start,
        attempts: Count16<NonZeroU32> => attempts,
        concurrency: Count16<NonZeroUsize> => concurrency,
        ack: AckBy => ack,
        timeout: Time<1, DAY> => timeout,
        headers: IfSet<Headers> => headers,
        ca: File => ca,
    }

    DeadLetterTable("dead_letter") for DeadLetterFile {
        #[serde(deserialize_with = "required")]
        name: Name => name,
        #[serde(deserialize_with = "required")]
        dir: PathBuf => dir,
        count: Option<Count32<u32>> => count,
        interval: Option<Time<1, { 365 * DAY }>> => interval,
    }

    BridgeTable("bridge") for Bridge {
        #[serde(deserialize_with = "required")]
        name: Name => name,
        url: IfSet<BridgeUrl> => url,
        out: List<BridgeFilter> => outbound,
        r#in: List<BridgeFilter> => inbound,
        local_prefix: IfSet<Prefix> => local_prefix,
        remote_prefix: IfSet<Prefix> => remote_prefix,
        qos: QoS => qos,
        keep_qos0: bool => keep_qos0,
        compress: bool => compress,
        one_session: Flag => one_session,
        budget: Option<Budget> => budget,
        max_bytes_per_second: Option<Rate> => max_bytes_per_second,
        report_interval: OffOr<Time<SECOND, DAY>> => report_interval,
        dead_letters: List<Name> => dead_letters,
        client_id: Option<Text> => client_id,
        username: Option<Text> => username,
        password: Option<Password> => password,
        password_file: File => password_file,
        ca: File => ca,
        cert: File => cert,
        key: File => key,
        alpn: Option<Text> => alpn,
        protocol: BridgeProtocol => protocol,
        max_inflight: Count16<NonZeroU16> => max_inflight,
        keep_alive: Time<SECOND, { 18 * HOUR }> => keep_alive,
        timeout: Time<10, DAY> => timeout,
        min_bytes_per_second: Rate => min_bytes_per_second,
        max_retry_delay: Time<10, DAY> => max_retry_delay,
    }

    LaneTable("bridge.lane") for Lane {
        #[serde(deserialize_with = "required")]
        name: Name => name,
        out: List<BridgeFilter> => outbound,
        r#in: List<BridgeFilter> => inbound,
        local_prefix: Option<Prefix> => local_prefix,
        remote_prefix: Option<Prefix> => remote_prefix,
        qos: Option<QoS> => qos,
        latest_only: Flag => latest_only,
        min_interval: Option<Time<1, { 31 * DAY }>> => min_interval,
        over_budget: Flag => over_budget,
    }

    LinkTable("bridge.link") for Link {
        name: Option<Name> => name,
        #[serde(deserialize_with = "required")]
        url: BridgeUrl => url,
        lanes: Option<Vec<Name>> => lanes,
        budget: Option<Budget> => budget,
        max_bytes_per_second: Option<Rate> => max_bytes_per_second,
    }
}
