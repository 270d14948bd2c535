//! Writes a JSON value as a field of `COPY`'s text format. The server then reads it by the
//! column's type, so a number keeps all its digits.

use std::borrow::Cow;
use std::io::Write;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::value::RawValue;
use tokio_postgres::types::{Oid, Type};

pub(super) const NULL: &[u8] = b"\\N";

const MAX_DIMENSIONS: u8 = 6;
/// The year 10000, which a time in milliseconds is far past.
const MAX_UNIX_SECONDS: f64 = 253_402_300_800.0;
/// Up to here a float holds every whole number.
const MAX_EXACT_FLOAT: f64 = (1u64 << 53) as f64;

/// The types whose text differs from that of the JSON value that a user would give them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Json,
    Bytes,
    Integer,
    Time,
    Other,
}

impl Kind {
    pub(super) fn of(oid: Oid) -> Self {
        match Type::from_oid(oid) {
            Some(Type::JSON | Type::JSONB) => Self::Json,
            Some(Type::BYTEA) => Self::Bytes,
            Some(Type::INT2 | Type::INT4 | Type::INT8) => Self::Integer,
            Some(Type::TIMESTAMP | Type::TIMESTAMPTZ | Type::DATE) => Self::Time,
            _ => Self::Other,
        }
    }
}

/// Appends the field for the valid JSON text `json`, which came from a message with `payload`.
pub(super) fn write(
    out: &mut Vec<u8>,
    (kind, is_array): (Kind, bool),
    json: &str,
    payload: &[u8],
) -> Result<(), &'static str> {
    match json {
        "null" => out.extend_from_slice(NULL),
        _ if !is_array => write_text(out, &scalar(kind, json, payload)?)?,
        _ if json.starts_with('[') => {
            let mut literal = String::new();
            array(&mut literal, kind, json, MAX_DIMENSIONS)?;
            write_text(out, &literal)?;
        }
        _ => write_text(out, &scalar(Kind::Other, json, payload)?)?,
    }
    Ok(())
}

pub(super) fn write_text(out: &mut Vec<u8>, text: &str) -> Result<(), &'static str> {
    let mut rest = text.as_bytes();
    while let Some(at) = rest.iter().position(|byte| matches!(byte, 0 | b'\\' | 9 | 10 | 13)) {
        out.extend_from_slice(&rest[..at]);
        out.extend_from_slice(match rest[at] {
            b'\\' => b"\\\\",
            b'\t' => b"\\t",
            b'\n' => b"\\n",
            b'\r' => b"\\r",
            _ => return Err("has a NUL character, which PostgreSQL's text cannot hold"),
        });
        rest = &rest[at + 1..];
    }
    out.extend_from_slice(rest);
    Ok(())
}

pub(super) fn write_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    write!(out, "\\{}", hex(bytes)).expect("a vector takes any bytes");
}

fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    "\\x".chars().chain(digits.map(|digit| b"0123456789abcdef"[digit as usize] as char)).collect()
}

/// The text that the type's input function takes.
fn scalar<'a>(kind: Kind, json: &'a str, payload: &[u8]) -> Result<Cow<'a, str>, &'static str> {
    let is_number = json.starts_with(|first: char| first == '-' || first.is_ascii_digit());
    Ok(match kind {
        Kind::Json => json.into(),
        Kind::Integer if is_number => whole_number(json),
        Kind::Time if is_number => unix_time(json)?.into(),
        Kind::Bytes => {
            let text = text_of(json)?;
            // A transform sees a binary payload as base64, and has no other way to hand it on.
            let is_payload =
                str::from_utf8(payload).is_err() && BASE64_STANDARD.encode(payload) == text;
            hex(if is_payload { payload } else { text.as_bytes() }).into()
        }
        _ => text_of(json)?,
    })
}

