//! The sites whose bridges report to this broker, and the `$SYS` values that connectors publish.

use std::time::{Duration, SystemTime};

use mqtt_codec::TopicBuf;

use super::queues::Queues;
use crate::access::{ClientKey, lane_id};
use crate::log::StoredSite;
use crate::mqtt::{self, State};

/// Another Holdfast, whose bridge has reported to this one.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Site {
    /// The user that its bridge logged in as.
    pub user: Option<String>,
    /// Its bridge's client id.
    pub client_id: String,
    /// Whether its bridge is connected.
    pub is_connected: bool,
    /// When its last report came.
    pub last_heard: SystemTime,
    /// That report, as it was sent.
    pub report: Vec<u8>,
}

impl Queues<'_> {
    /// Every site that has reported and still has its session, by client id and then by user.
    pub fn sites(&mut self) -> Vec<Site> {
        let (State { sessions, dispatching, .. }, mut sites) = (&mut *self.state, Vec::new());
        dispatching.bridges.sites.retain(|key, StoredSite { lane, unix_ms, report, .. }| {
            let lane = lane.as_ref().map(|lane| lane_id(&key.client_id, lane).into());
            let lane = lane.map(|client_id| ClientKey { client_id, owner: key.owner.clone() });
            let own = Vec::from_iter(lane.iter().chain([key]).filter_map(|key| sessions.find(key)));
            sites.extend((!own.is_empty()).then(|| Site {
                user: key.owner.user().map(Into::into),
                client_id: key.client_id.to_string(),
                is_connected: own.iter().any(|id| sessions[*id].connection.is_some()),
                last_heard: SystemTime::UNIX_EPOCH + Duration::from_millis(*unix_ms),
                report: report.to_vec(),
            }));
            !own.is_empty()
        });
        sites
    }

    /// Replaces the connectors' values under `$SYS`, and sends subscribers those that have changed.
    pub fn set_sys_values(&mut self, values: impl IntoIterator<Item = (TopicBuf, String)>) {
        let values = values.into_iter().map(|(topic, value)| (topic.as_str().into(), value));
        mqtt::announce_connectors(self.state, self.scratch, values.collect());
    }
}
