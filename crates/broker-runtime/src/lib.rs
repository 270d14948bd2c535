#![doc = include_str!("../README.md")]

pub mod auth;
pub mod engine;
mod error;
pub mod events;
mod framing;
pub mod listener;
pub mod local;
pub mod network;
pub mod shutdown;
pub mod text;
pub mod throttle;
pub mod tls;
pub mod websocket;

pub use error::{Error, ListenError};
