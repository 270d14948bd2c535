//! The load generator: many MQTT clients on one thread, far cheaper for each message than a broker.
//!
//! A [`Workload`] says what they do. `wire` and `message` alone know the protocol's bytes, and
//! `connection` alone knows the transport.

mod backlog;
mod connection;
mod generator;
mod login;
mod message;
mod paced;
mod publisher;
mod replay;
mod retained;
mod subscriber;
mod websocket;
mod wire;
mod workload;

pub(super) use self::backlog::Backlog;
pub(super) use self::generator::Generator;
pub(super) use self::login::{abandon_sessions, while_idle};
pub(super) use self::paced::{Latencies, Paced};
pub(super) use self::replay::replay_one_topic;
pub(super) use self::retained::check_retained;
pub(super) use self::workload::{Dialect, PASSWORD, Shape, Workload};
