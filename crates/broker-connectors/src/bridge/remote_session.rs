//! Updates the stored record of a lane's remote session when the settings may have changed.

use broker_core::dispatch::BridgeSession;

use super::forwarder::invalidate;
use super::plan::Plan;

/// How many past topic prefixes a bridge remembers for each broker.
const MAX_PREFIXES: usize = 8;

/// Records this run's settings. `client_id` is the lane's at the remote broker.
pub(super) fn record_settings(session: &mut BridgeSession<'_>, plan: &Plan, client_id: &str) {
    let old = session.remote_session();
    let mut new = old.clone();
    new.client_id = client_id.into();
    // All links lead to one broker, so it is the same while any of them is as before.
    if !plan.urls.contains(&old.url) {
        new.url.clone_from(&plan.urls[0]);
    }
    // A new local session restarts its packet ids, and a different remote session has missed the
    // PUBRELs that went to the previous one.
    new.has_own_ids &= session.exists() && new.url == old.url && new.client_id == old.client_id;
    new.filters.retain(|filter| !plan.mapping.remote_filters.contains(filter));
    new.filters.extend(plan.mapping.remote_filters.iter().cloned());
    if old.has_own_ids && old.client_id != new.client_id {
        tracing::warn!(
            bridge = ?plan.key,
            earlier_client_id = ?old.client_id,
            "client_id has changed, and the remote broker keeps the earlier session and its \
             messages; unless another bridge has that id, go back to it to fetch them, and then \
             drop that session there",
        );
    }
    if old.has_own_ids && old.url != new.url {
        tracing::warn!(
            bridge = ?plan.key,
            earlier_url = %old.url,
            client_id = ?old.client_id,
            "url has changed; if it leads to another broker, the earlier one keeps this bridge's \
             session and its messages, so go back to fetch them, and then drop that session there",
        );
    }
    if plan.is_guest() {
        if !old.filters.is_empty() {
            tracing::warn!(
                bridge = ?plan.key,
                client_id = ?old.client_id,
                "one_session is on, and the remote broker keeps this lane's earlier session and its \
                 messages; turn it off to fetch them, or drop that session there",
            );
        }
        new.has_own_ids = true;
    }
    if !session.exists() {
        let mut markers = session.markers();
        invalidate(&mut markers.tokens);
        session.set_markers(&markers);
    }
    session.set_remote_session(&new);
    let mut prefixes = session.prefixes();
    remember(&mut prefixes.local, &plan.bridge.local_prefix);
    remember(&mut prefixes.remote, &plan.bridge.remote_prefix);
    session.set_prefixes(&prefixes);
    let mut ceded = session.ceded();
    // Copies may still wait under a filter that this lane has lost, so its present ones do not matter.
    let urgent =
        Vec::from_iter(plan.mappings[..plan.rank].iter().flat_map(|lane| &lane.remote_filters));
    ceded.retain(|filter| urgent.contains(&filter) && old.client_id == new.client_id);
    session.set_ceded(&ceded);
}

fn remember(prefixes: &mut Vec<String>, latest: &str) {
    prefixes.retain(|prefix| prefix != latest);
    prefixes.push(latest.into());
    prefixes.drain(..prefixes.len().saturating_sub(MAX_PREFIXES));
}
