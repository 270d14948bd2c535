//! Turns an output into a line of `COPY`.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::fault::shorten;
use super::table::{Column, Table};
use super::value::{self, Kind};
use crate::dispatcher::SinkError;

/// Where outputs come from, which decides what a key with no column leads to.
pub(super) enum Source {
    /// The message's JSON. Only `payload` needs a column.
    Message,
    /// A transform that spells out these keys.
    Transform(HashSet<String>),
}

/// One output at a time, as the JSON text for each of the table's columns.
pub(super) struct Row<'a> {
    table: &'a Table,
    source: &'a Source,
    entries: Vec<(Cow<'a, str>, &'a str)>,
    values: Vec<Option<&'a str>>,
    payload: &'a [u8],
    /// The column that takes the payload as it was sent, and not as JSON.
    payload_column: Option<usize>,
}

impl<'a> Row<'a> {
    pub(super) fn new(table: &'a Table, source: &'a Source) -> Result<Self, SinkError> {
        let payload_column = match source {
            Source::Message => Some(table.find("payload").map_err(|fault| {
                let cause = format!("the table {} {fault} \"payload\"", table.name);
                SinkError::Unavailable(cause + ", which a dispatcher with no transform needs")
            })?),
            Source::Transform(_) => None,
        };
        let values = vec![None; table.columns.len()];
        Ok(Self { table, source, entries: Vec::new(), values, payload: &[], payload_column })
    }

    /// Takes an output of the message with `payload`, which is the batch's `item`.
    pub(super) fn read(
        &mut self,
        item: usize,
        output: &'a str,
        payload: &'a [u8],
    ) -> Result<(), SinkError> {
        let refused = |cause| SinkError::Refused { cause, item: Some(item) };
        serde_json::Deserializer::from_str(output)
            .deserialize_map(Entries(&mut self.entries))
            .map_err(|_| refused("a row must be an object whose keys are columns".into()))?;
        self.values.fill(None);
        self.payload = payload;
        for (key, json) in self.entries.drain(..) {
            match (self.table.find(&key), self.source) {
                (Ok(column), _) => self.values[column] = Some(json),
                (Err(_), Source::Message) => {}
                (Err(fault), Source::Transform(spelled_out)) => {
                    let cause = shorten(&format!("the table {} {fault} {key:?}", self.table.name));
                    let is_awaited = spelled_out.contains(&*key);
                    return Err(if is_awaited {
                        SinkError::Unavailable(cause)
                    } else {
                        refused(cause)
                    });
                }
            }
        }
        Ok(())
    }

    /// Whether each column must be in the `COPY`. One with no default always is, so that rows with
    /// different keys can mostly share a statement.
    pub(super) fn shape(&self) -> impl Iterator<Item = bool> {
        self.fields().map(|(column, json)| json.is_some() || !column.has_default)
    }

    /// Appends the line, or says why the row is bad.
    pub(super) fn write(&self, out: &mut Vec<u8>) -> Result<(), String> {
        for (index, (column, json)) in self.fields().enumerate() {
            let written = match json {
                None if column.has_default => continue,
                Some(json) if self.payload_column == Some(index) => {
                    self.write_payload(out, column, json)
                }
                _ => {
                    let json = json.unwrap_or("null");
                    value::write(out, (column.kind, column.is_array), json, self.payload)
                }
            };
            written
                .map_err(|fault| format!("the value for the column {} {fault}", column.quoted))?;
            out.push(b'\t');
        }
        out.pop_if(|last| *last == b'\t');
        out.push(b'\n');
        Ok(())
    }

    fn fields(&self) -> impl Iterator<Item = (&'a Column, Option<&'a str>)> {
        self.table.columns.iter().zip(self.values.iter().copied())
    }

    fn write_payload(
        &self,
        out: &mut Vec<u8>,
        column: &Column,
        json: &str,
    ) -> Result<(), &'static str> {
        match ((column.kind, column.is_array), str::from_utf8(self.payload)) {
            ((Kind::Bytes, false), _) => {
                value::write_bytes(out, self.payload);
                Ok(())
            }
            (_, Err(_)) if self.table.find("encoding").is_err() => {
                Err("is not UTF-8; make the column bytea, or add the column encoding for base64")
            }
            ((Kind::Other, false), Ok(text)) => value::write_text(out, text),
            ((Kind::Json, false), _) => value::write_text(out, json),
            (column, _) => value::write(out, column, json, self.payload),
        }
    }
}

/// Collects an object's keys, and leaves its values as text.
struct Entries<'a, 'b>(&'b mut Vec<(Cow<'a, str>, &'a str)>);

#[derive(serde::Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Visitor<'a> for Entries<'a, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut entries: A) -> Result<(), A::Error> {
        while let Some((Key(key), json)) = entries.next_entry::<_, &RawValue>()? {
            self.0.push((key, json.get()));
        }
        Ok(())
    }
}
