//! `/api/v1`. A change is answered only once it is durable.
//!
//! A change names its client id or topic in its body, since that text can be longer than any URL,
//! or be `..`, which HTTP clients remove from a path.

mod backlogs;
mod backup;
mod bridges;
#[cfg(feature = "cluster")]
mod cluster;
mod dead_letters;
mod description;
mod dispatchers;
mod events;
mod groups;
mod histories;
mod messages;
mod page;
mod publish;
mod retained;
mod retained_filter;
mod schemas;
mod search;
mod sessions;
mod sign_in;
mod sites;
mod stats;
mod topics;
mod trace;
mod waiting;

use std::time::{Duration, Instant, SystemTime};

use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query};
use broker_core::admin::Admin;
use broker_runtime::engine::Engine;
use mqtt_codec::Version;
use utoipa_axum::routes;

pub(super) use self::backlogs::{Backlog, Reader, await_count};
pub(super) use self::bridges::{Bridge, Budget, Lane, Link};
pub(super) use self::description::describe;
pub(super) use self::dispatchers::Dispatcher;
pub(super) use self::histories::History;
pub(super) use self::retained::Bookmarks;
pub(super) use self::schemas::Message;
pub(super) use self::sites::{Site, SiteBacklog, SiteDisk};
pub(crate) use self::stats::Histogram;
pub(super) use self::stats::{Disk, Stats};
#[cfg(feature = "cli")]
pub(crate) use self::{
    histories::Extent, messages::MessagePage, messages::csv, messages::form::StoredMessage,
    page::Page, retained::Deleted, retained_filter::RetainedCount, sessions::Loss,
    waiting::Rewound,
};
use super::access::Audience;
use super::routes::Route;
use super::{App, Endpoint};
use crate::Error;

type Parameters<T> = Result<Query<T>, QueryRejection>;
type Segment<T> = Result<Path<T>, PathRejection>;

/// The routes that each process answers itself.
pub(super) fn local_routes() -> impl Iterator<Item = Route<Endpoint>> {
    let sign_in = [routes!(sign_in::show, sign_in::sign_in), routes!(sign_in::sign_out)];
    let routes = sign_in.into_iter().map(|route| (Audience::Browsers, route));
    #[cfg(feature = "cluster")]
    let routes = routes.chain(cluster::routes());
    routes
}

/// The routes that need the broker's state, and that in a cluster the leader answers.
pub(super) fn broker_routes() -> impl Iterator<Item = Route<App>> {
    let routes = [
        routes!(stats::show),
        routes!(backlogs::list),
        routes!(waiting::show),
        routes!(waiting::skip),
        routes!(waiting::rewind),
        routes!(histories::list),
        routes!(messages::list),
        routes!(messages::export::export),
        routes!(sessions::list_clients),
        routes!(sessions::disconnect),
        routes!(sessions::list),
        routes!(sessions::drop_session),
        routes!(sessions::show_loss),
        routes!(sessions::list_subscriptions),
        routes!(groups::list),
        routes!(publish::publish),
        routes!(topics::list),
        routes!(topics::count),
        routes!(topics::list_children),
        routes!(topics::show),
        routes!(events::list),
        routes!(trace::read),
        routes!(retained::list),
        routes!(retained::show),
        routes!(retained::delete),
        routes!(retained_filter::count),
        routes!(retained_filter::purge),
        routes!(dispatchers::list, dispatchers::drop_by_query),
        routes!(dispatchers::drop_by_path),
        routes!(dead_letters::list, dead_letters::purge_all),
        routes!(dead_letters::count),
        routes!(dead_letters::replay_all),
        routes!(dead_letters::show, dead_letters::purge_one),
        routes!(dead_letters::replay_one),
        routes!(dead_letters::list_queues),
        routes!(bridges::list),
        routes!(bridges::list_lanes),
        routes!(bridges::list_links),
        routes!(sites::list),
        routes!(backup::take),
    ];
    routes.into_iter().map(|route| (Audience::Administrators, route))
}

/// Runs `action` under the core's lock.
fn admin<T>(engine: &Engine, action: impl FnOnce(&mut Admin<'_>) -> T) -> Result<T, Error> {
    let now = Instant::now();
    engine.core(|core| action(&mut core.admin(now)))
}

fn rfc3339(time: SystemTime) -> String {
    broker_core::Rfc3339(time).to_string()
}

fn protocol_name(version: Version) -> String {
    version.to_string().trim_end_matches(".0").into()
}

/// Rounds down to the millisecond, which is the precision of the core's clock.
fn seconds(duration: Duration) -> f64 {
    duration.as_millis() as f64 / 1000.0
}

fn seconds_since(time: SystemTime) -> f64 {
    seconds(time.elapsed().unwrap_or_default())
}

fn seconds_until(time: SystemTime) -> f64 {
    seconds(time.duration_since(SystemTime::now()).unwrap_or_default())
}
