//! Three processes as one broker. Faults under load are for `cargo xtask cluster-test`.

mod access;
mod clock;
mod failover;
mod history;
mod setup;

use std::net::SocketAddr;

use serde_json::Value;
use socket2::{Domain, Socket, Type};

use crate::http::{Server, wait_until};
use crate::packets::get;
use crate::process::Folder;

const SECRET: &str = "0123456789abcdef0123456789abcdef";

/// Nodes 1 to 3, which are 0 to 2 here.
pub(crate) struct Cluster {
    nodes: [Option<Server>; 3],
    folders: [Folder; 3],
    /// Bound and never listening, which keeps others off a node's port while it is down.
    ports: [Socket; 3],
    /// The rest of each node's file, which begins inside `[cluster]`.
    settings: String,
}

impl Cluster {
    /// With no node running yet.
    pub(crate) fn new(settings: &str) -> Self {
        let port = || {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            socket.set_reuse_address(true).unwrap();
            socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
            socket
        };
        // As three editors would save it.
        let secrets = [SECRET.into(), format!("{SECRET}\n"), format!("\u{feff}{SECRET}\r\n")];
        let folders = secrets.map(|text| Folder::with("secret", text));
        Self {
            nodes: Default::default(),
            folders,
            ports: [port(), port(), port()],
            settings: settings.into(),
        }
    }

    pub(crate) fn started(mut self) -> Self {
        (0..3).for_each(|index| self.start(index));
        self.leader();
        self
    }

    fn start(&mut self, index: usize) {
        let text = self.configuration(index);
        self.nodes[index] = Some(Server::start(&self.folders[index], &text));
    }

    fn configuration(&self, index: usize) -> String {
        let address = |port: &Socket| port.local_addr().unwrap().as_socket().unwrap();
        let peers = (1..).zip(&self.ports).map(|(id, port)| format!("{id} = '{}'", address(port)));
        let (node, peers) = (index + 1, Vec::from_iter(peers).join(", "));
        // Long, so that no busy machine passes for a failure.
        format!(
            "[cluster]\nnode = {node}\npeers = {{ {peers} }}\nsecret_file = 'secret'\n\
             election_timeout = '1s'\n{}",
            self.settings
        )
    }

    pub(crate) fn node(&mut self, index: usize) -> &mut Server {
        self.nodes[index].as_mut().unwrap()
    }

    /// Takes a node out of those that count as running.
    pub(crate) fn take(&mut self, index: usize) -> Server {
        self.nodes[index].take().unwrap()
    }

    fn mqtt(&mut self, index: usize) -> SocketAddr {
        self.node(index).mqtt
    }

    fn is_ready(&mut self, index: usize) -> bool {
        get(self.node(index).http.address, "/readyz").starts_with("HTTP/1.1 200")
    }

    fn metrics(&mut self, index: usize) -> String {
        get(self.node(index).http.address, "/metrics")
    }

    fn status(&mut self, index: usize) -> Value {
        self.node(index).http.api("GET", "cluster").ok()
    }

    /// Waits until every node that runs is ready and level. Returns the leader, and then the others.
    pub(crate) fn leader(&mut self) -> [usize; 3] {
        let running = Vec::from_iter((0..3).filter(|index| self.nodes[*index].is_some()));
        let mut leader = None;
        wait_until(|| {
            let status = self.status(running[0]);
            leader = status["leader"].as_u64().map(|id| id as usize - 1);
            let is_level = |index: usize| status["nodes"][index]["progress"]["lag_records"] == 0;
            leader.is_some()
                && running.iter().all(|index| is_level(*index) && self.is_ready(*index))
        });
        [0, 1, 2].map(|step| (leader.unwrap() + step) % 3)
    }
}
