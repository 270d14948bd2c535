//! A site's report on itself, which its bridge publishes to a topic that no subscriber gets.

use super::State;
use crate::access::split_lane;
use crate::delivery::Client;
use crate::log::{BridgeChange, Record, StoredSite};

/// The topic on which a bridge reports to the Holdfast at its other end, at QoS 0.
pub const REPORT_TOPIC: &str = "$bridge/report";
const MAX_REPORT_BYTES: usize = 4 << 10;
/// The longest client id or user of a site, each of which is repeated in many `$SYS` topics.
const MAX_NAME_BYTES: usize = 256;

/// Stores a report as that of the client's own session, so no site can report as another. It is
/// dropped if there is no room.
#[cold]
pub(super) fn handle(state: &mut State, client: Client, report: &[u8]) {
    let (cx, session) = (&mut state.cx, &state.sessions[client.session]);
    // It has been counted as a message, but no client published it.
    cx.stats.publishes_received -= 1;
    cx.stats.publish_bytes_received -= report.len() as u64;
    let user_bytes = session.owner.shared_user().map_or(0, |user| user.len());
    if !session.is_persistent()
        || report.len() > MAX_REPORT_BYTES
        || session.client_id.len().max(user_bytes) > MAX_NAME_BYTES
    {
        return;
    }
    let (client_id, lane) = split_lane(&session.client_id);
    let site = StoredSite {
        client_id: client_id.into(),
        owner: session.owner.clone(),
        lane: lane.map(Into::into),
        unix_ms: cx.clock.unix_ms(),
        report: report.into(),
    };
    let bridges = &mut state.dispatching.bridges;
    if !bridges.has_room_for(&site)
        || !cx.capacity.admit(&cx.journal, report.len() + client_id.len())
    {
        return;
    }
    // Only a site's first report in each second goes to the disk.
    if bridges.last_report_ms(&site).is_none_or(|last| last / 1000 != site.unix_ms / 1000) {
        cx.journal.append(&Record::Bridge(BridgeChange::Site(site.clone())));
    }
    let is_new = bridges.last_report_ms(&site).is_none();
    let next = is_new.then(|| StoredSite { client_id: "".into(), ..site.clone() });
    bridges.apply(BridgeChange::Site(site));
    if next.is_some_and(|next| !bridges.has_room_for(&next)) {
        tracing::warn!(?client_id, "the list of sites is full, for this site's user or for all");
    }
}
