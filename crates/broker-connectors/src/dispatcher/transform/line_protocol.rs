//! InfluxDB's line protocol: `measurement,tag=value field=1.5,other="text" nanoseconds`.
//!
//! No text can end its element or its line. The protocol has no escape for a line break, so one is
//! written as `\n`, which reads back as those two characters.

use std::fmt::Write;
use std::time::UNIX_EPOCH;

use jaq_json::{Map, Num, Val};

use super::json::excerpt;
use super::meter;
use super::value::MAX_STRING_BYTES;

/// The line for `{measurement, tags, fields, time}`. A tag or field that is null is left out, and
/// so is an empty tag.
pub(super) fn line(point: &Val) -> Result<String, String> {
    let Val::Obj(point) = point else {
        return Err("line_protocol takes {measurement, tags, fields, time}".into());
    };
    let get = |key| point.get(&Val::utf8_str(key)).filter(|value| **value != Val::Null);
    let entries = |key| match get(key) {
        Some(Val::Obj(map)) => Ok(Some(&**map)),
        Some(other) => Err(format!("{key} must be an object, not {}", excerpt(other, 80))),
        None => Ok(None),
    };
    let mut line = escape(get("measurement").ok_or("the point has no measurement")?, ", ")?;
    if line.starts_with('#') {
        return Err("a measurement that starts with # would be read as a comment".into());
    }
    for (key, value) in present(entries("tags")?).filter(|(_, tag)| **tag != Val::utf8_str("")) {
        append(&mut line, &[",", &name(key)?, "=", &name(value)?])?;
    }
    let mut separator = " ";
    for (key, value) in present(entries("fields")?) {
        append(&mut line, &[separator, &name(key)?, "=", &field(value)?])?;
        separator = ",";
    }
    if separator == " " {
        return Err("the point has no fields".into());
    }
    if let Some(time) = get("time") {
        write!(line, " {}", nanoseconds(time)?).expect("a string takes any text");
    }
    Ok(line)
}

/// Escapes a tag's key or value, or a field's key.
pub(super) fn name(text: &Val) -> Result<String, String> {
    escape(text, ",= ")
}

fn present(map: Option<&Map>) -> impl Iterator<Item = (&Val, &Val)> {
    map.into_iter().flatten().filter(|(_, value)| **value != Val::Null)
}

fn append(line: &mut String, parts: &[&str]) -> Result<(), String> {
    line.extend(parts.iter().copied());
    meter::tick(0);
    if line.len() > MAX_STRING_BYTES { Err("the line is too long".into()) } else { Ok(()) }
}

fn escape(text: &Val, special: &str) -> Result<String, String> {
    let escaped = match text {
        Val::TStr(text) => with_backslashes(text, special),
        Val::Num(_) | Val::Bool(_) => text.to_string(),
        _ => return Err(format!("{} cannot be a name or a tag", excerpt(text, 80))),
    };
    // InfluxDB reads a backslash before a separator as its escape, even if it is doubled.
    if escaped.is_empty() || escaped.ends_with('\\') {
        return Err("a name or a tag cannot be empty, or end in a backslash".into());
    }
    Ok(escaped)
}

fn with_backslashes(text: &[u8], special: &str) -> String {
    meter::tick(text.len());
    let mut escaped = String::with_capacity(text.len());
    for character in String::from_utf8_lossy(text).chars() {
        match character {
            '\n' => escaped.push_str("\\n"),
            '\r' => escaped.push_str("\\r"),
            '\t' => escaped.push_str("\\t"),
            _ if character == '\\' || special.contains(character) => {
                escaped.extend(['\\', character])
            }
            _ => escaped.push(character),
        }
    }
    escaped
}

/// Every number is written as a float, so that 1 and 1.5 can follow each other in one field.
fn field(value: &Val) -> Result<String, String> {
    match value {
        Val::Num(Num::Float(number)) if !number.is_finite() => Err(format!("a field is {number}")),
        Val::Num(_) | Val::Bool(_) => Ok(value.to_string()),
        Val::TStr(text) => Ok(format!("\"{}\"", with_backslashes(text, "\""))),
        _ => Err(format!("{} cannot be a field", excerpt(value, 80))),
    }
}

fn nanoseconds(time: &Val) -> Result<String, String> {
    let parse = |text| humantime::parse_rfc3339(text).ok()?.duration_since(UNIX_EPOCH).ok();
    match time {
        Val::Num(Num::Int(_) | Num::BigInt(_)) => Some(time.to_string()),
        Val::TStr(text) => {
            str::from_utf8(text).ok().and_then(parse).map(|at| at.as_nanos().to_string())
        }
        _ => None,
    }
    .ok_or_else(|| {
        format!("{} is neither an RFC 3339 time in UTC nor whole nanoseconds", excerpt(time, 80))
    })
}
