//! Following one client's packets.
//!
//! A trace is a ring of numbered lines for one client id, which any number of watchers read at
//! their own pace. A line that is left out, or overwritten before it is read, leaves a gap in the
//! numbers. A trace ends once nobody has read it for a while.

use std::collections::VecDeque;
use std::fmt::{self, Write};
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use mqtt_codec::{Packet, PacketId};

use super::{Connection, Outgoing};
use crate::budget::Budget;
use crate::message::Message;
use crate::time::Timestamp;

pub(crate) const MAX_TRACES: usize = 16;
const MAX_TRACE_BYTES: usize = 2 << 20;
const MAX_TEXT_BYTES: usize = 1024;
const PAYLOAD_START_BYTES: usize = 64;
/// Lines are formatted under the broker's lock, so a very fast client's are not all kept.
const LINES: Budget = Budget::new(20_000, 20_000);
const UNREAD_LIFETIME: Duration = Duration::from_secs(30);

/// What a line of a trace is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[expect(clippy::exhaustive_enums, reason = "a connection has two directions")]
pub enum TraceKind {
    /// A packet of this type came from the client.
    Received(&'static str),
    /// A packet of this type was queued for the client. It may still wait for the disk.
    Sent(&'static str),
    /// The broker did something that no packet shows, such as closing the connection.
    Note,
}

/// Names a trace. Ids are not reused, so a connection may keep that of a trace which has ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct TraceId(NonZeroU32);

#[derive(Debug)]
pub(crate) struct Line {
    pub(crate) number: u64,
    pub(crate) at: Timestamp,
    pub(crate) peer: Option<SocketAddr>,
    pub(crate) kind: TraceKind,
    pub(crate) text: Box<str>,
}

#[derive(Debug)]
pub(crate) struct Trace {
    pub(crate) id: TraceId,
    pub(crate) started_at: Timestamp,
    pub(crate) lines: VecDeque<Line>,
    pub(crate) next_number: u64,
    client_id: Arc<str>,
    read_at: Timestamp,
    memory_bytes: usize,
    budget: Budget,
}

#[derive(Debug, Default)]
pub(crate) struct Traces {
    all: Vec<Trace>,
    started: u32,
    /// The broker's time, copied here because output is queued by code that has no clock.
    pub(crate) now: Timestamp,
}

impl Traces {
    pub(crate) fn find(&self, client_id: &str) -> Option<TraceId> {
        self.all.iter().find(|trace| *trace.client_id == *client_id).map(|trace| trace.id)
    }

    /// Prolongs the trace of `client_id`, or starts it. Returns `None` if there are too many.
    pub(crate) fn keep(&mut self, client_id: &str) -> Option<&Trace> {
        if self.find(client_id).is_none() && self.all.len() < MAX_TRACES {
            self.started = self.started.wrapping_add(1);
            self.all.push(Trace {
                id: TraceId(NonZeroU32::MIN.saturating_add(self.started)),
                started_at: self.now,
                lines: VecDeque::new(),
                next_number: 0,
                client_id: client_id.into(),
                read_at: self.now,
                memory_bytes: 0,
                budget: LINES,
            });
        }
        let trace = self.all.iter_mut().find(|trace| *trace.client_id == *client_id)?;
        trace.read_at = self.now;
        Some(trace)
    }

    pub(crate) fn tick(&mut self, elapsed: Duration) {
        self.all.retain(|trace| self.now.since(trace.read_at) < UNREAD_LIFETIME);
        self.all.iter_mut().for_each(|trace| trace.budget.refill(elapsed));
    }

    /// Adds a packet other than PUBLISH, as its client will read it: MQTT 3 has fewer fields.
    #[cold]
    pub(super) fn add_reply(&mut self, connection: &mut Connection, packet: &Packet<'_>) {
        let (version, mut bytes) = (connection.negotiated.version, Vec::new());
        let encoded = packet.encode(version, &mut bytes).ok();
        let decoded = encoded.and_then(|_| Packet::decode(&bytes, version, bytes.len()).ok()?);
        let packet = decoded.as_ref().map_or(packet, |(decoded, _)| decoded);
        self.add(connection, TraceKind::Sent(packet.name()), packet);
    }

    /// Adds a PUBLISH that has just been encoded for `connection`.
    #[cold]
    pub(super) fn add_publish(
        &mut self,
        connection: &mut Connection,
        outgoing: &Outgoing<'_>,
        id: Option<PacketId>,
    ) {
        let text = fmt::from_fn(|f| {
            let (Message { topic, payload, .. }, flags) = (outgoing.message, outgoing.first_byte());
            write!(f, "PUBLISH topic={:?} qos={}", topic.as_str(), (flags >> 1) & 0b11)?;
            id.map_or(Ok(()), |id| write!(f, " id={id}"))?;
            for (bit, name) in [(0b1000, " dup"), (0b1, " retain")] {
                f.write_str(if flags & bit == 0 { "" } else { name })?;
            }
            write!(f, " bytes={}", outgoing.payload_bytes())?;
            write_payload(f, payload)
        });
        self.add(connection, TraceKind::Sent("PUBLISH"), &text);
    }

    /// Adds a line to the trace of `connection`, or unmarks the connection if that has ended.
    #[cold]
    pub(super) fn add(
        &mut self,
        connection: &mut Connection,
        kind: TraceKind,
        text: &dyn fmt::Display,
    ) {
        let Some(trace) = self.all.iter_mut().find(|trace| Some(trace.id) == connection.trace)
        else {
            return connection.trace = None;
        };
        let number = trace.next_number;
        trace.next_number += 1;
        if !trace.budget.spend(1) {
            return;
        }
        let mut bounded = BoundedText(String::new());
        if write!(bounded, "{text}").is_err() {
            bounded.0.push('…');
        }
        let line =
            Line { number, at: self.now, peer: connection.peer, kind, text: bounded.0.into() };
        trace.memory_bytes += line.memory_bytes();
        trace.lines.push_back(line);
        while trace.memory_bytes > MAX_TRACE_BYTES
            && let Some(oldest) = trace.lines.pop_front()
        {
            trace.memory_bytes -= oldest.memory_bytes();
        }
    }
}

impl Line {
    fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.text.len()
    }
}

/// A packet as a trace shows it: as in the protocol log, and with the start of its payload.
pub(super) struct Traced<'a>(pub(super) &'a Packet<'a>);

impl fmt::Display for Traced<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)?;
        match self.0 {
            Packet::Publish(publish) => write_payload(f, publish.payload),
            _ => Ok(()),
        }
    }
}

fn write_payload(f: &mut fmt::Formatter<'_>, payload: &[u8]) -> fmt::Result {
    if payload.is_empty() {
        return Ok(());
    }
    let start = &payload[..payload.len().min(PAYLOAD_START_BYTES)];
    f.write_str(" payload=\"")?;
    for chunk in start.utf8_chunks() {
        write!(f, "{}{}", chunk.valid().escape_debug(), chunk.invalid().escape_ascii())?;
    }
    f.write_str(if start.len() < payload.len() { "\"…" } else { "\"" })
}

/// Text that refuses to grow past `MAX_TEXT_BYTES`, which also ends the work of formatting it.
struct BoundedText(String);

impl Write for BoundedText {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let end = text.floor_char_boundary(MAX_TEXT_BYTES - self.0.len());
        self.0.push_str(&text[..end]);
        if end == text.len() { Ok(()) } else { Err(fmt::Error) }
    }
}
