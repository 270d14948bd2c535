//! Reading the trace of one client id.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;
use std::time::SystemTime;

use super::{Admin, MAX_ITEMS};
use crate::connection::{MAX_TRACES, TraceKind};
use crate::mqtt::State;

/// One line of a trace.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct TraceLine {
    /// When it happened.
    pub time: SystemTime,
    /// The connection's remote address, which tells a client's connections apart.
    pub address: Option<SocketAddr>,
    /// A packet and its direction, or a note.
    pub kind: TraceKind,
    /// The packet's fields, or the note, in about 1 KiB at most. It never has a password.
    pub text: String,
}

/// The lines that have been added to a trace since a cursor.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct TracePage {
    /// The lines, oldest first, with none missing between them.
    pub lines: Vec<TraceLine>,
    /// How many lines are missing before these, because the client was too fast.
    pub lost: u64,
    /// Whether the cursor's trace had ended, so that an unknown number of lines is missing.
    pub is_restarted: bool,
    /// The cursor for the next page.
    pub next: TraceCursor,
}

/// A watcher's place in a trace. It can be written as text, and parsed again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TraceCursor {
    /// Tells the trace from earlier ones of the same client id, also across restarts.
    started_ms: u64,
    number: u64,
}

/// Why a trace cannot be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TraceError {
    /// The most client ids that can be traced at once are being traced.
    #[error(
        "{MAX_TRACES} clients are being traced already; a trace ends 30 seconds after its last reader"
    )]
    TooMany,
    /// The text is not a [`TraceCursor`].
    #[error("that is not a place in a trace")]
    BadCursor,
}

impl Admin<'_> {
    /// Traces every connection that has or asks for `client_id`, until 30 seconds after the last
    /// call, and returns the lines since `from`. With no `from`, the page has one note, which says
    /// whether the client is connected.
    pub fn trace(
        &mut self,
        client_id: &str,
        from: Option<TraceCursor>,
    ) -> Result<TracePage, TraceError> {
        let State { cx, connections, sessions, .. } = &mut *self.state;
        let trace = connections.traces.keep(client_id).ok_or(TraceError::TooMany)?;
        let next = TraceCursor { started_ms: trace.started_at.0, number: trace.next_number };
        let is_ours =
            |from: &TraceCursor| from.started_ms == next.started_ms && from.number <= next.number;
        if let Some(from) = from.filter(is_ours) {
            let first = trace.lines.partition_point(|line| line.number < from.number);
            let start = trace.lines.get(first).map_or(next.number, |line| line.number);
            let run = trace.lines.range(first..).take(MAX_ITEMS).zip(start..);
            let run = run.take_while(|(line, number)| line.number == *number);
            let lines = Vec::from_iter(run.map(|(line, _)| TraceLine {
                time: cx.calendar.date_of(line.at),
                address: line.peer,
                kind: line.kind,
                text: line.text.to_string(),
            }));
            let next = TraceCursor { number: start + lines.len() as u64, ..next };
            return Ok(TracePage { lines, lost: start - from.number, is_restarted: false, next });
        }

        let (id, mut address, mut text) = (trace.id, None, "tracing; the client is not connected");
        for open in sessions.with_client_id(client_id).filter_map(|id| sessions[id].connection) {
            connections[open].trace = Some(id);
            (address, text) = (connections[open].peer, "tracing; the client is connected");
        }
        let time = cx.calendar.date_of(cx.clock.now());
        let lines = vec![TraceLine { time, address, kind: TraceKind::Note, text: text.into() }];
        Ok(TracePage { lines, lost: 0, is_restarted: from.is_some(), next })
    }
}

impl fmt::Display for TraceCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.started_ms, self.number)
    }
}

impl FromStr for TraceCursor {
    type Err = TraceError;

    fn from_str(text: &str) -> Result<Self, TraceError> {
        let (started_ms, number) = text.split_once('-').ok_or(TraceError::BadCursor)?;
        let parse = |part: &str| part.parse().map_err(|_| TraceError::BadCursor);
        Ok(Self { started_ms: parse(started_ms)?, number: parse(number)? })
    }
}
