//! How a node that has never been in a cluster gets into one.
//!
//! It founds one only if *every* node in its settings answers that it has never been in one either,
//! so wiped or new nodes cannot start a second cluster beside or over the first. The founder is the
//! node whose store holds records, or else the lowest id. The others wait for its call.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::future::join_all;
use tokio::sync::Notify;
use tracing::{info, warn};

use crate::ids::FolderId;
use crate::net::{Report, Target};
use crate::raft::{LogId, Member, Membership};
use crate::storage::Storage;
use crate::view::View;
use crate::{Error, NodeId, status};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
enum Obstacle {
    #[error("every node must be up for the first start, and node {0} is not: {1}")]
    Absent(NodeId, String),
    #[error("node {0} has other nodes in its peers than this one has: {1:?}")]
    OtherPeers(NodeId, BTreeSet<NodeId>),
    #[error("nodes {0} and {1} both hold data, and all but one must start empty")]
    TwoStores(NodeId, NodeId),
    #[error("node {0} is about to form it")]
    OtherFounder(NodeId),
    #[error("it is formed, and its leader has yet to call")]
    Member,
    #[error(
        "it has been formed without this node, which `admin cluster add` or `replace` brings in"
    )]
    Stranger,
    #[error(
        "it knows this node's id by another data folder. Unless that node is running elsewhere, \
         this one was wiped: give it a new id, and run `admin cluster replace`"
    )]
    Wiped,
}

/// Returns once this node has founded a cluster, or `invitation` says that one has called it.
pub(crate) async fn form(
    view: &View,
    storage: &Arc<Storage>,
    invitation: &Notify,
) -> Result<(), Error> {
    let members = tokio::select! {
        () = invitation.notified() => return Ok(()),
        members = wait_to_found(view, storage) => members,
    };
    info!(nodes = ?Vec::from_iter(members.keys()), "forming a cluster");
    let voters = BTreeSet::from_iter(members.keys().copied());
    let members = openraft::Membership::new(vec![voters], members);
    let membership = Membership::new(Some(LogId::default()), members);
    storage.run(|storage| storage.bootstrap(membership)).await
}

async fn wait_to_found(view: &View, storage: &Storage) -> BTreeMap<NodeId, Member> {
    let config = &view.config;
    let member = |(id, folder)| (id, Member { address: config.peers[&id].clone(), folder });
    let mut reported = None;
    if config.peers.len() < 3 {
        // This may be a wiped member of a cluster that outgrew `peers`. Let its leader call first.
        tokio::time::sleep(config.append_timeout()).await;
    }
    loop {
        let reports = join_all(config.peers.iter().map(async |(&id, address)| {
            let target = Target { id, address: address.clone(), folder: None };
            (id, status::ask(view, storage, &target).await)
        }));
        let judged = judge(config.node, storage.folder, reports.await);
        let is_wiped = view.is_wiped.fetch_or(judged == Err(Obstacle::Wiped), Ordering::Relaxed);
        match judged.and_then(|all| if is_wiped { Err(Obstacle::Wiped) } else { Ok(all) }) {
            Ok(folders) => return folders.into_iter().map(member).collect(),
            Err(cause) if reported.as_ref() == Some(&cause) => {}
            Err(cause) => {
                match cause {
                    Obstacle::OtherFounder(_) | Obstacle::Member => {
                        info!(%cause, "waiting to join the cluster");
                    }
                    _ => warn!(%cause, "waiting to join the cluster"),
                }
                reported = Some(cause);
            }
        }
        tokio::time::sleep(config.heartbeat() * 2).await;
    }
}

/// The members to found a cluster with, if `node` is to found it.
fn judge(
    node: NodeId,
    folder: FolderId,
    answers: Vec<(NodeId, io::Result<Report>)>,
) -> Result<BTreeMap<NodeId, FolderId>, Obstacle> {
    let mut formed =
        answers.iter().flat_map(|(_, answer)| answer).filter(|report| !report.is_blank).peekable();
    if formed.peek().is_some() {
        return Err(match formed.find_map(|report| report.members.get(&node)) {
            Some(known) if *known == folder => Obstacle::Member,
            Some(_) => Obstacle::Wiped,
            None => Obstacle::Stranger,
        });
    }
    let peers = BTreeSet::from_iter(answers.iter().map(|(id, _)| *id));
    let (mut folders, mut with_data) = (BTreeMap::new(), None);
    for (id, answer) in answers {
        let report = answer.map_err(|cause| Obstacle::Absent(id, cause.to_string()))?;
        if report.peers != peers {
            return Err(Obstacle::OtherPeers(id, report.peers));
        }
        if report.next_offset > 0
            && let Some(other) = with_data.replace(id)
        {
            return Err(Obstacle::TwoStores(other, id));
        }
        folders.insert(id, report.folder);
    }
    let founder = with_data.or(peers.first().copied()).unwrap_or(node);
    if founder == node { Ok(folders) } else { Err(Obstacle::OtherFounder(founder)) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Role;

    /// Node 1's decision on the reports of three new nodes, once `edit` has changed them.
    fn judged(edit: impl FnOnce(&mut Vec<Option<Report>>)) -> Result<usize, Obstacle> {
        let blank = |id: u8| Report {
            folder: [id; 16],
            is_blank: true,
            peers: [1, 2, 3].into(),
            members: BTreeMap::new(),
            role: Role::Joining,
            hears_leader: false,
            term: 0,
            next_offset: 0,
            log_bytes: 0,
            room_bytes: 0,
            is_damaged: false,
            lacks_room: false,
        };
        let mut reports = Vec::from_iter((1..=3).map(|id| Some(blank(id))));
        edit(&mut reports);
        let answers = reports.into_iter().map(|report| report.ok_or(io::Error::other("down")));
        judge(1, [1; 16], (1..).zip(answers).collect()).map(|folders| folders.len())
    }

    fn of(reports: &mut [Option<Report>], id: usize) -> &mut Report {
        reports[id - 1].as_mut().unwrap()
    }

    #[test]
    fn a_cluster_is_founded_only_by_all_and_only_once() {
        assert_eq!(judged(|_| {}), Ok(3));
        assert_eq!(judged(|all| all[2] = None), Err(Obstacle::Absent(3, "down".into())));
        assert_eq!(
            judged(|all| of(all, 2).peers = [1, 2].into()),
            Err(Obstacle::OtherPeers(2, [1, 2].into()))
        );
        assert_eq!(judged(|all| of(all, 3).next_offset = 1), Err(Obstacle::OtherFounder(3)));
        let both = |all: &mut Vec<_>| (of(all, 1).next_offset, of(all, 3).next_offset) = (1, 1);
        assert_eq!(judged(both), Err(Obstacle::TwoStores(1, 3)));
        for (members, obstacle) in [
            (BTreeMap::from([(1, [1; 16])]), Obstacle::Member),
            (BTreeMap::from([(1, [9; 16])]), Obstacle::Wiped),
            (BTreeMap::new(), Obstacle::Stranger),
        ] {
            let formed =
                |all: &mut Vec<_>| (of(all, 3).is_blank, of(all, 3).members) = (false, members);
            assert_eq!(judged(formed), Err(obstacle));
        }
    }
}
