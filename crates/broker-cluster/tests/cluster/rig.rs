//! A cluster under test, and a ledger of every commit that it has acknowledged.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use broker_cluster::{Cluster, Config, Node, NodeId, NodeStatus, Role, Secret, Status, Term};
use broker_core::Persistence;
use parking_lot::Mutex;
use segment_store::disk::{Disk, SimDisk};
use segment_store::{Batch, Corruption, Log, Offset, Pins, QueueId, Record, Snapshot};

use crate::network::Network;
use crate::stalling::Stalling;

pub(crate) const DIR: &str = "/data";
pub(crate) const LOG: &str = "/data/cluster/log";
pub(crate) const QUEUE: QueueId = QueueId::new(1);
pub(crate) const ELECTION_TIMEOUT: Duration = Duration::from_millis(240);
pub(crate) const SEGMENT_BYTES: u64 = 32 << 10;

pub(crate) struct Rig {
    pub(crate) nodes: BTreeMap<NodeId, Node>,
    pub(crate) disks: BTreeMap<NodeId, SimDisk>,
    pub(crate) ledger: Arc<Ledger>,
    /// Nodes from 1 to this found the cluster.
    pub(crate) founders: NodeId,
    pub(crate) edit: Box<dyn Fn(&mut Config)>,
    /// The node whose store cannot start a segment for now.
    pub(crate) stalled: Arc<Mutex<Option<NodeId>>>,
    pub(crate) network: Network,
}

#[derive(Default)]
pub(crate) struct Ledger {
    /// The log of each node's latest leader epoch.
    pub(crate) logs: Mutex<BTreeMap<NodeId, Arc<Term>>>,
    /// The bodies of the records in `QUEUE` whose commit returned.
    pub(crate) committed: Mutex<BTreeMap<Offset, Vec<u8>>>,
}

