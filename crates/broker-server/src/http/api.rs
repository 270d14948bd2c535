//! `/api/v1`. A change is answered only once it is durable.
//!
//! A client id or a topic can be `..`, which clients tidy out of a path, and longer than any URL. So
//! a change names it in its body.

mod backlogs;
mod backup;
mod bridges;
mod cluster;
mod dead_letters;
mod dispatchers;
mod page;
mod retained;
mod sessions;
mod sign_in;
mod stats;

use std::time::{Duration, Instant, SystemTime};

use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query};
use axum::routing::{delete, get, post};
use broker_core::admin::Admin;
use mqtt_codec::Version;

pub(super) use self::backlogs::{Backlog, Reader, await_count};
pub(super) use self::bridges::Bridge;
use self::dead_letters::Action;
pub(super) use self::dispatchers::Dispatcher;
pub(super) use self::retained::Bookmarks;
pub(super) use self::stats::{Disk, Histogram, Stats};
use super::access::Audience;
use super::routes::Route;
use crate::Error;
use crate::engine::Engine;

type Parameters<T> = Result<Query<T>, QueryRejection>;
type Segment<T> = Result<Path<T>, PathRejection>;

pub(super) fn routes() -> impl Iterator<Item = Route> {
    let all = |action| move |engine, whose| dead_letters::change_all(engine, whose, action);
    let one = |action| move |engine, id, whose| dead_letters::change_one(engine, id, whose, action);
    let entrance = [
        ("/api/v1/sign-in", Audience::Browsers, get(sign_in::show).post(sign_in::sign_in)),
        ("/api/v1/sign-out", Audience::Browsers, post(sign_in::sign_out)),
    ];
    let inside = [
        ("/api/v1/stats", get(stats::show)),
        ("/api/v1/backlogs", get(backlogs::list)),
        ("/api/v1/clients", get(sessions::list_clients)),
        ("/api/v1/clients/disconnect", post(sessions::disconnect)),
        ("/api/v1/sessions", get(sessions::list)),
        ("/api/v1/sessions/drop", post(sessions::drop_session)),
        ("/api/v1/sessions/loss", post(sessions::show_loss)),
        ("/api/v1/subscriptions", get(sessions::list_subscriptions)),
        ("/api/v1/groups", get(sessions::list_groups)),
        ("/api/v1/retained", get(retained::list)),
        ("/api/v1/retained/delete", post(retained::delete)),
        ("/api/v1/dispatchers", get(dispatchers::list).delete(dispatchers::drop_by_query)),
        ("/api/v1/dispatchers/{name}", delete(dispatchers::drop_by_path)),
        ("/api/v1/dead-letters", get(dead_letters::list).delete(all(Action::Purge))),
        ("/api/v1/dead-letters/count", get(dead_letters::count)),
        ("/api/v1/dead-letters/replay", post(all(Action::Replay))),
        ("/api/v1/dead-letters/{id}", get(dead_letters::show).delete(one(Action::Purge))),
        ("/api/v1/dead-letters/{id}/replay", post(one(Action::Replay))),
        ("/api/v1/dead-letter-queues", get(dead_letters::list_queues)),
        ("/api/v1/bridges", get(bridges::list)),
        ("/api/v1/cluster", get(cluster::show)),
        ("/api/v1/cluster/add", post(cluster::add)),
        ("/api/v1/cluster/remove", post(cluster::remove)),
        ("/api/v1/backup", get(backup::take)),
    ];
    entrance.into_iter().chain(inside.map(|(path, own)| (path, Audience::Administrators, own)))
}

/// Runs `action` under the core's lock.
fn admin<T>(engine: &Engine, action: impl FnOnce(&mut Admin<'_>) -> T) -> Result<T, Error> {
    let now = Instant::now();
    engine.core(|core| action(&mut core.admin(now)))
}

fn protocol_name(version: Version) -> String {
    version.to_string().trim_end_matches(".0").into()
}

/// To the millisecond, which is as exact as the core's clock.
fn seconds(duration: Duration) -> f64 {
    duration.as_millis() as f64 / 1000.0
}

fn seconds_since(time: SystemTime) -> f64 {
    seconds(time.elapsed().unwrap_or_default())
}

fn seconds_until(time: SystemTime) -> f64 {
    seconds(time.duration_since(SystemTime::now()).unwrap_or_default())
}
