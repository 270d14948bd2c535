//! The broker as its clients see it, driven with a fake clock and no sockets.
//!
//! A test cites the clauses that it checks: `[MQTT-x]` is 3.1.1 and `[MQTT5-x]` is 5.0.

mod harness;

mod access;
mod admin;
mod backlog_limit;
mod bridge_lanes;
mod bridge_session;
mod chaos;
mod conformance;
mod connect;
mod contract;
mod damage;
mod dispatch;
mod events;
mod expiry;
mod field_cases;
mod flow_control;
mod forbidden;
mod full;
mod gates;
mod history;
mod keep_alive;
mod large_messages;
mod limits;
mod many_subscriptions;
mod namesakes;
mod order;
mod properties;
mod publish;
mod retained;
mod session;
mod shared_group;
mod slow_client;
mod snapshot;
mod stats;
mod subscribe;
mod system;
mod text;
mod topic_alias;
mod traps;
mod unreadable;
mod violation;
mod will;
