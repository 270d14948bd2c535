//! Counting and deleting the retained messages that match a filter. The core's lock is held for
//! one page of topics at a time.

use axum::extract::State;
use broker_core::admin::RetainedScan;
use broker_runtime::engine::{Engine, blocking};
use serde::{Deserialize, Serialize};
use tracing::info;
use utoipa::ToSchema;

use super::admin;
use super::messages::parse_filter;
use super::retained::Deleted;
use crate::Error;
use crate::http::body::Arguments;
use crate::http::reply::{Json, Reply};

/// Deleting waits for the disk after this many pages, which bounds the open batch.
const PAGES_PER_COMMIT: usize = 64;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RetainedSelection {
    /// An MQTT filter. As for a subscriber, `#` leaves out the topics that start with `$`.
    filter: String,
    /// Only the messages with ids up to this. By default, those that were there before the request.
    through: Option<u64>,
}

/// How many retained messages match.
#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct RetainedCount {
    pub count: u64,
    /// Limits a purge to the messages that were counted.
    pub through: u64,
}

/// How many retained messages a filter matches
///
/// This changes nothing.
#[utoipa::path(
    post, path = "/api/v1/retained/count", operation_id = "countRetained",
    request_body = RetainedSelection, responses(Json<RetainedCount>)
)]
pub(super) async fn count(
    State(engine): State<Engine>,
    Arguments(selection): Arguments<RetainedSelection>,
) -> Reply<Json<RetainedCount>> {
    let mut scan = selection.begin(&engine)?;
    blocking(move || {
        let mut count = 0;
        while !scan.is_done() {
            count += admin(&engine, |admin| admin.count_retained(&mut scan))?;
        }
        // After a crash, the id of a message that was not durable could be given to another.
        settle(&engine)?;
        Ok(Json(RetainedCount { count, through: scan.through() }))
    })
    .await
}

/// Delete the retained messages that a filter matches
///
/// Subscribers are sent nothing.
#[utoipa::path(
    post, path = "/api/v1/retained/purge", operation_id = "purgeRetained",
    request_body = RetainedSelection, responses(Json<Deleted>)
)]
pub(super) async fn purge(
    State(engine): State<Engine>,
    Arguments(selection): Arguments<RetainedSelection>,
) -> Reply<Json<Deleted>> {
    let mut scan = selection.begin(&engine)?;
    blocking(move || {
        let mut deleted = 0;
        while !scan.is_done() {
            for _ in 0..PAGES_PER_COMMIT {
                deleted += admin(&engine, |admin| admin.purge_retained(&mut scan))?;
            }
            settle(&engine)?;
        }
        info!(filter = ?selection.filter, deleted, "an administrator has deleted retained messages");
        Ok(Json(Deleted { deleted }))
    })
    .await
}

impl RetainedSelection {
    fn begin(&self, engine: &Engine) -> Reply<RetainedScan> {
        let filter = parse_filter(&self.filter)?;
        Ok(admin(engine, |admin| admin.scan_retained(filter, self.through))?)
    }
}

fn settle(engine: &Engine) -> Result<(), Error> {
    pollster::block_on(engine.durable(engine.queues(|queues| queues.receipt())?))
}
