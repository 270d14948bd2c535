//! Accepting a trunk: the lanes of another Holdfast's bridge, over one connection.
//!
//! The one login covers every lane, and all are opened under it at once. Each is then a client like
//! any other, which a reload judges again, and no lane can be opened later.

use std::time::Duration;

use broker_core::access::{Login, lane_id, split_lane};
use mqtt_codec::{Packet, Version, check_text};
use mqtt_trunk::{Error, Offer, Trunk};
use tracing::{debug, warn};

use super::Handshake;
use crate::framing::Transport;

impl Handshake {
    /// Serves the lanes that `first_bytes` offers. Gives the stream back if it offers none.
    pub(super) fn accept_trunk<T: Transport>(
        &self,
        stream: T,
        login: &Login,
        first_bytes: &[u8],
    ) -> Result<(), T> {
        let connect = match Packet::decode(first_bytes, Version::V5, first_bytes.len()) {
            _ if matches!(login, Login::Refused(_)) => return Err(stream),
            Ok(Some((Packet::Connect(connect), bytes))) if bytes == first_bytes.len() => connect,
            _ => return Err(stream),
        };
        let Some(offer) = Offer::read(&connect) else { return Err(stream) };
        let (site, _) = split_lane(connect.client_id);
        let connects = offer.lanes.iter().map(|lane| {
            let client_id = lane_id(site, lane);
            let is_own = split_lane(&client_id).0 == site && check_text(lane).is_ok();
            offer.lane_connect(&connect, &client_id).filter(|_| is_own)
        });
        let Some(connects) = connects.collect::<Option<Vec<_>>>() else { return Err(stream) };

        let (shared, peer) = (&self.listener.shared, self.source.peer);
        // The socket's own permit covers one lane.
        let permits = (1..connects.len()).map(|_| {
            let mut permit = shared.admission.permit()?;
            permit.assign(peer.ip()).map(|()| permit)
        });
        let permits = match permits.collect::<Result<Vec<_>, _>>() {
            Ok(permits) => permits,
            Err(limit) => {
                shared.admission.report(limit, peer);
                return Ok(());
            }
        };
        let (trunk, lanes) = Trunk::accepted(
            stream,
            &offer,
            &shared.trunk_memory,
            format!("{login:?} {site}"),
            Duration::from_secs(connect.keep_alive_secs.into()),
            shared.max_packet_bytes,
        );
        for (lane, connect) in lanes.into_iter().zip(connects) {
            self.serve(lane, login.clone(), connect);
        }
        let client_id = site.to_owned();
        tokio::spawn(async move {
            let _permits = permits;
            match trunk.run().await {
                Ok(()) => {}
                Err(cause @ (Error::Io(_) | Error::Closed)) => {
                    debug!(%peer, %cause, "socket error")
                }
                Err(cause) => warn!(%peer, ?client_id, %cause, "closing a bridge's connection"),
            }
        });
        Ok(())
    }
}
