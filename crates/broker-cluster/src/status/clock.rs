//! The nodes' wall clocks: how far apart they are, and how a new leader avoids trusting them.

use std::time::{Duration, Instant, SystemTime};

use broker_core::Outage;
use futures_util::future::join_all;
use tokio::time::timeout;

use crate::Config;
use crate::net::{self, Purpose, Reading, Request, Target};
use crate::storage::Replica;
use crate::view::View;

/// How far the clock of `target` is ahead of this node's, to within half a round trip.
pub(super) async fn ahead_ms(config: &Config, target: &Target) -> Option<i64> {
    if target.id == config.node { Some(0) } else { Some(ask(config, target).await?.0) }
}

/// Another node's [`ahead_ms`] and [`Reading::first_term`]. Older releases do not answer.
async fn ask(config: &Config, target: &Target) -> Option<(i64, Option<u64>)> {
    let ask = async {
        let mut link = net::dial(config, target, Purpose::Requests).await?;
        let asked_at = Instant::now();
        let reading: Reading = Request::Clock.over(&mut link).await?;
        let transit_ms = (asked_at.elapsed() / 2).as_millis() as i64;
        let ahead_ms = reading.unix_ms.saturating_add(transit_ms).saturating_sub(unix_ms());
        Ok((ahead_ms, reading.first_term))
    };
    net::within(config.reply_timeout(), ask).await.ok()
}

/// How the broker that is about to lead in `term` should measure the time since the last record.
///
/// If this node or any that answers has seen an earlier leader, the cluster has been running, and
/// only the time since this node's store last changed counts. Otherwise the whole cluster has been
/// down, and the slowest clock among those nodes says for how long.
pub(crate) async fn outage(view: &View, replica: &Replica, term: u64) -> Outage {
    if view.peers.first_term.get().is_some() {
        return Outage::Measured(replica.quiet_for());
    }
    let (config, others) = (&view.config, view.others(&view.membership()));
    // A node that is down must not hold up the start for long.
    let answers = others.iter().map(|node| timeout(config.election_timeout, ask(config, node)));
    let answers = Vec::from_iter(join_all(answers).await.into_iter().flatten().flatten());
    if answers.iter().any(|(_, first_term)| first_term.is_some_and(|first| first < term)) {
        return Outage::Measured(replica.quiet_for());
    }
    let slowest_ms = answers.iter().map(|(ahead_ms, _)| *ahead_ms).fold(0, i64::min);
    Outage::ByWallClock { skew: Duration::from_millis(slowest_ms.unsigned_abs()) }
}

pub(crate) fn reading(view: &View) -> Reading {
    Reading { unix_ms: unix_ms(), first_term: view.peers.first_term.get().copied() }
}

fn unix_ms() -> i64 {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    since_epoch.as_millis().try_into().unwrap_or(i64::MAX)
}
