//! What nodes ask each other, one request at a time on each link.
//!
//! Nodes of two releases meet during an upgrade, and postcard knows fields and variants only by
//! their order. So never change a message: add a new request, at the end of the enum.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::{fmt, io};

use bytes::Bytes;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Link, Purpose, Target, dial, within};
use crate::ids::FolderId;
use crate::raft::{Checkpoint, Types, Vote};
use crate::{Config, NodeId};

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Answered with a [`Report`].
    Report,
    /// Answered with [`Voted`].
    Vote(VoteRequest<NodeId>),
    /// Answered with [`Appended`].
    Append(AppendEntriesRequest<Types>),
    /// Answered with a [`Consent`]. If it is given, [`Piece`]s follow, answered with [`Installed`].
    Snapshot(Offer),
    /// Answered with `None` as a keep-alive, and finally with `Some` result.
    Change(Change),
    /// Asks for records that are damaged on the caller. Answered with a [`Loan`], by `send_long`.
    Borrow(Wanted),
    /// Answered with a [`Reading`].
    Clock,
}

pub(crate) type Voted = VoteResponse<NodeId>;
pub(crate) type Installed = SnapshotResponse<NodeId>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Appended {
    pub(crate) response: AppendEntriesResponse<NodeId>,
    pub(crate) room_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) folder: FolderId,
    /// It has never been part of a cluster.
    pub(crate) is_blank: bool,
    /// The nodes in its settings.
    pub(crate) peers: BTreeSet<NodeId>,
    /// The nodes in its cluster.
    pub(crate) members: BTreeMap<NodeId, FolderId>,
    pub(crate) role: Role,
    pub(crate) hears_leader: bool,
    pub(crate) term: u64,
    pub(crate) next_offset: u64,
    pub(crate) log_bytes: u64,
    pub(crate) room_bytes: u64,
    pub(crate) is_damaged: bool,
    /// A snapshot that it needs does not fit on its disk.
    pub(crate) lacks_room: bool,
}

/// What a node does in its cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// It leads, and hears from a majority.
    Leader,
    /// It votes, and hears from a leader.
    Follower,
    /// It is catching up, and has no vote yet.
    Learner,
    /// It has never been in a cluster, and waits for a cluster or for its first snapshot.
    Joining,
    /// No leader's heartbeats reach it, and it leads no majority itself.
    Leaderless,
    /// It does not answer.
    Unreachable,
    /// It answers, but without the data that it had. It takes no part, and must be replaced.
    Wiped,
    /// The cluster goes on without it.
    Removed,
}