/// A string's contents, or any other value's JSON.
fn text_of(json: &str) -> Result<Cow<'_, str>, &'static str> {
    match json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        None => Ok(json.into()),
        Some(plain) if !plain.contains('\\') => Ok(plain.into()),
        Some(_) => serde_json::from_str(json).map(Cow::Owned).map_err(|_| "is not valid Unicode"),
    }
}

/// Spells `12.0` and `1e3` as integers. Any other number stays, for the server to refuse.
fn whole_number(json: &str) -> Cow<'_, str> {
    match json.split_once('.') {
        Some((whole, fraction)) if fraction.bytes().all(|digit| digit == b'0') => whole.into(),
        _ if json.contains(['e', 'E']) => match json.parse::<f64>() {
            Ok(n) if n.fract() == 0.0 && n.abs() < MAX_EXACT_FLOAT => n.to_string().into(),
            _ => json.into(),
        },
        _ => json.into(),
    }
}

fn unix_time(json: &str) -> Result<String, &'static str> {
    let seconds = json.parse().ok().filter(|seconds| (0.0..MAX_UNIX_SECONDS).contains(seconds));
    let seconds: f64 =
        seconds.ok_or("is not a time in seconds since 1970; divide milliseconds by 1000")?;
    let micros = Duration::from_micros((seconds * 1e6).round() as u64);
    Ok(humantime::format_rfc3339_micros(SystemTime::UNIX_EPOCH + micros).to_string())
}

/// Appends an array literal. Arrays within it are further dimensions, unless it holds JSON.
fn array(out: &mut String, kind: Kind, json: &str, dimensions: u8) -> Result<(), &'static str> {
    let dimensions = dimensions.checked_sub(1).ok_or("has too many dimensions")?;
    let elements: Vec<&RawValue> = serde_json::from_str(json).map_err(|_| "is not an array")?;
    out.push('{');
    for (index, element) in elements.into_iter().map(RawValue::get).enumerate() {
        out.extend((index > 0).then_some(','));
        if element == "null" {
            out.push_str("NULL");
        } else if element.starts_with('[') && kind != Kind::Json {
            array(out, kind, element, dimensions)?;
        } else {
            let escaped = scalar(kind, element, &[])?.replace('\\', "\\\\").replace('"', "\\\"");
            out.extend(["\"", &escaped, "\""]);
        }
    }
    out.push('}');
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_becomes_the_text_that_its_column_reads() {
        for (column, json, field) in [
            ((Kind::Other, false), r#""a\tb\n\\.""#, Some(r"a\tb\n\\.")),
            ((Kind::Other, false), r#""\\N""#, Some(r"\\N")),
            ((Kind::Other, false), "null", Some(r"\N")),
            ((Kind::Other, false), "0.100000000000000000001", Some("0.100000000000000000001")),
            ((Kind::Other, false), r#""a\u0000""#, None),
            ((Kind::Json, false), r#""a\n""#, Some(r#""a\\n""#)),
            ((Kind::Integer, false), "9007199254740993.00", Some("9007199254740993")),
            ((Kind::Integer, false), "1.5e3", Some("1500")),
            ((Kind::Integer, false), "1.5", Some("1.5")),
            ((Kind::Time, false), "1700000000.25", Some("2023-11-14T22:13:20.250000Z")),
            ((Kind::Time, false), "1700000000250", None),
            ((Kind::Bytes, false), r#""hi""#, Some(r"\\x6869")),
            ((Kind::Bytes, false), r#""/wA=""#, Some(r"\\xff00")),
            (
                (Kind::Other, true),
                r#"[["a\"",null],["}",1]]"#,
                Some(r#"{{"a\\"",NULL},{"}","1"}}"#),
            ),
            ((Kind::Json, true), "[[1]]", Some(r#"{"[1]"}"#)),
            ((Kind::Integer, true), "[[[[[[[1]]]]]]]", None),
        ] {
            let mut out = Vec::new();
            let written = write(&mut out, column, json, b"\xff\0").ok();
            assert_eq!(written.map(|()| str::from_utf8(&out).unwrap()), field, "{json}");
        }
    }
}
