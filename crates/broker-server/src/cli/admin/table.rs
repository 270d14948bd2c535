//! The API's items as tables. Client ids, topics and payloads are escaped for the terminal.
//!
//! Items stay JSON text until a field is wanted: a dead letter holds JSON of any depth.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::{self, Write};
use std::time::Duration;

use bytesize::ByteSize;
use serde_json::value::RawValue;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// A longer text is cut, so that it does not widen every row. `--json` has all of it.
const MAX_CELL_WIDTH: usize = 80;
const LONG_CELL_WIDTH: usize = 400;
/// This much of a text is more than a long cell can show.
pub(super) const LONG_CELL_BYTES: usize = 4 * (LONG_CELL_WIDTH + 2);
const NOTHING: &str = "-";

/// A list of the API, and its columns: heading, dotted path in an item, and kind.
pub(super) struct View {
    pub(super) route: &'static str,
    pub(super) plural: &'static str,
    pub(super) columns: &'static [(&'static str, &'static str, Kind)],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Text,
    /// Text that is never cut.
    Prose,
    /// Text that is cut only after several lines, for a last column.
    Long,
    Json,
    Flag,
    Number,
    Rate,
    Size,
    Seconds,
    /// A clock's offset, in signed milliseconds.
    Skew,
}

/// Columns are as wide as their widest cell so far.
pub(super) struct Table<'a> {
    view: &'a View,
    /// Empty until the headings are printed, with the first item.
    widths: Vec<usize>,
}

impl<'a> Table<'a> {
    pub(super) fn new(view: &'a View) -> Self {
        Self { view, widths: Vec::new() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.widths.is_empty()
    }

    pub(super) fn print(&mut self, items: &[Box<RawValue>], mut out: impl Write) -> io::Result<()> {
        let (columns, mut rows) = (self.view.columns, Vec::<Vec<String>>::new());
        if self.is_empty() && !items.is_empty() {
            self.widths = vec![0; columns.len()];
            rows.push(columns.iter().map(|(heading, ..)| (*heading).into()).collect());
        }
        for item in items {
            rows.push(columns.iter().map(|(_, path, kind)| cell(item, path, *kind)).collect());
        }
        for (index, width) in self.widths.iter_mut().enumerate() {
            *width = rows.iter().map(|row| row[index].width()).fold(*width, usize::max);
        }
        for row in rows {
            let mut line = String::new();
            for ((text, width), (.., kind)) in row.iter().zip(&self.widths).zip(columns) {
                let padding = " ".repeat(width - text.width());
                let is_amount = matches!(
                    kind,
                    Kind::Number | Kind::Rate | Kind::Size | Kind::Seconds | Kind::Skew
                );
                let (left, right) = if is_amount { (&padding, text) } else { (text, &padding) };
                line.extend([left, right, "  "]);
            }
            writeln!(out, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

pub(super) fn cell(item: &RawValue, path: &str, kind: Kind) -> String {
    let shown = path.split('.').try_fold(item, field).and_then(|value| {
        let json = value.get();
        Some(match kind {
            Kind::Text => {
                shorten(printable(&serde_json::from_str::<String>(json).ok()?), MAX_CELL_WIDTH)
            }
            Kind::Long => {
                shorten(printable(&serde_json::from_str::<String>(json).ok()?), LONG_CELL_WIDTH)
            }
            Kind::Prose => printable(&serde_json::from_str::<String>(json).ok()?),
            Kind::Json => shorten(json_line(json), MAX_CELL_WIDTH),
            Kind::Flag => if json.parse().ok()? { "yes" } else { "no" }.into(),
            Kind::Number => json.parse::<u64>().ok()?.to_string(),
            Kind::Rate => format!("{:.1}", json.parse::<f64>().ok()?),
            Kind::Size => ByteSize(json.parse().ok()?).to_string(),
            Kind::Seconds => span(Duration::try_from_secs_f64(json.parse().ok()?).ok()?),
            Kind::Skew => skew(json.parse().ok()?),
        })
    });
    shown.unwrap_or_else(|| NOTHING.into())
}

fn field<'a>(object: &'a RawValue, name: &str) -> Option<&'a RawValue> {
    serde_json::from_str::<BTreeMap<&str, &RawValue>>(object.get()).ok()?.remove(name)
}

/// Formats a duration in its two largest units.
fn span(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ 0..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ 3600..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{:02}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

fn skew(ahead_ms: i64) -> String {
    let sign = match ahead_ms {
        ..=-1000 => "-",
        1000.. => "+",
        _ => "",
    };
    format!("{sign}{}", span(Duration::from_millis(ahead_ms.unsigned_abs())))
}

/// False for what a terminal obeys or hides: controls, direction marks, odd spaces and the like.
fn is_printable(letter: char) -> bool {
    // `escape_debug` escapes a combining mark only at the start, hence the leading `a`.
    letter.is_ascii_graphic()
        || letter == ' '
        || !letter.is_ascii() && format!("a{letter}").escape_debug().count() == 2
}

/// The text itself, or in quotes and escaped if it could be mistaken for anything else.
pub(super) fn printable(text: &str) -> String {
    let is_plain = text.chars().all(is_printable)
        && text.trim() == text
        && !text.starts_with('"')
        && !text.contains("  ")
        && !["", NOTHING].contains(&text);
    if is_plain { text.into() } else { format!("{text:?}") }
}

fn shorten(mut text: String, max_width: usize) -> String {
    let mut width = 0;
    let past = text.char_indices().find(|(_, letter)| {
        width += letter.width().unwrap_or(0).max(1);
        width > max_width
    });
    if let Some((index, _)) = past {
        text.replace_range(index.., "…");
    }
    text
}

/// The same JSON value, on one line and with everything unprintable escaped.
pub(super) fn json_line(json: &str) -> String {
    let mut line = String::with_capacity(json.len());
    for letter in json.chars() {
        match letter {
            // Raw line breaks and tabs occur only between tokens, and the others only in strings.
            '\n' | '\r' | '\t' => line.push(' '),
            _ if is_printable(letter) => line.push(letter),
            _ => letter.encode_utf16(&mut [0; 2]).iter().for_each(|unit| {
                let _ = write!(line, "\\u{unit:04x}");
            }),
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_quoted_only_where_it_could_mislead() {
        for plain in ["pump-7", "a b/c", "선박/हिन्दी", r#"it's "x"\"#] {
            assert_eq!(printable(plain), plain);
        }
        for (text, shown) in [
            ("\x1b[2J", r#""\u{1b}[2J""#),
            ("a\nb\u{9b}\u{7f}", r#""a\nb\u{9b}\u{7f}""#),
            ("a\u{202e}b", r#""a\u{202e}b""#),
            ("a  yes", r#""a  yes""#),
            (" a", r#"" a""#),
            ("-", r#""-""#),
            ("", r#""""#),
        ] {
            assert_eq!(printable(text), shown);
        }
    }

    #[test]
    fn a_json_line_means_what_its_source_did() {
        let source = "{\"a\":\r\n\t[\"é\u{9b}\u{7f}\u{2028}\u{e0041}\\n\"]}";
        let line = json_line(source);
        assert_eq!(line, r#"{"a":   ["é\u009b\u007f\u2028\udb40\udc41\n"]}"#);
        let parse = |json| serde_json::from_str::<serde_json::Value>(json).unwrap();
        assert_eq!(parse(&line), parse(source));
    }
}
