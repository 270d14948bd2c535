//! A place in the history, as users write it, and times as they read them.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use jiff::{Span, SpanRelativeTo};

/// A place in the history. Its text is `earliest`, an RFC 3339 time, a span back from now such as
/// `-1h`, or an offset. Times count to the millisecond.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Position {
    /// The oldest message that is kept.
    Earliest,
    /// This time.
    Time(SystemTime),
    /// This long before now.
    Ago(Duration),
    /// The message with this offset. Offsets rise with time, in steps of any size.
    Offset(u64),
}

/// Text that is not a [`Position`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error(
    "a position is `earliest`, a time with its zone such as 2030-01-31T03:10:00Z, a span back \
     from now such as -1h or -7d, or an offset"
)]
#[non_exhaustive]
pub struct PositionError;

impl FromStr for Position {
    type Err = PositionError;

    fn from_str(text: &str) -> Result<Self, PositionError> {
        let position = if text == "earliest" {
            Some(Self::Earliest)
        } else if text.bytes().all(|byte| byte.is_ascii_digit()) {
            text.parse().ok().map(Self::Offset)
        } else if text.starts_with('-') {
            let length = |span: Span| span.to_duration(SpanRelativeTo::days_are_24_hours());
            let length = text.parse().and_then(length).ok();
            length.map(|length| Self::Ago(whole_ms(length.as_millis().unsigned_abs())))
        } else {
            let time = text.parse::<jiff::Timestamp>().ok();
            let since_1970 = time.map(|time| time.as_millisecond().max(0).unsigned_abs());
            since_1970.map(|ms| Self::Time(SystemTime::UNIX_EPOCH + whole_ms(ms.into())))
        };
        position.ok_or(PositionError)
    }
}

fn whole_ms(ms: u128) -> Duration {
    Duration::from_millis(ms.try_into().unwrap_or(u64::MAX))
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Earliest => f.write_str("earliest"),
            Self::Time(time) => Rfc3339(*time).fmt(f),
            Self::Ago(span) if span.subsec_millis() == 0 => write!(f, "-{}s", span.as_secs()),
            Self::Ago(span) => write!(f, "-{}ms", span.as_millis()),
            Self::Offset(offset) => offset.fmt(f),
        }
    }
}

/// Displays a time in UTC and to the millisecond, as in `2030-01-31T03:10:00.250Z`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[expect(clippy::exhaustive_structs, reason = "it only wraps a time")]
pub struct Rfc3339(pub SystemTime);

impl fmt::Display for Rfc3339 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let since_1970 = self.0.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let ms = since_1970.as_millis().try_into().unwrap_or(i64::MAX);
        write!(f, "{:.3}", jiff::Timestamp::from_millisecond(ms).unwrap_or(jiff::Timestamp::MAX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_is_read_and_written_back() {
        let time = |ms| Position::Time(SystemTime::UNIX_EPOCH + Duration::from_millis(ms));
        for (text, position) in [
            ("earliest", Position::Earliest),
            ("0", Position::Offset(0)),
            ("48213", Position::Offset(48_213)),
            ("-1h", Position::Ago(Duration::from_secs(3600))),
            ("-1h30m", Position::Ago(Duration::from_secs(5400))),
            ("-7d", Position::Ago(Duration::from_secs(7 * 86_400))),
            ("-250ms", Position::Ago(Duration::from_millis(250))),
            ("1970-01-02T00:00:00Z", time(86_400_000)),
            ("1970-01-02 02:00:00.2509+02:00", time(86_400_250)),
            ("1960-01-01T00:00:00Z", time(0)),
        ] {
            assert_eq!(text.parse(), Ok(position), "{text}");
            assert_eq!(position.to_string().parse(), Ok(position), "{text}");
        }
        assert_eq!(time(86_400_000).to_string(), "1970-01-02T00:00:00.000Z");
    }

    #[test]
    fn what_could_be_misread_is_refused() {
        let without_zone = "2030-01-31T03:10:00";
        for text in ["", "1h", "-1", "-1 month", "+5", "03:10", without_zone, &"9".repeat(30)] {
            assert_eq!(text.parse::<Position>(), Err(PositionError), "{text}");
        }
    }
}
