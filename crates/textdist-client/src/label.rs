//! A text's recipient, id and type. Each is valid by construction, so a name is safe as one topic
//! level or a file's stem, and a type as part of a log line.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Why a name, type or id was refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LabelError {
    /// Not a [`UserName`].
    #[error(
        "{0:?} is not a user name: use 1 to 64 bytes, with no spaces and no ASCII punctuation but - _ . @"
    )]
    UserName(String),
    /// Not a [`TextType`].
    #[error("{0:?} is not a type: use 1 to 31 bytes, with no control characters")]
    TextType(String),
    /// Not a [`MessageId`].
    #[error("{0:?} is not a message id: use a whole number below 2^48")]
    MessageId(String),
}

/// A recipient: 1 to 64 bytes in any script, with no spaces and no ASCII punctuation but `-_.@`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct UserName(String);

impl UserName {
    fn is_valid(name: &str) -> bool {
        let allowed = |c: char| match c {
            '-' | '_' | '.' | '@' => true,
            // MQTT lets a broker disconnect over a noncharacter in a topic.
            '\u{fdd0}'..='\u{fdef}' => false,
            _ if c as u32 & 0xfffe == 0xfffe => false,
            _ => !(c.is_ascii_punctuation() || c.is_whitespace() || c.is_control()),
        };
        (1..=64).contains(&name.len()) && name.chars().all(allowed)
    }
}

/// A short label of the app's choosing, such as `order` or `weather`: 1 to 31 bytes.
///
/// The default, `text`, takes no room in a `sealed` envelope; any other takes its length.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct TextType(String);

impl TextType {
    pub(crate) const MAX_BYTES: usize = 31;
    const DEFAULT: &str = "text";

    pub(crate) fn is_default(&self) -> bool {
        self.0 == Self::DEFAULT
    }

    fn is_valid(label: &str) -> bool {
        (1..=Self::MAX_BYTES).contains(&label.len()) && !label.contains(char::is_control)
    }
}

impl Default for TextType {
    fn default() -> Self {
        Self(Self::DEFAULT.into())
    }
}

macro_rules! checked_string {
    ($($name:ident),*) => {$(
        impl $name {
            /// The string itself.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = LabelError;

            fn try_from(mut text: String) -> Result<Self, LabelError> {
                if Self::is_valid(&text) {
                    return Ok(Self(text));
                }
                text.truncate(text.floor_char_boundary(100));
                Err(LabelError::$name(text))
            }
        }

        impl FromStr for $name {
            type Err = LabelError;

            fn from_str(text: &str) -> Result<Self, LabelError> {
                text.to_owned().try_into()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    )*};
}

checked_string!(UserName, TextType);

/// Names one text to one recipient. It has 48 bits, so it is exact as a JSON number.
///
/// A sender's ids rise. Each start continues from the clock, in milliseconds, so that a sender
/// whose state was lost or restored does not give an old id to a new text.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(try_from = "u64")]
pub struct MessageId(u64);

impl MessageId {
    pub(crate) fn to_bytes(self) -> [u8; 6] {
        let [_, _, bytes @ ..] = self.0.to_be_bytes();
        bytes
    }

    pub(crate) fn from_bytes(bytes: [u8; 6]) -> Self {
        Self(bytes.iter().fold(0, |id, &byte| id << 8 | u64::from(byte)))
    }
}

impl From<MessageId> for u64 {
    fn from(id: MessageId) -> Self {
        id.0
    }
}

impl TryFrom<u64> for MessageId {
    type Error = LabelError;

    fn try_from(id: u64) -> Result<Self, LabelError> {
        if id < 1 << 48 { Ok(Self(id)) } else { Err(LabelError::MessageId(id.to_string())) }
    }
}

impl FromStr for MessageId {
    type Err = LabelError;

    fn from_str(text: &str) -> Result<Self, LabelError> {
        text.parse::<u64>().map_err(|_| LabelError::MessageId(text.into()))?.try_into()
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_in_any_script_is_accepted() {
        for name in ["ship-7", "远洋3号", "해양호", "जहाज़", "ops@north.fleet"] {
            assert_eq!(name.parse::<UserName>().unwrap().as_str(), name);
        }
    }

    #[test]
    fn a_name_that_would_change_a_topic_or_a_list_is_refused() {
        for name in
            ["", "a/b", "+", "#", "$SYS", "a,b", "a b", "a\n", "a\0", "\u{ffff}", &"x".repeat(65)]
        {
            assert!(name.parse::<UserName>().is_err(), "{name:?}");
        }
    }

    #[test]
    fn an_id_is_refused_past_48_bits() {
        let largest = MessageId::try_from((1 << 48) - 1).unwrap();
        assert_eq!(MessageId::from_bytes(largest.to_bytes()), largest);
        assert!(MessageId::try_from(1 << 48).is_err());
    }
}
