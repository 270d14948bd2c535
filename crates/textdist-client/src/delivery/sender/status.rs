//! What a sender can tell about its users and messages.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{DictionaryId, MessageId, Profile, TextType, UserName};

/// A sender at one moment.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Status {
    /// Rises with every change. [`Sender::changed`](crate::Sender::changed) takes it.
    pub revision: u64,
    /// Why the broker is out of reach, if it is. Nobody counts as online meanwhile.
    pub disconnected: Option<String>,
    /// Everyone who has a key, by name.
    pub users: Vec<UserStatus>,
    /// Every unconfirmed message and the last 10,000 others, by id.
    pub messages: Vec<MessageStatus>,
}

/// Someone who has a key.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct UserStatus {
    /// Their name.
    pub name: UserName,
    /// Whether they have logged in, and neither logged out nor had their will published since.
    pub online: bool,
    /// A fault that needs the operator's attention.
    pub problem: Option<Problem>,
}

/// Why a user's texts are held back, or larger than they need be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Problem {
    /// A message in the user's name did not verify, and none has since.
    WrongKey,
    /// The receiver accepts only this other profile, so its texts are held.
    OtherProfile(Profile),
    /// The receiver has this other dictionary, or none, so its texts go without one.
    DictionaryMismatch(Option<DictionaryId>),
    /// The broker does not take a packet as large as this message, which holds up later ones.
    TooLargeForBroker(MessageId),
}

/// One text to one user. Its JSON is what `textdist status --json` prints.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MessageStatus {
    /// The message id.
    pub id: MessageId,
    /// The recipient.
    pub to: UserName,
    /// How far it has got.
    pub state: State,
    /// The app's label.
    #[serde(rename = "type")]
    pub text_type: TextType,
    /// The first 120 characters, which are kept after the text is deleted.
    pub preview: String,
    /// The length of the text.
    pub text_bytes: usize,
    /// The length of its envelope, once it has been sealed.
    pub envelope_bytes: Option<usize>,
    /// When it was stored, in milliseconds since 1970.
    pub stored_unix_ms: u64,
}

/// How far a message has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// On its way, or next in line, to a user who is online.
    Sent,
    /// Waiting in the outbox for its user.
    Offline,
    /// Damaged on its way. It is sent again until it is delivered.
    Tampered,
    /// The receiver's app has taken it.
    Delivered,
    /// Withdrawn by the sender.
    Cancelled,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sent => "sent",
            Self::Offline => "offline",
            Self::Tampered => "tampered",
            Self::Delivered => "delivered",
            Self::Cancelled => "cancelled",
        })
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WrongKey => f.write_str(
                "a message in this name did not verify: the keys differ, or it was forged",
            ),
            Self::OtherProfile(profile) => {
                write!(f, "the receiver is set to the `{profile}` profile, so its texts are held")
            }
            Self::DictionaryMismatch(Some(id)) => {
                write!(f, "dictionary mismatch: the receiver has {id}, so texts go without one")
            }
            Self::DictionaryMismatch(None) => {
                f.write_str("dictionary mismatch: the receiver has none, so texts go without one")
            }
            Self::TooLargeForBroker(id) => {
                write!(
                    f,
                    "message {id} is past the broker's packet limit: raise that, or cancel it"
                )
            }
        }
    }
}
