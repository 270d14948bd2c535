//! JSON into and out of a transform. Numbers that it does not compute with keep their digits.

use std::fmt::{self, Display, Write as _};
use std::io::Write as _;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use broker_core::Rfc3339;
use broker_core::admin::Message;
use jaq_json::{Map, Num, Val};

use super::meter;
use super::value::{BOX_BYTES, MAX_DEPTH, MAX_DIGITS, NODE_BYTES, Value};

/// Builds a transform's input, which equals [`Message::to_json`] parsed, without that detour.
pub(super) struct MessageReader {
    /// Every key, with null.
    blank: Map,
}

impl MessageReader {
    pub(super) fn new() -> Self {
        let keys = [
            "offset",
            "time",
            "topic",
            "client_id",
            "user",
            "qos",
            "retain",
            "properties",
            "payload",
        ];
        Self { blank: keys.into_iter().map(|key| (Val::utf8_str(key), Val::Null)).collect() }
    }

    pub(super) fn read(&self, message: &Message) -> Result<Value, String> {
        let text = |text: &str| Val::utf8_str(text.to_owned());
        let mut object = self.blank.clone();
        meter::need(message.payload.len());
        let payload = match (message.json_payload(), str::from_utf8(&message.payload)) {
            (Some(json), _) => parse_val(json.as_bytes())?,
            (None, Ok(plain)) => text(plain),
            (None, Err(_)) => {
                object.insert(Val::utf8_str("encoding"), Val::utf8_str("base64"));
                Val::utf8_str(BASE64_STANDARD.encode(&message.payload))
            }
        };
        let values = [
            Val::Num(Num::from_integral(message.offset)),
            message.time.map_or(Val::Null, |time| Val::utf8_str(Rfc3339(time).to_string())),
            text(message.topic.as_str()),
            message.client_id.as_deref().map_or(Val::Null, text),
            message.user.as_deref().map_or(Val::Null, text),
            Val::from(isize::from(message.qos.level())),
            Val::Bool(message.retain),
            match message.properties.as_properties().as_bytes() {
                [] => Val::obj(Map::default()),
                _ => parse_val(message.properties_json().as_bytes())?,
            },
            payload,
        ];
        object.values_mut().zip(values).for_each(|(slot, value)| *slot = value);
        Ok(Value::new(Val::obj(object)))
    }
}

/// The error continues a sentence that names the text.
pub(super) fn parse(json: &[u8]) -> Result<Value, String> {
    parse_val(json).map(Value::new)
}

/// jaq's parser has no limits, so a first pass checks the depth and the size that it will meet.
/// That pass also refuses jaq's comments and byte strings.
fn parse_val(json: &[u8]) -> Result<Val, String> {
    let (mut bytes, mut depth, mut digits) = (json.len(), 0u32, 0);
    let mut rest = json.iter();
    while let Some(byte) = rest.next() {
        digits = if byte.is_ascii_digit() { digits + 1 } else { 0 };
        match byte {
            b'"' => {
                while rest.find(|byte| matches!(byte, b'"' | b'\\')) == Some(&b'\\') {
                    rest.next();
                }
                bytes += BOX_BYTES;
            }
            b'[' => (depth, bytes) = (depth + 1, bytes + 2 * BOX_BYTES),
            b'{' => (depth, bytes) = (depth + 1, bytes + 4 * BOX_BYTES),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' | b':' => bytes += 2 * NODE_BYTES,
            b'.' | b'e' | b'E' => bytes += BOX_BYTES,
            b'#' | b'b' => return Err("is not JSON".into()),
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(format!("is nested more than {MAX_DEPTH} deep"));
        } else if digits > MAX_DIGITS {
            return Err(format!("has a number of more than {MAX_DIGITS} digits"));
        }
    }
    meter::need(bytes);
    meter::tick(bytes);
    jaq_json::read::parse_single(json).map_err(|cause| format!("is not JSON: {cause}"))
}

/// The value as strict JSON on one line, unless that takes more than `max_bytes`. JSON has no NaN
/// or infinity, so those become null.
pub(super) fn write(val: &Val, max_bytes: usize) -> Option<String> {
    let mut out = Vec::with_capacity(128);
    write_to(&mut out, val, max_bytes)?;
    Some(String::from_utf8(out).expect("every part is UTF-8"))
}

fn write_to(out: &mut Vec<u8>, val: &Val, max_bytes: usize) -> Option<()> {
    match val {
        Val::Num(Num::Float(number)) if !number.is_finite() => out.extend(b"null"),
        Val::Null | Val::Bool(_) | Val::Num(_) => write!(out, "{val}").ok()?,
        Val::TStr(text) | Val::BStr(text) if out.len() + text.len() <= max_bytes => {
            serde_json::to_writer(&mut *out, &String::from_utf8_lossy(text)).ok()?;
        }
        Val::TStr(_) | Val::BStr(_) => return None,
        Val::Arr(items) => {
            out.push(b'[');
            for (index, item) in items.iter().enumerate() {
                out.extend((index > 0).then_some(b','));
                write_to(out, item, max_bytes)?;
            }
            out.push(b']');
        }
        Val::Obj(map) => {
            out.push(b'{');
            for (index, (key, value)) in map.iter().enumerate() {
                out.extend((index > 0).then_some(b','));
                match key {
                    Val::TStr(_) => write_to(out, key, max_bytes)?,
                    // Only `fromjson` can make such a key.
                    _ => write_to(out, &Val::utf8_str(write(key, max_bytes)?), max_bytes)?,
                }
                out.push(b':');
                write_to(out, value, max_bytes)?;
            }
            out.push(b'}');
        }
    }
    (out.len() <= max_bytes).then_some(())
}

/// The start of a value, for an error. A string is shown without its quotes.
pub(super) fn excerpt(val: &Val, max_chars: usize) -> String {
    match val {
        Val::TStr(text) => abridge(&String::from_utf8_lossy(text), max_chars),
        _ => abridge(val, max_chars),
    }
}

/// The first characters of `whole`, without formatting the rest.
pub(super) fn abridge(whole: &dyn Display, max_chars: usize) -> String {
    struct Start(String, usize);

    impl fmt::Write for Start {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            text.chars().try_for_each(|character| {
                self.1 = self.1.checked_sub(1).ok_or(fmt::Error)?;
                self.0.write_char(character)
            })
        }
    }

    let mut start = Start(String::new(), max_chars);
    if write!(start, "{whole}").is_err() {
        start.0.push('…');
    }
    start.0
}
