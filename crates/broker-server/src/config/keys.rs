//! Every key of the TOML file, with its range. Reading, `check` and error hints all use this table.

use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::time::Duration;

use broker_core::WhenFull;

use super::Config;
use super::auth_keys::AUTH;
use super::http_keys::HTTP;
use super::value::{Checked, Value, show_choice, show_duration, show_path, show_size};
use crate::logging::{LogFormat, LogLevel, Targets};

/// A key that sets part of a `T`.
pub(super) struct Key<T> {
    pub(super) name: &'static str,
    pub(super) read: fn(&mut T, &Value<'_>) -> Checked<()>,
    /// `None` while the key is unset.
    pub(super) show: fn(&T) -> Option<toml::Value>,
}

pub(super) struct Section<T: 'static> {
    pub(super) name: &'static str,
    pub(super) keys: &'static [Key<T>],
}

pub(super) const SECTIONS: [Section<Config>; 5] = [STORAGE, MQTT, LOG, AUTH, HTTP];

/// The most that four bytes of remaining length can say.
const MAX_REMAINING_LENGTH: u64 = 268_435_455;
const GIB: u64 = 1 << 30;
const MAX_SIZE: u64 = GIB << 20;
pub(super) const DAY: Duration = Duration::from_hours(24);
/// A century, which MQTT's 32-bit counts of seconds can hold.
const MAX_INTERVAL: Duration = DAY.saturating_mul(36_500);

const MAX_COUNT: u64 = u32::MAX as u64;
pub(super) const MAX_QUEUE_DEPTH: u64 = MAX_COUNT;

const WHEN_FULL: &[(&str, WhenFull)] =
    &[("refuse", WhenFull::Refuse), ("drop-oldest", WhenFull::DropOldest)];

const STORAGE: Section<Config> = Section {
    name: "storage",
    keys: &[
        Key {
            name: "memory",
            read: |config, value| value.boolean().map(|memory| config.storage.memory = memory),
            show: |config| config.storage.memory.then_some(true.into()),
        },
        Key {
            name: "data_dir",
            read: |config, value| value.path().map(|dir| config.storage.data_dir = dir),
            show: |config| Some(show_path(&config.storage.data_dir).into()),
        },
        Key {
            name: "segment_max_bytes",
            read: |config, value| {
                value.size(4096..=GIB).map(|bytes| config.storage.log.segment_max_bytes = bytes)
            },
            show: |config| Some(show_size(config.storage.log.segment_max_bytes).into()),
        },
        Key {
            name: "sync",
            read: |config, value| {
                let interval = value.duration_or("always", Duration::from_millis(1)..=DAY);
                interval.map(|interval| config.storage.log.sync_interval = interval)
            },
            show: |config| {
                Some(config.storage.log.sync_interval.map_or("always".into(), show_duration).into())
            },
        },
        Key {
            name: "retention",
            read: |config, value| {
                let retention = value.duration_or("forever", Duration::ZERO..=MAX_INTERVAL);
                retention.map(|retention| config.mqtt.retention = retention)
            },
            show: |config| {
                Some(config.mqtt.retention.map_or("forever".into(), show_duration).into())
            },
        },
        Key {
            name: "when_full",
            read: |config, value| value.choice(WHEN_FULL).map(|way| config.mqtt.when_full = way),
            show: |config| Some(show_choice(WHEN_FULL, config.mqtt.when_full).into()),
        },
        Key {
            name: "max_backlog_bytes",
            read: |config, value| {
                value.size(1..=MAX_SIZE).map(|bytes| config.mqtt.max_backlog_bytes = Some(bytes))
            },
            show: |config| config.mqtt.max_backlog_bytes.map(|bytes| show_size(bytes).into()),
        },
        Key {
            name: "max_group_backlog_bytes",
            read: |config, value| {
                let bytes = value.size(1..=MAX_SIZE);
                bytes.map(|bytes| config.mqtt.max_group_backlog_bytes = Some(bytes))
            },
            show: |config| config.mqtt.max_group_backlog_bytes.map(|bytes| show_size(bytes).into()),
        },
        Key {
            name: "max_forbidden_bytes",
            read: |config, value| {
                value.size(0..=GIB).map(|bytes| config.mqtt.max_forbidden_bytes = bytes)
            },
            show: |config| Some(show_size(config.mqtt.max_forbidden_bytes).into()),
        },
        Key {
            name: "max_bytes",
            read: |config, value| {
                let range = 1 << 20..=MAX_SIZE;
                value.size(range).map(|bytes| config.storage.log.max_bytes = Some(bytes))
            },
            show: |config| config.storage.log.max_bytes.map(|bytes| show_size(bytes).into()),
        },
        Key {
            name: "min_free_bytes",
            read: |config, value| {
                value
                    .size(0..=MAX_SIZE)
                    .map(|bytes| config.storage.log.min_free_bytes = Some(bytes))
            },
            show: |config| config.storage.log.min_free_bytes.map(|bytes| show_size(bytes).into()),
        },
    ],
};

