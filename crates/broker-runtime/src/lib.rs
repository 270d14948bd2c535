#![doc = include_str!("../README.md")]
#![cfg_attr(
    not(all(feature = "tls", feature = "websocket")),
    allow(dead_code, reason = "the helpers of a transport that is left out")
)]

pub mod auth;
pub mod engine;
mod error;
pub mod events;
mod framing;
pub mod history;
pub mod listener;
pub mod local;
pub mod network;
pub mod origin;
pub mod shutdown;
pub mod text;
pub mod throttle;
pub mod tls;
#[cfg(feature = "websocket")]
mod websocket;
pub mod workers;

pub use error::{Error, ListenError};
