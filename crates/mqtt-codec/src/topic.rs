//! Topic names and topic filters, valid by construction, and matching one against the other.

use std::borrow::Borrow;
use std::str::FromStr;
use std::sync::Arc;

use derive_more::Display;
use thiserror::Error;

const SHARE_PREFIX: &str = "$share/";

/// Why a string is not a topic name or a topic filter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum TopicError {
    /// It has no characters `[MQTT-4.7.3-1]`.
    #[error("it is empty")]
    Empty,
    /// It contains U+0000 `[MQTT-4.7.3-2]`.
    #[error("it contains a null character")]
    NullCharacter,
    /// It does not fit a two-byte length `[MQTT-4.7.3-3]`.
    #[error("it is longer than 65535 bytes")]
    TooLong,
    /// A topic name contains `+` or `#` `[MQTT-4.7.1-1]`.
    #[error("only a filter may contain the wildcards `+` and `#`")]
    WildcardInName,
    /// `#` is not the whole of the last level `[MQTT-4.7.1-2]`.
    #[error("`#` must be the whole of the last level")]
    MisplacedMultiLevelWildcard,
    /// `+` is not the whole of its level `[MQTT-4.7.1-3]`.
    #[error("`+` must be a whole level")]
    MisplacedSingleLevelWildcard,
    /// The group of a shared filter is empty or has a wildcard `[MQTT5-4.8.2-1]` `[MQTT5-4.8.2-2]`.
    #[error("`$share/` must be followed by a group name without wildcards")]
    InvalidShareName,
    /// A shared filter ends after its group `[MQTT5-4.8.2-2]`.
    #[error("`$share/group/` must be followed by a filter")]
    MissingSharedFilter,
    /// The filter inside a shared filter starts with `$share/` too.
    #[error("a shared filter cannot contain another")]
    NestedShare,
}

/// A topic name: where a message is published.
#[derive(Debug, Display, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Topic<'a>(&'a str);

impl<'a> Topic<'a> {
    /// Checks that `name` is a topic name.
    #[inline]
    pub fn new(name: &'a str) -> Result<Self, TopicError> {
        check_length(name)?;
        if !has_null_or_wildcard(name.as_bytes()) {
            Ok(Self(name))
        } else if name.contains('\0') {
            Err(TopicError::NullCharacter)
        } else {
            Err(TopicError::WildcardInName)
        }
    }
}

/// A topic filter: what a subscription asks for.
///
/// ```
/// use mqtt_codec::{Filter, Topic};
///
/// let filter = Filter::new("$share/loggers/ship/+/engine/#")?;
/// assert_eq!(filter.shared(), Some(("loggers", Filter::new("ship/+/engine/#")?)));
/// assert!(filter.matches(Topic::new("ship/7/engine/oil")?));
/// # Ok::<(), mqtt_codec::TopicError>(())
/// ```
#[derive(Debug, Display, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Filter<'a>(&'a str);

impl<'a> Filter<'a> {
    /// Checks that `filter` is a topic filter, and a well-formed shared one if it starts with
    /// `$share/`.
    pub fn new(filter: &'a str) -> Result<Self, TopicError> {
        check_length(filter)?;
        if filter.contains('\0') {
            return Err(TopicError::NullCharacter);
        }
        if let Some(shared) = filter.strip_prefix(SHARE_PREFIX) {
            check_shared(shared)?;
        }
        check_wildcards(filter)?;
        Ok(Self(filter))
    }

    /// Whether the filter contains `+` or `#`.
    #[inline]
    pub fn has_wildcards(self) -> bool {
        has_null_or_wildcard(self.0.as_bytes())
    }

    /// The group name and the inner filter of `$share/group/filter`.
    #[inline]
    pub fn shared(self) -> Option<(&'a str, Filter<'a>)> {
        let (group, inner) = self.0.strip_prefix(SHARE_PREFIX)?.split_once('/')?;
        Some((group, Self(inner)))
    }

    /// Whether a subscription to this filter covers `topic`.
    ///
    /// A leading wildcard does not match a topic that starts with `$` `[MQTT-4.7.2-1]`. A shared
    /// filter matches by its inner filter.
    pub fn matches(self, topic: Topic<'_>) -> bool {
        let Filter(filter) = self.shared().map_or(self, |(_, inner)| inner);
        if topic.0.starts_with('$') && filter.starts_with(['+', '#']) {
            return false;
        }
        let mut levels = topic.0.split('/');
        for wanted in filter.split('/') {
            match (wanted, levels.next()) {
                ("#", _) => return true,
                ("+", Some(_)) => {}
                (_, level) if level == Some(wanted) => {}
                _ => return false,
            }
        }
        levels.next().is_none()
    }

