//! A site's report on itself, which its bridge publishes to a topic that no subscriber gets.

use super::State;
use crate::access::split_lane;
use crate::delivery::Client;
use crate::log::{BridgeChange, Record, StoredSite};

/// The topic on which a bridge reports to the Holdfast at its other end, at QoS 0.
pub const REPORT_TOPIC: &str = "$bridge/report";
const MAX_REPORT_BYTES: usize = 8 << 10;

/// Stores a report as that of the client's own session, so no site can report as another. It is
/// dropped if there is no room.
#[cold]
pub(super) fn handle(state: &mut State, client: Client, report: &[u8]) {
    let (cx, session) = (&mut state.cx, &state.sessions[client.session]);
    // It has been counted as a message, but no client published it.
    cx.stats.publishes_received -= 1;
    cx.stats.publish_bytes_received -= report.len() as u64;
    let (client_id, lane) = split_lane(&session.client_id);
    let site = StoredSite {
        client_id: client_id.into(),
        owner: session.owner.clone(),
        lane: lane.map(Into::into),
        unix_ms: cx.clock.unix_ms(),
        report: report.into(),
    };
    if session.is_persistent()
        && report.len() <= MAX_REPORT_BYTES
        && state.dispatching.bridges.has_room_for(&site)
        && cx.capacity.admit(&cx.journal, report.len() + client_id.len())
    {
        cx.journal.append(&Record::Bridge(BridgeChange::Site(site.clone())));
        state.dispatching.bridges.apply(BridgeChange::Site(site));
    }
}
