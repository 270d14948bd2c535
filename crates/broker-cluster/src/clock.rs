//! The nodes' wall clocks: how far apart they are, and how a new leader does without them.

use std::time::{Duration, Instant, SystemTime};

use broker_core::Outage;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::link::{self, Purpose, Target};
use crate::node::Shared;
use crate::rpc::Request;

/// What a node answers to [`Request::Clock`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Reading {
    /// Its wall clock, in milliseconds since 1970.
    pub(crate) unix_ms: i64,
    /// The first term that it has seen a leader in, since it started.
    pub(crate) first_term: Option<u64>,
}

/// Another node's [`Reading`], set against this node's clock.
pub(crate) struct Compared {
    /// To within half a round trip.
    pub(crate) ahead_ms: i64,
    first_term: Option<u64>,
}

pub(crate) fn read(shared: &Shared) -> Reading {
    Reading { unix_ms: unix_ms(), first_term: shared.peers.first_term() }
}

/// None if the node does not answer, as a release without [`Request::Clock`] does not.
pub(crate) async fn ask(shared: &Shared, target: &Target) -> Option<Compared> {
    if target.id == shared.config.node {
        return Some(Compared { ahead_ms: 0, first_term: shared.peers.first_term() });
    }
    let ask = async {
        let mut link = link::dial(&shared.config, target, Purpose::Requests).await?;
        let asked_at = Instant::now();
        let reading: Reading = Request::Clock.over(&mut link).await?;
        let transit_ms = (asked_at.elapsed() / 2).as_millis() as i64;
        let ahead_ms = reading.unix_ms.saturating_add(transit_ms).saturating_sub(unix_ms());
        Ok(Compared { ahead_ms, first_term: reading.first_term })
    };
    link::within(shared.config.reply_timeout(), ask).await.ok()
}

/// How the broker of a node that is about to lead in `term` should tell the time since the last record.
///
/// If this node or any that answers has seen an earlier leader, the cluster has been running, and
/// only the time for which this node's store has been quiet counts. Otherwise the whole cluster has
/// been down, and the slowest clock among those nodes says for how long.
pub(crate) async fn outage(shared: &Shared, term: u64) -> Outage {
    let measured = || Outage::Measured(shared.storage.replica.quiet_for());
    if shared.peers.first_term().is_some() {
        return measured();
    }
    let membership = shared.membership();
    let answers = join_all(membership.nodes().map(async |(id, member)| {
        // A node that is down must not hold up the start for long.
        let target = shared.target(*id, member);
        timeout(shared.config.election_timeout, ask(shared, &target)).await.ok()?
    }));
    let answers = Vec::from_iter(answers.await.into_iter().flatten());
    if answers.iter().any(|answer| answer.first_term.is_some_and(|first| first < term)) {
        return measured();
    }
    let slowest_ms = answers.iter().map(|answer| answer.ahead_ms).fold(0, i64::min);
    Outage::ByWallClock { skew: Duration::from_millis(slowest_ms.unsigned_abs()) }
}

fn unix_ms() -> i64 {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    since_epoch.as_millis().try_into().unwrap_or(i64::MAX)
}
