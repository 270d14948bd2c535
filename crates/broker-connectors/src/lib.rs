#![doc = include_str!("../README.md")]

pub mod bridge;
mod connectors;
pub mod dead_letter;
pub mod dispatcher;
pub mod envelope;

pub use connectors::Connectors;
