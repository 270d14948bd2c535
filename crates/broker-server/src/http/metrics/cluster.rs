//! The metrics of a cluster's nodes, which every node reports.

use std::fmt;

use broker_cluster::{NodeStatus, Progress, Role, Status};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType::Gauge;

use super::{Exposition, Metric};

#[rustfmt::skip]
const CLUSTER: &[Metric<Status>] = &[
    ("leading", Gauge, "Whether this node leads", |status| (status.leader == Some(status.node)).into()),
    ("has_leader", Gauge, "Whether it finds a leader with a majority", |status| status.leader.is_some().into()),
];

#[rustfmt::skip]
const NODE: &[Metric<NodeStatus>] = &[
    ("healthy", Gauge, "Whether it votes, and has nothing wrong", |node| {
        (matches!(node.role, Role::Leader | Role::Follower) && node.error.is_none()).into()
    }),
];

#[rustfmt::skip]
const PROGRESS: &[Metric<Progress>] = &[
    ("term", Gauge, "The latest Raft term that it knows of", |node| node.term),
    ("lag_records", Gauge, "How far its store is behind the furthest", |node| node.lag_records),
    ("log_bytes", Gauge, "What its Raft log holds", |node| node.log_bytes),
    ("room_bytes", Gauge, "What its store can still take", |node| node.room_bytes),
];

#[derive(Debug)]
pub(super) struct Nodes(pub(super) Status);

impl Collector for Nodes {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (mut out, status) = (Exposition(encoder), &self.0);
        out.single("cluster_", CLUSTER, status)?;
        let nodes = || status.nodes.iter().map(|node| (vec![("node", node.id.to_string())], node));
        let roles =
            nodes().map(|(id, node)| ([id, vec![("role", node.role.to_string())]].concat(), &()));
        let progress = nodes().filter_map(|(id, node)| Some((id, node.progress.as_ref()?)));
        out.table("cluster_node_", &[("role", Gauge, "What it does", |()| 1)], roles)?;
        out.table("cluster_node_", NODE, nodes())?;
        out.table("cluster_node_", PROGRESS, progress)
    }
}
