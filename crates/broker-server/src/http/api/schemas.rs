//! The shape of the JSON that other modules serialise: messages, dead letters and the cluster's
//! status. These types exist only for the OpenAPI description, which a test checks real replies
//! against.

#![expect(dead_code, reason = "only their schemas are used")]

use utoipa::ToSchema;

#[derive(ToSchema)]
pub(in crate::http) struct Message {
    topic: Topic,
    /// Any JSON value.
    content: serde_json::Value,
    #[schema(nullable = false)]
    encoding: Option<ContentEncoding>,
}

#[derive(ToSchema)]
struct Topic {
    name: String,
}

/// Present if `content` stands for a payload that is not text.
#[derive(ToSchema)]
#[schema(rename_all = "lowercase")]
enum ContentEncoding {
    Base64,
}

/// A message that could not be delivered.
#[derive(ToSchema)]
pub(super) struct DeadLetter {
    id: u64,
    /// For a bridge's letter, `$bridge/` and the bridge's name. `$skipped` for a message that was
    /// skipped for a session or group, and `$forbidden` for a publish that the ACL forbade.
    dispatcher: String,
    #[schema(format = DateTime)]
    time: String,
    attempts: u32,
    cause: String,
    message: Message,
}

/// An MQTT version.
#[derive(ToSchema)]
pub(super) enum Protocol {
    #[schema(rename = "3.1")]
    V3_1,
    #[schema(rename = "3.1.1")]
    V3_1_1,
    #[schema(rename = "5")]
    V5,
}

/// The nodes of the cluster.
#[derive(ToSchema)]
pub(super) struct Cluster {
    /// The node that was asked.
    node: u64,
    #[schema(required)]
    leader: Option<u64>,
    nodes: Vec<Node>,
}

#[derive(ToSchema)]
struct Node {
    id: u64,
    address: String,
    role: Role,
    /// Whether it counts towards a majority.
    votes: bool,
    #[schema(required)]
    progress: Option<Progress>,
    /// Why it gave no answer, or else what is wrong with it.
    #[schema(required)]
    error: Option<String>,
}

#[derive(ToSchema)]
#[schema(rename_all = "lowercase")]
enum Role {
    Leader,
    Follower,
    Learner,
    Joining,
    Leaderless,
    Unreachable,
    Wiped,
    Removed,
}

#[derive(ToSchema)]
struct Progress {
    /// The latest Raft term that the node knows of.
    term: u64,
    /// The offset after the last record in its store.
    next_offset: u64,
    /// How far `next_offset` is behind the furthest node's.
    lag_records: u64,
    /// The size of its Raft log.
    log_bytes: u64,
    /// What its store can still take.
    room_bytes: u64,
    /// How far its clock is ahead of the leader's, or with no leader of the asked node's. Null if
    /// either runs a release that does not report its clock.
    #[schema(required)]
    clock_skew_ms: Option<i64>,
}

/// The change is committed.
#[derive(serde::Serialize, ToSchema)]
pub(super) struct Changed {
    /// Always true: a change that fails is an error.
    pub(super) changed: bool,
}