/// The start of a snapshot transfer.
#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(crate) vote: Vote,
    pub(crate) checkpoint: Checkpoint,
    /// The approximate size of the files.
    pub(crate) len_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Consent {
    Given,
    NoRoom,
    /// The sender is deposed. Snapshots may be all it sends this node, so this reply must say so.
    HigherVote(Vote),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Piece {
    File(String),
    Bytes(Bytes),
    End,
}

#[derive(Clone, derive_more::Display, Serialize, Deserialize)]
pub(crate) enum Change {
    #[display("add {node}")]
    Add { node: NodeId, address: String },
    #[display("remove {node}")]
    Remove { node: NodeId },
    #[display("replace {old} by {node}")]
    Replace { old: NodeId, node: NodeId, address: String },
}

/// Why a change of members was not made, or not finished.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum ChangeError {
    /// Members can change only while a majority is up.
    #[error("the cluster has no leader")]
    NoLeader,
    /// Nothing was changed.
    #[error("{0}")]
    Refused(String),
    /// Part of the change may have been made.
    #[error("the change was interrupted, and asking again finishes it: {0}")]
    Interrupted(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Wanted {
    /// `None` asks for all records, as a replay does.
    pub(crate) queues: Option<Vec<u64>>,
    pub(crate) offsets: Range<u64>,
}

/// What the asked node has at the start of the [`Wanted`] offsets.
#[derive(Serialize, Deserialize)]
pub(crate) enum Loan {
    /// Every wanted record below `end`.
    Records { records: Vec<(u64, Bytes)>, end: u64 },
    /// Its copy is damaged too, below `end`.
    Lost { end: u64 },
    /// It has not applied those records yet.
    Behind,
    /// It may have reclaimed them, since its replay starts at this later snapshot.
    Passed { replay_start: u64 },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Reading {
    /// The wall clock, in milliseconds since 1970.
    pub(crate) unix_ms: i64,
    /// The first Raft term in which the node has seen a leader, since it started.
    pub(crate) first_term: Option<u64>,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Request {
    pub(crate) async fn over<T: DeserializeOwned>(&self, link: &mut Link) -> io::Result<T> {
        link.send(self).await?;
        link.receive().await
    }

    /// Asks on a new link.
    pub(crate) async fn ask<T: DeserializeOwned>(
        &self,
        config: &Config,
        target: &Target,
    ) -> io::Result<T> {
        let ask = async { self.over(&mut dial(config, target, Purpose::Requests).await?).await };
        within(config.reply_timeout(), ask).await
    }
}

#[cfg(test)]
mod tests {
    use openraft::CommittedLeaderId;

    use super::*;
    use crate::raft::LogId;

    fn hex(message: impl Serialize) -> String {
        let bytes = postcard::to_stdvec(&message).unwrap();
        bytes.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// Entries and checkpoints are as in the Raft log, which has a test of its own.
    #[test]
    fn the_messages_stay_as_they_are() {
        let id = |index| Some(LogId::new(CommittedLeaderId::new(2, 1), index));
        let (vote, address) = (Vote::new_committed(7, 2), String::from("a:1"));
        let append = AppendEntriesRequest {
            vote,
            prev_log_id: id(4),
            entries: vec![],
            leader_commit: id(3),
        };
        let appended = |response| hex(Appended { response, room_bytes: 9 });
        let report = Report {
            folder: [0xaa; 16],
            is_blank: false,
            peers: [1].into(),
            members: [(2, [0xbb; 16])].into(),
            role: Role::Removed,
            hears_leader: true,
            term: 3,
            next_offset: 4,
            log_bytes: 5,
            room_bytes: 6,
            is_damaged: true,
            lacks_room: false,
        };
        let (aa, bb) = ("aa".repeat(16), "bb".repeat(16));
        let roles = [
            Role::Leader,
            Role::Follower,
            Role::Learner,
            Role::Joining,
            Role::Leaderless,
            Role::Wiped,
        ];
        let change = |change| hex(Request::Change(change));
        let errors = [
            ChangeError::NoLeader,
            ChangeError::Refused("x".into()),
            ChangeError::Interrupted("y".into()),
        ];
        for (found, expected) in [
            (hex(Request::Report), "00"),
            (hex(Request::Clock), "06"),
            (hex(Reading { unix_ms: 2, first_term: Some(3) }), "04 0103"),
            (hex(report), &format!("{aa} 00 0101 0102{bb} 07 01 03040506 0100")),
            (hex(roles), "000102030406"),
            (hex(Request::Vote(VoteRequest::new(vote, id(4)))), "01 070201 01020104"),
            (hex(Voted { vote, vote_granted: true, last_log_id: id(4) }), "070201 01 01020104"),
            (hex(Request::Append(append)), "02 070201 01020104 00 01020103"),
            (appended(AppendEntriesResponse::Success), "00 09"),
            (appended(AppendEntriesResponse::PartialSuccess(id(4))), "01 01020104 09"),
            (appended(AppendEntriesResponse::Conflict), "02 09"),
            (appended(AppendEntriesResponse::HigherVote(vote)), "03 070201 09"),
            (
                hex(Request::Snapshot(Offer {
                    vote,
                    checkpoint: Default::default(),
                    len_bytes: 9,
                })),
                "03 070201 000000000000 09",
            ),
            (
                hex([Piece::File("x".into()), Piece::Bytes("y".into()), Piece::End]),
                "000178 010179 02",
            ),
            (hex([Consent::Given, Consent::NoRoom, Consent::HigherVote(vote)]), "00 01 02070201"),
            (hex(Installed::new(vote)), "070201"),
            (change(Change::Add { node: 4, address: address.clone() }), "0400 04 03613a31"),
            (change(Change::Remove { node: 4 }), "0401 04"),
            (change(Change::Replace { old: 3, node: 4, address }), "0402 0304 03613a31"),
            (hex(errors), "00 010178 020179"),
            (
                hex(Request::Borrow(Wanted { queues: Some(vec![1]), offsets: 2..3 })),
                "05 010101 0203",
            ),
            (hex(Loan::Records { records: vec![(2, Bytes::from("x"))], end: 3 }), "00 01020178 03"),
            (
                hex([Loan::Lost { end: 3 }, Loan::Behind, Loan::Passed { replay_start: 4 }]),
                "0103 02 0304",
            ),
        ] {
            assert_eq!(found, expected.replace(' ', ""));
        }
    }
}
