//! One client's packets, for a watcher that asks again and again.

use std::net::SocketAddr;

use axum::extract::{Query, State};
use broker_core::admin::{TraceError, TraceKind};
use broker_runtime::engine::Engine;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Parameters, admin, rfc3339};
use crate::http::reply::{Json, Refusal, Reply};

/// A page ends once it has this many lines.
const FULL_PAGE_LINES: usize = 2000;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct TraceQuery {
    /// The client id, whichever user has it. The client need not be connected.
    client_id: String,
    /// The previous page's `next`. Without it, the trace is read from now on.
    from: Option<String>,
}

/// The lines of a trace since `from`.
#[derive(Serialize, ToSchema)]
pub(super) struct TracePage {
    items: Vec<TraceLine>,
    /// The `from` to ask with next.
    next: String,
    /// How many lines are missing before these, because the client was too fast.
    lost: u64,
    /// Whether the trace had ended since `from`, so that an unknown number of lines is missing.
    restarted: bool,
}

#[derive(Serialize, ToSchema)]
struct TraceLine {
    #[schema(format = DateTime)]
    time: String,
    direction: Direction,
    /// The packet's type, or null for a note.
    #[schema(required)]
    packet: Option<&'static str>,
    #[schema(required, value_type = Option<String>)]
    address: Option<SocketAddr>,
    /// The packet's type and fields, or the note.
    text: String,
}

/// From the client, to the client, or neither.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Direction {
    In,
    Out,
    Note,
}

/// Follow a client's packets
///
/// The first request starts the trace, and it ends 30 seconds after the last.
#[utoipa::path(
    get, path = "/api/v1/trace", operation_id = "trace",
    params(TraceQuery), responses(Json<TracePage>)
)]
pub(super) async fn read(
    State(engine): State<Engine>,
    query: Parameters<TraceQuery>,
) -> Reply<Json<TracePage>> {
    let Query(TraceQuery { client_id, from }) = query?;
    let bad_cursor =
        |cause: TraceError| Refusal::bad_request(format!("cannot use `from`: {cause}"));
    let from = from.map(|text| text.parse()).transpose().map_err(bad_cursor)?;
    let read =
        |from| admin(&engine, |admin| admin.trace(&client_id, from))?.map_err(Refusal::conflict);
    let mut page = read(from)?;
    while page.lines.len() < FULL_PAGE_LINES {
        tokio::task::yield_now().await;
        let more = read(Some(page.next))?;
        if more.lines.is_empty() || more.lost > 0 {
            break;
        }
        page.lines.extend(more.lines);
        page.next = more.next;
    }
    let items = page.lines.into_iter().map(|line| {
        let (direction, packet) = match line.kind {
            TraceKind::Received(packet) => (Direction::In, Some(packet)),
            TraceKind::Sent(packet) => (Direction::Out, Some(packet)),
            TraceKind::Note => (Direction::Note, None),
        };
        TraceLine {
            time: rfc3339(line.time),
            direction,
            packet,
            address: line.address,
            text: line.text,
        }
    });
    let (items, next) = (items.collect(), page.next.to_string());
    Ok(Json(TracePage { items, next, lost: page.lost, restarted: page.is_restarted }))
}