const MQTT: Section<Config> = Section {
    name: "mqtt",
    keys: &[
        Key {
            name: "max_packet_bytes",
            read: |config, value| {
                let range = 16..=MAX_REMAINING_LENGTH;
                value.size(range).map(|bytes| config.mqtt.max_packet_bytes = bytes)
            },
            show: |config| Some(show_size(config.mqtt.max_packet_bytes as u64).into()),
        },
        Key {
            name: "max_inflight",
            read: |config, value| positive(value).map(|count| config.mqtt.max_inflight = count),
            show: |config| Some(u32::from(config.mqtt.max_inflight.get()).into()),
        },
        Key {
            name: "receive_maximum",
            read: |config, value| positive(value).map(|count| config.mqtt.receive_maximum = count),
            show: |config| Some(u32::from(config.mqtt.receive_maximum.get()).into()),
        },
        Key {
            name: "max_pending_bytes",
            read: |config, value| {
                value.size(1..=1024 * GIB).map(|bytes| config.mqtt.max_pending_bytes = bytes)
            },
            show: |config| Some(show_size(config.mqtt.max_pending_bytes as u64).into()),
        },
        Key {
            name: "max_queue_depth",
            read: |config, value| {
                config.mqtt.max_queue_depth = NonZeroUsize::new(value.number(1..=MAX_QUEUE_DEPTH)?);
                Ok(())
            },
            show: |config| config.mqtt.max_queue_depth.map(|depth| (depth.get() as i64).into()),
        },
        Key {
            name: "max_total_pending_bytes",
            read: |config, value| {
                value.size(1..=1024 * GIB).map(|bytes| config.mqtt.max_total_pending_bytes = bytes)
            },
            show: |config| Some(show_size(config.mqtt.max_total_pending_bytes as u64).into()),
        },
        Key {
            name: "max_total_unfinished_bytes",
            read: |config, value| {
                let size = value.size(1..=1024 * GIB);
                size.map(|bytes| config.mqtt.max_total_unfinished_bytes = bytes)
            },
            show: |config| Some(show_size(config.mqtt.max_total_unfinished_bytes as u64).into()),
        },
        Key {
            name: "max_total_state_bytes",
            read: |config, value| {
                value.size(1..=MAX_SIZE).map(|bytes| config.mqtt.max_total_state_bytes = bytes)
            },
            show: |config| Some(show_size(config.mqtt.max_total_state_bytes as u64).into()),
        },
        Key {
            name: "announce_assigned_ids",
            read: |config, value| {
                value.boolean().map(|is_on| config.mqtt.announces_assigned_ids = is_on)
            },
            show: |config| config.mqtt.announces_assigned_ids.then_some(true.into()),
        },
        Key {
            name: "max_subscriptions",
            read: |config, value| {
                value.number(1..=MAX_COUNT).map(|count| config.mqtt.max_subscriptions = count)
            },
            show: |config| Some((config.mqtt.max_subscriptions as i64).into()),
        },
        Key {
            name: "max_publish_rate",
            read: |config, value| {
                config.mqtt.max_publish_rate = NonZeroU32::new(value.number(1..=MAX_COUNT)?);
                Ok(())
            },
            show: |config| config.mqtt.max_publish_rate.map(|rate| rate.get().into()),
        },
        Key {
            name: "max_topic_levels",
            read: |config, value| {
                positive(value).map(|levels| config.mqtt.max_topic_levels = levels.into())
            },
            show: |config| Some((config.mqtt.max_topic_levels.get() as i64).into()),
        },
        Key {
            name: "topic_alias_maximum",
            read: |config, value| {
                value.count(0).map(|count| config.mqtt.topic_alias_maximum = count)
            },
            show: |config| Some(u32::from(config.mqtt.topic_alias_maximum).into()),
        },
        Key {
            name: "connect_timeout",
            read: |config, value| {
                let range = Duration::from_millis(1)..=DAY;
                value.duration(range).map(|timeout| config.mqtt.connect_timeout = timeout)
            },
            show: |config| Some(show_duration(config.mqtt.connect_timeout).into()),
        },
        Key {
            name: "max_connections",
            read: |config, value| {
                value.number(1..=MAX_COUNT).map(|count| config.limits.max_connections = count)
            },
            show: |config| Some((config.limits.max_connections as i64).into()),
        },
        Key {
            name: "max_connections_per_address",
            read: |config, value| {
                let count = value.number(1..=MAX_COUNT);
                count.map(|count| config.limits.max_connections_per_address = count)
            },
            show: |config| Some((config.limits.max_connections_per_address as i64).into()),
        },
        Key {
            name: "max_greeting_bytes",
            read: |config, value| {
                value.size(1..=1024 * GIB).map(|bytes| config.limits.max_greeting_bytes = bytes)
            },
            show: |config| Some(show_size(config.limits.max_greeting_bytes as u64).into()),
        },
        Key {
            name: "will_grace",
            read: |config, value| {
                let range = Duration::ZERO..=MAX_INTERVAL;
                value.duration(range).map(|grace| config.mqtt.will_grace = grace)
            },
            show: |config| Some(show_duration(config.mqtt.will_grace).into()),
        },
        Key {
            name: "sys_interval",
            read: |config, value| {
                let interval = value.duration_or("off", Duration::from_secs(1)..=DAY);
                interval.map(|interval| config.mqtt.sys_interval = interval)
            },
            show: |config| {
                Some(config.mqtt.sys_interval.map_or("off".into(), show_duration).into())
            },
        },
        Key {
            name: "session_expiry",
            read: |config, value| {
                let range = Duration::from_secs(1)..=MAX_INTERVAL;
                value.duration(range).map(|expiry| config.mqtt.session_expiry = Some(expiry))
            },
            show: |config| config.mqtt.session_expiry.map(|expiry| show_duration(expiry).into()),
        },
    ],
};

const LEVELS: &[(&str, LogLevel)] = &[
    ("error", LogLevel::Error),
    ("warn", LogLevel::Warn),
    ("info", LogLevel::Info),
    ("debug", LogLevel::Debug),
    ("protocol", LogLevel::Protocol),
];
const FORMATS: &[(&str, LogFormat)] = &[("text", LogFormat::Text), ("json", LogFormat::Json)];

const LOG: Section<Config> = Section {
    name: "log",
    keys: &[
        Key {
            name: "level",
            read: |config, value| {
                config.log.level = value.choice(LEVELS)?;
                // Hrotti's targets would discard lines that this level asks for.
                config.log.targets = Targets::default();
                Ok(())
            },
            show: |config| Some(show_choice(LEVELS, config.log.level).into()),
        },
        Key {
            name: "format",
            read: |config, value| value.choice(FORMATS).map(|format| config.log.format = format),
            show: |config| Some(show_choice(FORMATS, config.log.format).into()),
        },
    ],
};

pub(super) fn positive(value: &Value<'_>) -> Checked<NonZeroU16> {
    Ok(NonZeroU16::new(value.count(1)?).expect("the count is at least 1"))
}
