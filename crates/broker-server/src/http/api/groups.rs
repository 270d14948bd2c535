//! Shared subscription groups.

use axum::extract::{Query, State};
use broker_core::admin::Admin;
use broker_runtime::engine::{Engine, blocking};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Parameters;
use super::backlogs::{Backlog, await_count};
use super::page::{Found, Limit, Page, TextSize, map_listing, scan};
use super::search::{Rank, Ranking, Search};
use crate::http::reply::Reply;

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct GroupQuery {
    /// Only the groups whose filter contains this, in any case. They come sorted, with an exact
    /// match first.
    search: Option<String>,
    /// The previous page's `next`.
    #[param(value_type = String)]
    from: u64,
    /// The most items in a page.
    #[param(inline)]
    limit: Limit,
}

/// A shared subscription.
#[derive(Clone, Serialize, ToSchema)]
pub(super) struct Group {
    filter: String,
    members_connected: u64,
    /// Whether a rewind has yet to send it messages, which `backlog` does not count.
    replaying: bool,
    backlog: Backlog,
}

/// Shared subscription groups
#[utoipa::path(
    get, path = "/api/v1/groups", operation_id = "listGroups",
    params(GroupQuery), responses(Found<Group>)
)]
pub(super) async fn list(
    State(engine): State<Engine>,
    query: Parameters<GroupQuery>,
) -> Reply<Found<Group>> {
    let Query(GroupQuery { search, from, limit }) = query?;
    await_count(&engine).await?;
    let Some(search) = search.map(Search::new) else {
        return Ok(Page::gather(&engine, from, limit, read).await?.into());
    };
    blocking(move || {
        let (mut ranking, mut groups) = (Ranking::new(from, limit), Vec::new());
        scan(&engine, read, |group| {
            if let Some(rank) = rank(&search, &group.filter) {
                ranking.add(rank, (group.filter.clone(), groups.len()));
                groups.push(group);
            }
        })?;
        let describe = |_: &mut Admin<'_>, (_, index): &(_, usize)| Some(groups[*index].clone());
        Ok(Found::describe(&engine, &ranking.finish(), describe)?)
    })
    .await
}

/// Looks at the whole of `$share/NAME/FILTER`, and at `FILTER` alone.
fn rank(search: &Search, shared: &str) -> Option<Rank> {
    let inner = || search.rank(shared.splitn(3, '/').nth(2)?);
    search.rank(shared).or_else(inner)
}

fn read(admin: &mut Admin<'_>, cursor: u64, count: usize) -> (Vec<Group>, Option<u64>) {
    map_listing(admin.groups(cursor, count), |group| Group {
        filter: group.filter.as_str().into(),
        members_connected: group.members_connected,
        replaying: group.is_replaying,
        backlog: group.backlog.into(),
    })
}

impl TextSize for Group {
    fn text_bytes(&self) -> usize {
        self.filter.len()
    }
}
