//! Messages as CSV, in which no text of a publisher's can run as a spreadsheet's formula.

use std::borrow::Cow;
use std::io::{self, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use csv::{QuoteStyle, Terminator, WriterBuilder};

use super::form::StoredMessage;
use crate::http::api::retained::Encoding;

/// Without the byte order mark, Excel reads UTF-8 in the system's old code page.
pub(crate) const HEADER: &str =
    "\u{feff}offset,time,topic,client_id,user,qos,retain,properties,payload,encoding\r\n";

/// Writes a row for each message, which must be in its raw form.
pub(crate) fn write_rows(messages: &[StoredMessage], out: impl Write) -> io::Result<()> {
    // All text is quoted, since some spreadsheets also split at semicolons and tabs.
    let mut writer = WriterBuilder::new()
        .quote_style(QuoteStyle::NonNumeric)
        .terminator(Terminator::CRLF)
        .from_writer(out);
    for message in messages {
        let (payload, encoding) = payload_cell(message);
        writer.write_record([
            &*message.offset.to_string(),
            message.time.as_deref().unwrap_or_default(),
            &as_text(&message.topic),
            &as_text(message.client_id.as_deref().unwrap_or_default()),
            &as_text(message.user.as_deref().unwrap_or_default()),
            &message.qos.to_string(),
            if message.retain { "true" } else { "false" },
            &message.properties.get().replace(';', "\\u003b"),
            &as_text(&payload),
            encoding,
        ])?;
    }
    writer.flush()
}

/// Text with control characters goes as base64: spreadsheets drop them, and terminals obey them.
fn payload_cell(message: &StoredMessage) -> (Cow<'_, str>, &'static str) {
    let is_unfit = |letter: char| letter.is_control() && !matches!(letter, '\t' | '\r' | '\n');
    match message.encoding {
        Encoding::Base64 => (message.payload.as_str().into(), "base64"),
        Encoding::Utf8 if message.payload.contains(is_unfit) => {
            (BASE64_STANDARD.encode(&message.payload).into(), "base64")
        }
        Encoding::Utf8 => (message.payload.as_str().into(), "utf-8"),
    }
}

/// Puts `'` before whatever a spreadsheet could take for a formula: at the start of the text, or after
/// a semicolon, tab or line break, where one that splits at those would start a cell. A `'` in those
/// places gets another, so removing one from each gives back the original.
fn as_text(text: &str) -> String {
    const SEPARATORS: [char; 4] = [';', '\t', '\r', '\n'];
    const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    let mut marked = String::with_capacity(text.len());
    for (index, part) in text.split_inclusive(SEPARATORS).enumerate() {
        let bare = part.trim_matches(|letter: char| letter.is_whitespace() || letter == ';');
        let is_negative_number = bare.starts_with('-')
            && bare.ends_with(|last: char| last.is_ascii_digit())
            && bare.parse::<f64>().is_ok();
        let could_run =
            bare.trim_start_matches(['"', ' ']).starts_with(FORMULA_STARTS) && !is_negative_number;
        if could_run
            || part.starts_with('\'')
            || (index == 0 && part.starts_with(['\t', '\r', '\n']))
        {
            marked.push('\'');
        }
        marked.push_str(part);
    }
    marked
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_could_run_as_a_formula_is_marked_as_text() {
        for plain in ["", "12", "-12", "-0.5", "-1.5e-3", "a=b", "{\"a\":-1}", "선박"] {
            assert_eq!(as_text(plain), plain);
        }
        let signs = ["=1", "+1", "@A1", "-1+1", "-", "-inf", "-A1", " =1", "＝1"];
        for formula in signs.into_iter().chain(["\t1", "\r1", "\n1", "'a"]) {
            assert_eq!(as_text(formula), format!("'{formula}"));
        }
        assert_eq!(as_text("x;=1+1;-2.5\n@a\t'b"), "x;'=1+1;-2.5\n'@a\t''b");
    }
}