/// Polls until `find` has something.
pub(crate) fn eventually<T>(what: &str, mut find: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(found) = find() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub(crate) fn batch_of(first: Offset, bodies: &[Vec<u8>]) -> Batch {
    let mut batch = Batch::new(first);
    for body in bodies {
        batch.push(&[QUEUE], |out| out.extend_from_slice(body));
    }
    batch
}

impl Rig {
    /// With no node running yet.
    pub(crate) fn new() -> Self {
        let filter = tracing_subscriber::EnvFilter::try_from_default_env().unwrap_or("off".into());
        let _ = tracing_subscriber::fmt().with_env_filter(filter).with_test_writer().try_init();
        let (nodes, disks, ledger, stalled) = Default::default();
        Self {
            nodes,
            disks,
            ledger,
            stalled,
            founders: 3,
            edit: Box::new(|_| {}),
            network: Network::new(),
        }
    }

    /// Nodes 1 to 3, all of which have joined.
    pub(crate) fn of_three() -> Self {
        Self::new().start_three()
    }

    pub(crate) fn start_three(mut self) -> Self {
        (1..=3).for_each(|id| self.start(id));
        self.settle();
        self
    }

    pub(crate) fn disk(&mut self, id: NodeId) -> SimDisk {
        self.disks.entry(id).or_insert_with(|| SimDisk::new(id)).clone()
    }

    pub(crate) fn config(&self, id: NodeId) -> Config {
        let peers =
            (1..=self.founders).chain([id]).map(|peer| (peer, self.network.address(id, peer)));
        let mut config = Config::new(id, peers.collect(), Secret::new(&[7; 32]).unwrap());
        (config.election_timeout, config.store.segment_max_bytes) =
            (ELECTION_TIMEOUT, SEGMENT_BYTES);
        (self.edit)(&mut config);
        config
    }

    pub(crate) fn start(&mut self, id: NodeId) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        self.network.routes.lock().listening.insert(id, listener.local_addr().unwrap());
        let node = Node::start_on(
            Stalling { disk: self.disk(id), id, stalled: self.stalled.clone() },
            self.config(id),
            DIR,
            listener,
        )
        .unwrap();
        let (cluster, ledger) = (node.cluster().clone(), self.ledger.clone());
        self.network.runtime.spawn(async move {
            while let Ok(log) = cluster.lead().await {
                let epoch = log.epoch();
                ledger.logs.lock().insert(id, Arc::new(log));
                epoch.ended().await;
            }
        });
        self.nodes.insert(id, node);
    }

    pub(crate) fn cut_power(&mut self, id: NodeId) {
        self.network.routes.lock().listening.remove(&id);
        let disk = self.disk(id).cut_power();
        self.disks.insert(id, disk);
        let _fails = self.nodes.remove(&id).map(Node::stop);
    }

    pub(crate) fn wipe(&mut self, id: NodeId) {
        self.cut_power(id);
        self.disks.insert(id, SimDisk::new(id + 100));
    }

    /// Stops a node cleanly.
    pub(crate) fn stop(&mut self, id: NodeId) {
        self.network.routes.lock().listening.remove(&id);
        self.nodes.remove(&id).unwrap().stop().unwrap();
    }

    /// The path and contents of each file in `dir`.
    pub(crate) fn files(&self, id: NodeId, dir: &str) -> Vec<(PathBuf, Vec<u8>)> {
        let disk = &self.disks[&id];
        let paths =
            disk.list(dir.as_ref()).unwrap().into_iter().map(|name| Path::new(dir).join(name));
        let read = |path: PathBuf| {
            let file = disk.open(&path).ok()?;
            let mut bytes = vec![0; file.len_bytes().unwrap() as usize];
            file.read_at(&mut bytes, 0).unwrap();
            Some((path, bytes))
        };
        paths.filter_map(read).collect()
    }

    /// Puts `files` on an empty disk.
    pub(crate) fn restore(&mut self, id: NodeId, files: Vec<(PathBuf, Vec<u8>)>) {
        let disk = self.disk(id);
        [DIR, "/data/cluster", LOG].iter().for_each(|dir| disk.create_dir(dir.as_ref()).unwrap());
        for (path, bytes) in files {
            disk.create(&path).unwrap().write_at(&bytes, 0).unwrap();
        }
    }

    /// Deposes leaders until `id` is elected.
    pub(crate) fn elect(&self, id: NodeId) -> Arc<Term> {
        loop {
            self.settle();
            let (leader, log) = self.leader();
            if leader == id {
                return log;
            }
            self.isolate(leader);
            eventually("another leader", || {
                self.ledger.serving().iter().any(|(id, _)| *id != leader).then_some(())
            });
            pollster::block_on(log.epoch().ended());
            self.cut([]);
        }
    }

    pub(crate) fn cut(&self, ways: impl IntoIterator<Item = (NodeId, NodeId)>) {
        self.network.routes.lock().cut = ways.into_iter().collect();
    }

    pub(crate) fn isolate(&self, id: NodeId) {
        // Callers that know a node only from the list of members count as 0.
        let others = self.disks.keys().copied().chain([0]);
        self.cut(others.flat_map(|other| [(id, other), (other, id)]));
    }

    pub(crate) fn cluster(&self, id: NodeId) -> &Cluster {
        self.nodes[&id].cluster()
    }

    pub(crate) fn status(&self, id: NodeId) -> Status {
        pollster::block_on(self.cluster(id).status()).unwrap()
    }

    /// What node `asked` says of node `id`.
    pub(crate) fn view(&self, asked: NodeId, id: NodeId) -> NodeStatus {
        self.status(asked).nodes.into_iter().find(|node| node.id == id).unwrap()
    }

    pub(crate) fn leader(&self) -> (NodeId, Arc<Term>) {
        eventually("a leader", || self.ledger.serving().pop())
    }

    pub(crate) fn followers(&self) -> [NodeId; 2] {
        let leader = self.leader().0;
        [leader % 3 + 1, (leader + 1) % 3 + 1]
    }

    /// Commits one batch, through however many leader epochs that takes.
    pub(crate) fn commit(&self, bodies: &[Vec<u8>]) {
        eventually("a commit", || {
            let log = self.leader().1;
            self.ledger.commit(&log, log.replay(&mut |_| {}).ok()?, bodies)
        });
    }

    /// Commits each body once, as a batch. A new epoch goes on from where the store ends, since a
    /// commit that failed may be there after all.
    pub(crate) fn commit_each(&self, bodies: impl Iterator<Item = Vec<u8>>) {
        let (bodies, mut start) = (Vec::from_iter(bodies), None);
        eventually("the commits", || {
            let log = self.leader().1;
            let mut next = log.replay(&mut |_| {}).ok()?;
            let done = next.get() - start.get_or_insert(next).get();
            for body in bodies[done as usize..].chunks(1) {
                next = self.ledger.commit(&log, next, body)?;
            }
            Some(())
        });
    }

    /// Waits until every running node is a voter, and has all that the leader has.
    pub(crate) fn settle(&self) {
        eventually("every node to catch up", || {
            let status =
                pollster::block_on(self.nodes.get(&self.leader().0)?.cluster().status()).ok()?;
            let is_level = |node: &NodeStatus| {
                matches!(node.role, Role::Leader | Role::Follower)
                    && node.progress.is_some_and(|progress| progress.lag_records == 0)
            };
            let level = status.nodes.iter().filter(|node| is_level(node)).map(|node| &node.id);
            level.eq(self.nodes.keys()).then_some(())
        });
    }

    /// Stops every node, and checks that their stores are alike and hold all that was committed.
    pub(crate) fn finish(mut self) -> BTreeMap<Offset, Vec<u8>> {
        self.commit(&[b"the end".to_vec()]);
        self.settle();
        let mut stores = Vec::new();
        for (id, node) in std::mem::take(&mut self.nodes) {
            node.stop().unwrap();
            let (log, mut found) =
                (Log::open_on(self.disk(id), DIR, Default::default()), BTreeMap::new());
            log.unwrap().read(&[QUEUE], Offset::ZERO..Offset::MAX, collect(&mut found)).unwrap();
            check(&self.ledger.committed.lock(), &found);
            stores.push(found);
        }
        assert!(stores.iter().all(|store| *store == stores[0]), "the stores differ");
        stores.remove(0)
    }
}

