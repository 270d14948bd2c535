//! How values are written, as text and as JSON. A client may have chosen any of them, so each is
//! truncated, and escaped so that it cannot forge a line or send commands to a terminal.

use std::borrow::Cow;
use std::fmt::{self, Write as _};

use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::{JsonFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormattedFields};
use tracing_subscriber::registry::LookupSpan;

const MAX_VALUE_BYTES: usize = 1024;

pub(super) fn write_text(
    line: &mut Writer<'_>,
    field: &Field,
    value: &dyn fmt::Debug,
) -> fmt::Result {
    if field.name() != "message" {
        write!(line, "{field}=")?;
    }
    write_value(line, &format!("{value:?}"))
}

fn write_value(line: &mut impl fmt::Write, shown: &str) -> fmt::Result {
    // A string is cut within its quotes, so that it is still clear where the next field starts.
    let text = match (shown.len() > MAX_VALUE_BYTES).then(|| unquote(shown)).flatten() {
        Some(plain) => format!("{:?}", cut(&plain)).into(),
        None => cut(shown),
    };
    write_escaped(line, &text, |line, character| write!(line, "{}", character.escape_default()))
}

/// Writes a JSON object per line. Text recorded with `Debug` loses its extra quotes.
pub(super) struct Json;

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, JsonFields> for Json {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, JsonFields>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        line.write_str(r#"{"timestamp":""#)?;
        SystemTime.format_time(&mut line)?;
        let mut members = Members(format!(r#"","level":"{}""#, event.metadata().level()));
        event.record(&mut members);
        members.add("target", event.metadata().target());
        let spans = context.event_scope().into_iter().flatten().filter_map(|span| {
            let fields = span.extensions().get::<FormattedFields<JsonFields>>()?.parse().ok()?;
            Some((span.name().to_owned(), fields))
        });
        let spans = serde_json::Map::from_iter(spans);
        if !spans.is_empty() {
            members.add("spans", spans);
        }
        write_escaped(&mut line, &members.0, |line, character| {
            write!(line, "\\u{:04x}", character as u32)
        })?;
        line.write_str("}\n")
    }
}

struct Members(String);

impl Members {
    fn add(&mut self, name: &str, value: impl Into<Value>) {
        let _ = write!(self.0, ",{}:{}", Value::from(name), value.into());
    }
}

impl Visit for Members {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let shown = format!("{value:?}");
        self.record_str(field, &unquote(&shown).unwrap_or(shown));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field.name(), cut(value));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field.name(), value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.add(field.name(), value);
    }
}

fn cut(text: &str) -> Cow<'_, str> {
    if text.len() <= MAX_VALUE_BYTES {
        return text.into();
    }
    format!("{}…", &text[..text.floor_char_boundary(MAX_VALUE_BYTES)]).into()
}

/// Undoes `Debug`'s quoting of a string. `None` if `shown` is not a quoted string.
fn unquote(shown: &str) -> Option<String> {
    let (mut rest, mut plain) = (shown.strip_prefix('"')?.chars(), String::new());
    loop {
        plain.push(match rest.next()? {
            '"' => return rest.as_str().is_empty().then_some(plain),
            '\\' => match rest.next()? {
                '0' => '\0',
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                'u' => {
                    let (digits, after) = rest.as_str().strip_prefix('{')?.split_once('}')?;
                    rest = after.chars();
                    char::from_u32(u32::from_str_radix(digits, 16).ok()?)?
                }
                character @ ('"' | '\'' | '\\') => character,
                _ => return None,
            },
            character => character,
        });
    }
}

/// Control characters, Unicode line separators and bidirectional overrides.
fn needs_escape(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn write_escaped<W: fmt::Write>(
    line: &mut W,
    mut text: &str,
    escape: impl Fn(&mut W, char) -> fmt::Result,
) -> fmt::Result {
    while let Some((at, control)) =
        text.char_indices().find(|(_, character)| needs_escape(*character))
    {
        line.write_str(&text[..at])?;
        escape(line, control)?;
        text = &text[at + control.len_utf8()..];
    }
    line.write_str(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(shown: &str) -> String {
        let mut line = String::new();
        write_value(&mut line, shown).unwrap();
        line
    }

    #[test]
    fn control_characters_are_escaped_and_other_text_is_kept() {
        let line = written("배\r\nINFO \u{1b}[2J\u{85}\u{2028}\u{202e}é");
        assert_eq!(line, r"배\r\nINFO \u{1b}[2J\u{85}\u{2028}\u{202e}é");
    }

    #[test]
    fn a_long_value_is_cut_between_characters_and_keeps_its_quotes() {
        assert_eq!(written(&"배".repeat(400)), "배".repeat(341) + "…");
        let quotes = |count| "\"".repeat(count);
        assert_eq!(written(&format!("{:?}", quotes(1024))), format!("{:?}", quotes(1024)));
        assert_eq!(written(&format!("{:?}", quotes(1025))), format!("{:?}", quotes(1024) + "…"));
    }

    #[test]
    fn every_string_is_unquoted_to_itself_and_nothing_else_is_unquoted() {
        let all = String::from_iter('\0'..=char::MAX);
        assert!(unquote(&format!("{all:?}")) == Some(all));
        for other in ["5s", r#"Some("a")"#, r#""a" is "b""#, r#""a"#] {
            assert_eq!(unquote(other), None);
        }
    }
}