    /// The filter for exactly the topics that both filters match, or `None` if there are none.
    ///
    /// ```
    /// # use mqtt_codec::Filter;
    /// let both = Filter::new("ship/+/engine")?.intersection(Filter::new("ship/7/#")?);
    /// assert_eq!(both.unwrap().as_str(), "ship/7/engine");
    /// # Ok::<(), mqtt_codec::TopicError>(())
    /// ```
    pub fn intersection(self, other: Filter<'_>) -> Option<FilterBuf> {
        let [first, second] =
            [self, other].map(|filter| filter.shared().map_or(filter, |(_, inner)| inner).0);
        let hides_dollar = |a: &str, b: &str| a.starts_with(['+', '#']) && b.starts_with('$');
        if hides_dollar(first, second) || hides_dollar(second, first) {
            return None;
        }
        let (mut first, mut second, mut levels) = (first.split('/'), second.split('/'), Vec::new());
        loop {
            match (first.next(), second.next()) {
                (Some("#"), level) => break levels.extend(level.into_iter().chain(second)),
                (level, Some("#")) => break levels.extend(level.into_iter().chain(first)),
                (None, None) => break,
                (Some("+"), Some(level)) | (Some(level), Some("+")) => levels.push(level),
                (Some(level), Some(same)) if level == same => levels.push(level),
                _ => return None,
            }
        }
        levels.join("/").parse().ok()
    }
}

/// An owned [`Topic`], cheap to clone. It compares and hashes as its string does.
#[derive(Debug, Display, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicBuf(Arc<str>);

/// An owned [`Filter`], cheap to clone. It compares and hashes as its string does.
#[derive(Debug, Display, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FilterBuf(Arc<str>);

/// The conversions between a borrowed type, its owned twin and `str`.
macro_rules! conversions {
    ($borrowed:ident, $owned:ident, $as_borrowed:ident) => {
        impl<'a> $borrowed<'a> {
            /// The text, as it is on the wire.
            #[inline]
            pub const fn as_str(self) -> &'a str {
                self.0
            }

            /// An owned copy.
            pub fn to_buf(self) -> $owned {
                $owned(self.0.into())
            }
        }

        impl $owned {
            /// The text, as it is on the wire.
            #[inline]
            pub fn as_str(&self) -> &str {
                &self.0
            }

            /// The borrowed form, which needs no second check.
            #[inline]
            pub fn $as_borrowed(&self) -> $borrowed<'_> {
                $borrowed(&self.0)
            }
        }

        impl Borrow<str> for $owned {
            #[inline]
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $owned {
            type Err = TopicError;

            fn from_str(text: &str) -> Result<Self, TopicError> {
                $borrowed::new(text).map($borrowed::to_buf)
            }
        }
    };
}

conversions!(Topic, TopicBuf, as_topic);
conversions!(Filter, FilterBuf, as_filter);

#[inline]
fn check_length(text: &str) -> Result<(), TopicError> {
    match u16::try_from(text.len()) {
        Ok(0) => Err(TopicError::Empty),
        Ok(_) => Ok(()),
        Err(_) => Err(TopicError::TooLong),
    }
}

/// Checks the `group/filter` that follows `$share/`.
fn check_shared(shared: &str) -> Result<(), TopicError> {
    let (group, inner) = shared.split_once('/').unwrap_or((shared, ""));
    if group.is_empty() || group.contains(['+', '#']) {
        Err(TopicError::InvalidShareName)
    } else if inner.is_empty() {
        Err(TopicError::MissingSharedFilter)
    } else if inner.starts_with(SHARE_PREFIX) {
        Err(TopicError::NestedShare)
    } else {
        Ok(())
    }
}

fn check_wildcards(filter: &str) -> Result<(), TopicError> {
    let mut levels = filter.split('/').peekable();
    while let Some(level) = levels.next() {
        if level.contains('#') && (level != "#" || levels.peek().is_some()) {
            return Err(TopicError::MisplacedMultiLevelWildcard);
        }
        if level.contains('+') && level != "+" {
            return Err(TopicError::MisplacedSingleLevelWildcard);
        }
    }
    Ok(())
}

/// Looks for U+0000, `+` and `#`, eight bytes at a time, as every PUBLISH comes through here.
#[inline]
fn has_null_or_wildcard(text: &[u8]) -> bool {
    const fn repeated(byte: u8) -> u64 {
        u64::from_ne_bytes([byte; 8])
    }
    const fn has_zero_byte(word: u64) -> bool {
        word.wrapping_sub(repeated(1)) & !word & repeated(0x80) != 0
    }
    let in_word = |word: &[u8; 8]| {
        let word = u64::from_ne_bytes(*word);
        // The two wildcards differ in one bit, so setting it turns `#`, and nothing else, into `+`.
        has_zero_byte(word) | has_zero_byte((word | repeated(b'+' ^ b'#')) ^ repeated(b'+'))
    };
    match text.last_chunk() {
        // The last eight bytes cover the tail that `as_chunks` leaves.
        Some(last) => in_word(last) || text.as_chunks().0.iter().any(in_word),
        None => text.iter().any(|byte| matches!(byte, 0 | b'+' | b'#')),
    }
}
