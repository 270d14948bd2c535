#![cfg_attr(feature = "delivery", doc = include_str!("../README.md"))]
#![cfg_attr(not(feature = "delivery"), doc = "The envelope that texts travel in, alone.")]
#![warn(clippy::exhaustive_enums, clippy::exhaustive_structs, unnameable_types)]

mod dictionary;
pub mod envelope;
mod fields;
mod gcm;
mod key;
mod label;

pub use dictionary::{Dictionary, DictionaryError, DictionaryId};
pub use envelope::Profile;
pub use key::{Key, KeyError};
pub use label::{LabelError, MessageId, TextType, UserName};

#[cfg(feature = "delivery")]
mod delivery;
#[cfg(feature = "delivery")]
pub use delivery::{
    Delivery, Error, Item, MessageStatus, Prefix, Problem, Receiver, Sender, Settings, State,
    Status, Text, UserStatus,
};
#[cfg(feature = "delivery")]
pub use mqtt_client;

/// The longest text that can be sent, in bytes: 1 MiB.
pub const MAX_TEXT_BYTES: usize = 1 << 20;
