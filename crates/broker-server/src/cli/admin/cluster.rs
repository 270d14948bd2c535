//! `broker-server admin cluster`.

use anyhow::{Context, Result};
use clap::Subcommand;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Admin;
use super::table::Kind::{Flag, Number, Prose, Size, Skew, Text};
use super::table::{Table, View};
use crate::cluster::NodeId;

const NODES: View = View {
    route: "cluster",
    plural: "nodes",
    columns: &[
        ("NODE", "id", Number),
        ("ADDRESS", "address", Text),
        ("ROLE", "role", Text),
        ("VOTES", "votes", Flag),
        ("TERM", "progress.term", Number),
        ("RECORDS", "progress.next_offset", Number),
        ("LAG", "progress.lag_records", Number),
        ("RAFT LOG", "progress.log_bytes", Size),
        ("ROOM", "progress.room_bytes", Size),
        ("CLOCK", "progress.clock_skew_ms", Skew),
        ("ERROR", "error", Prose),
    ],
};

#[derive(Subcommand)]
pub(super) enum Action {
    /// Bring in a node that is running on an empty data folder, and wait for it to catch up
    Add {
        node: NodeId,
        #[arg(value_name = "HOST:PORT")]
        address: String,
    },
    /// Take a node out, whether or not it is running
    Remove { node: NodeId },
    /// Bring in a node under a new id, and take out the one whose place it takes
    Replace {
        old: NodeId,
        new: NodeId,
        #[arg(value_name = "HOST:PORT")]
        address: String,
    },
}

#[derive(Deserialize)]
struct Status {
    nodes: Vec<Box<RawValue>>,
}

impl Admin {
    pub(super) fn cluster(&mut self, action: Option<Action>) -> Result<()> {
        let mut leaves_too_few = false;
        let (route, arguments, done) = match action {
            None => return self.show_cluster(),
            Some(Action::Add { node, address }) => {
                ("add", json!({ "node": node, "address": address }), format!("added node {node}"))
            }
            Some(Action::Remove { node }) => {
                let status: Value = serde_json::from_str(self.client.get(NODES.route, &[])?.get())?;
                let nodes = status["nodes"].as_array().into_iter().flatten();
                leaves_too_few =
                    nodes.filter(|other| other["votes"] == true && other["id"] != node).count() < 3;
                ("remove", json!({ "node": node }), format!("removed node {node}"))
            }
            Some(Action::Replace { old, new, address }) => {
                let arguments = json!({ "node": new, "address": address, "replaces": old });
                ("add", arguments, format!("replaced node {old} by node {new}"))
            }
        };
        let reply = self.client.post(&format!("{}/{route}", NODES.route), arguments)?;
        if leaves_too_few {
            eprintln!("warning: a cluster of fewer than three nodes stops when any one does");
        }
        self.report(reply.get(), &done)
    }

    fn show_cluster(&mut self) -> Result<()> {
        let reply = self.client.get(NODES.route, &[])?;
        if self.json {
            return self.report(reply.get(), "");
        }
        let status: Status =
            serde_json::from_str(reply.get()).context("the reply names no nodes")?;
        Ok(Table::new(&NODES).print(&status.nodes, &mut self.out)?)
    }
}
