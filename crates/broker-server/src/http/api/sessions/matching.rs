//! Which sessions a search finds: by client id, then by user or by a subscription's exact filter.

use std::sync::Arc;

use broker_core::admin::{self, Admin, SessionName};
use broker_runtime::engine::Engine;

use crate::Error;
use crate::http::api::page::{map_listing, scan};
use crate::http::api::search::{Rank, Ranked, Ranking, Search};

/// A client id, and its user.
pub(super) type Name = (Arc<str>, Option<Arc<str>>);

/// Ranks the sessions that are `wanted`. Bridges are left out, as they have a list of their own.
pub(super) fn rank(
    engine: &Engine,
    search: &Search,
    mut ranking: Ranking<Name>,
    wanted: impl Fn(&admin::Session) -> bool,
) -> Result<Ranked<Name>, Error> {
    // Looking at every subscription takes longer, so it is done only for what looks like a filter.
    let is_filter = search.text().contains(['/', '+', '#']);
    let step = |admin: &mut Admin<'_>, cursor, count| {
        map_listing(admin.sessions("", cursor, count), |session| {
            let is_subscribed = is_filter && has_subscription(admin, &session, search.text());
            (session, is_subscribed)
        })
    };
    scan(engine, step, |(session, is_subscribed)| {
        if session.is_bridge || !wanted(&session) {
            return;
        }
        let is_of_user = || session.user.as_deref().is_some_and(|user| search.rank(user).is_some());
        let related = || (is_subscribed || is_of_user()).then_some(Rank::Related);
        if let Some(rank) = search.rank(&session.client_id).or_else(related) {
            ranking.add(rank, (session.client_id, session.user));
        }
    })?;
    Ok(ranking.finish())
}

fn has_subscription(admin: &Admin<'_>, session: &admin::Session, filter: &str) -> bool {
    let name = SessionName::exact(&session.client_id, session.user.as_deref());
    let page = |cursor| admin.subscriptions(name, cursor, usize::MAX);
    let mut pages = std::iter::successors(page(0), |last| page(last.next?));
    pages.any(|page| page.items.iter().any(|subscription| subscription.filter.as_str() == filter))
}