impl Ledger {
    /// The logs whose epochs have not ended. A leader that is cut off may not know it yet.
    pub(crate) fn serving(&self) -> Vec<(NodeId, Arc<Term>)> {
        let logs = self.logs.lock().clone();
        logs.into_iter().filter(|(_, log)| !log.epoch().has_ended()).collect()
    }

    /// Returns the next offset.
    pub(crate) fn commit(&self, log: &Term, first: Offset, bodies: &[Vec<u8>]) -> Option<Offset> {
        let batch = batch_of(first, bodies);
        log.commit(&batch).ok()?;
        for record in batch.records() {
            let earlier = self.committed.lock().insert(record.offset(), record.body().to_vec());
            assert!(earlier.is_none(), "offset {} was committed twice", record.offset());
        }
        Some(batch.next_offset())
    }

    /// Commits `len_bytes` of filler, and reclaims every record that is not in `QUEUE`.
    pub(crate) fn churn(&self, log: &Term, first: Offset, len_bytes: usize) -> Option<Offset> {
        let (mut batch, mut pins) = (Batch::new(first), Pins::default());
        batch.push(&[], |body| body.resize(body.len() + len_bytes, 0));
        pins.keep_from(QUEUE, Offset::ZERO);
        log.commit(&batch).ok()?;
        log.reclaim(&Snapshot::new(first..batch.next_offset(), pins)).ok()?;
        Some(batch.next_offset())
    }
}

pub(crate) fn collect(
    found: &mut BTreeMap<Offset, Vec<u8>>,
) -> impl FnMut(Result<Record<'_>, Corruption>) -> ControlFlow<()> {
    |record| {
        let record = record.unwrap();
        found.insert(record.offset(), record.body().to_vec());
        ControlFlow::Continue(())
    }
}

pub(crate) fn check(expected: &BTreeMap<Offset, Vec<u8>>, found: &BTreeMap<Offset, Vec<u8>>) {
    for (offset, body) in expected {
        assert!(found.get(offset) == Some(body), "the record at {offset} is lost or changed");
    }
}
