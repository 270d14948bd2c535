//! Three broker processes. Each has a *place*, whose ports stay while the node in it is replaced.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{array, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::server::{KillOnDrop, free_addresses};
use crate::workspace;

pub(crate) const PLACES: usize = 3;

const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) struct Nodes {
    processes: [Option<KillOnDrop>; PLACES],
    program: PathBuf,
    settings: String,
    /// More of `[cluster]`.
    tls: &'static str,
    ids: [u64; PLACES],
    mqtt: [SocketAddr; PLACES],
    http: [SocketAddr; PLACES],
    cluster: [SocketAddr; PLACES],
    /// Where the others call each.
    reached_at: [SocketAddr; PLACES],
    folder: TempDir,
}

/// A replacement's id is three more than its forerunner's.
pub(crate) fn place_of(id: u64) -> usize {
    (id as usize + PLACES - 1) % PLACES
}

/// Polls until `find` has something.
pub(crate) fn wait_for<T>(what: &str, mut find: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let began = Instant::now();
    loop {
        if let Some(found) = find()? {
            return Ok(found);
        }
        ensure!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(50));
    }
}

impl Nodes {
    /// With none running yet. `settings` go into each one's file.
    pub(crate) fn new(program: &Path, settings: &str) -> Result<Self> {
        let (folder, ports) = (workspace::scratch()?, free_addresses::<{ 3 * PLACES }>()?);
        let secret = String::from_iter((0..48).map(|_| fastrand::alphanumeric()));
        fs::write(folder.path().join("secret"), secret)?;
        let [mqtt, http, cluster] =
            [0, 1, 2].map(|kind| array::from_fn(|at| ports[kind * PLACES + at]));
        Ok(Self {
            processes: Default::default(),
            program: program.canonicalize()?,
            settings: settings.into(),
            tls: "",
            ids: [1, 2, 3],
            mqtt,
            http,
            cluster,
            reached_at: cluster,
            folder,
        })
    }

    pub(crate) fn mqtt_ports(&self) -> [SocketAddr; PLACES] {
        self.mqtt
    }

    pub(crate) fn http_port(&self, place: usize) -> SocketAddr {
        self.http[place]
    }

    pub(crate) fn cluster_ports(&self) -> [SocketAddr; PLACES] {
        self.cluster
    }

    pub(crate) fn reach_through(&mut self, proxies: [SocketAddr; PLACES]) {
        self.reached_at = proxies;
    }

    /// Has the nodes use TLS between them, with one certificate for all.
    pub(crate) fn use_tls(&mut self) -> Result<()> {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
        fs::write(self.folder.path().join("node.pem"), made.cert.pem())?;
        fs::write(self.folder.path().join("node.key"), made.signing_key.serialize_pem())?;
        self.tls = "cert = 'node.pem'\nkey = 'node.key'\nca = 'node.pem'\n";
        Ok(())
    }

    /// Starts whichever are not running, and waits until all are level with a leader.
    pub(crate) fn start_all(&mut self) -> Result<()> {
        for place in 0..PLACES {
            if self.processes[place].is_none() {
                self.start(place)?;
            }
        }
        self.wait_until_level()
    }

    pub(crate) fn start(&mut self, place: usize) -> Result<()> {
        let id = self.ids[place];
        let peers = (0..PLACES).map(|at| format!("{} = \"{}\"", self.ids[at], self.reached_at[at]));
        let text = format!(
            "{}\n[cluster]\nnode = {id}\npeers = {{ {} }}\nlisten = \"{}\"\nsecret_file = \"secret\"\n{}",
            self.settings,
            Vec::from_iter(peers).join(", "),
            self.cluster[place],
            self.tls,
        );
        let file = self.folder.path().join(format!("{id}.toml"));
        fs::write(&file, text)?;
        let log = File::options().create(true).append(true).open(file.with_extension("log"))?;
        let mut command = Command::new(&self.program);
        command.arg("--config").arg(&file).arg("--data-dir").arg(file.with_extension("data"));
        command.args(["--listen", &format!("tcp://{}", self.mqtt[place])]);
        command.args(["--http", &self.http[place].to_string()]);
        self.processes[place] =
            Some(KillOnDrop::spawn(command.stdout(log.try_clone()?).stderr(log))?);
        Ok(())
    }

    pub(crate) fn kill(&mut self, place: usize) {
        self.processes[place] = None;
    }

    pub(crate) fn pid(&self, place: usize) -> Result<u32> {
        Ok(self.processes[place].as_ref().context("the node is not running")?.0.id())
    }

    pub(crate) fn signal(&self, place: usize, signal: Signal) -> Result<()> {
        let pid = Pid::from_raw(self.pid(place)? as i32).context("a process has no id")?;
        Ok(kill_process(pid, signal)?)
    }

    /// Sends SIGTERM, and waits for a clean exit.
    pub(crate) fn stop(&mut self, place: usize) -> Result<()> {
        self.signal(place, Signal::TERM)?;
        let mut process = self.processes[place].take().context("the node is not running")?;
        let status = wait_for("a node to stop", || Ok(process.0.try_wait()?))?;
        ensure!(status.success(), "node {} stopped with {status}", self.ids[place]);
        Ok(())
    }

    /// Starts a node again under its old id, on an empty folder, and waits for it to be found out.
    pub(crate) fn wipe(&mut self, place: usize) -> Result<()> {
        self.kill(place);
        fs::remove_dir_all(self.folder.path().join(format!("{}.data", self.ids[place])))?;
        self.start(place)?;
        let id = self.ids[place];
        wait_for("the wiped node to be named", || {
            let nodes = self.status((place + 1) % PLACES)?;
            Ok(nodes.iter().any(|node| node["id"] == id && node["role"] == "wiped").then_some(()))
        })
    }

    /// Puts a node with a new id and an empty folder in `place`, as an operator would.
    pub(crate) fn replace(&mut self, place: usize) -> Result<()> {
        self.kill(place);
        let old = self.ids[place];
        self.ids[place] += PLACES as u64;
        self.start(place)?;
        let words = format!("replace {old} {} {}", self.ids[place], self.reached_at[place]);
        let asked = (place + 1) % PLACES;
        wait_for("the node to be replaced", || {
            let is_gone =
                |nodes: Vec<Value>| !nodes.is_empty() && nodes.iter().all(|node| node["id"] != old);
            Ok((self.admin(asked, &words)?.is_some() || is_gone(self.status(asked)?)).then_some(()))
        })
    }

    /// Waits for a node to lead.
    pub(crate) fn leader(&mut self) -> Result<usize> {
        wait_for("a leader", || {
            let asked =
                self.processes.iter().position(Option::is_some).context("no node is running")?;
            let leader = self.status(asked)?.into_iter().find(|node| node["role"] == "leader");
            Ok(leader.and_then(|node| node["id"].as_u64()).map(place_of))
        })
    }

    /// Waits until every node votes, and has all that any had a second before at most. The end of a
    /// snapshot is not enough, since the node may need another.
    pub(crate) fn wait_until_level(&mut self) -> Result<()> {
        let mut goal = None::<(Instant, _)>;
        wait_for("every node to catch up", || {
            let nodes = self.status(0)?;
            let votes = |node: &&Value| node["role"] == "leader" || node["role"] == "follower";
            let ends =
                nodes.iter().filter(votes).map(|node| node["progress"]["next_offset"].as_u64());
            let ends = Vec::from_iter(ends.flatten());
            if ends.len() < PLACES {
                return Ok(None);
            }
            goal.take_if(|(set_at, _)| set_at.elapsed() > Duration::from_secs(1));
            let (_, goal) = *goal.get_or_insert((Instant::now(), ends.iter().max().copied()));
            Ok((ends.iter().min().copied() >= goal).then_some(()))
        })
    }

    /// The nodes as the one in `place` finds them, or none if it does not answer.
    fn status(&mut self, place: usize) -> Result<Vec<Value>> {
        let status = self.admin(place, "")?.unwrap_or_default();
        Ok(status["nodes"].as_array().cloned().unwrap_or_default())
    }

    fn admin(&mut self, place: usize, words: &str) -> Result<Option<Value>> {
        self.check_running()?;
        let mut command = Command::new(&self.program);
        command.args(["admin", "--json", "--server", &self.http[place].to_string(), "cluster"]);
        let output = command.args(words.split_whitespace()).output()?;
        Ok(output.status.success().then(|| serde_json::from_slice(&output.stdout)).transpose()?)
    }

    /// Fails if a node has ended by itself.
    pub(crate) fn check_running(&mut self) -> Result<()> {
        for (id, process) in self.ids.iter().zip(&mut self.processes) {
            if let Some(status) =
                process.as_mut().map(|process| process.0.try_wait()).transpose()?.flatten()
            {
                let log = fs::read_to_string(self.folder.path().join(format!("{id}.log")))?;
                bail!("node {id} ended with {status}: {}", log.lines().last().unwrap_or_default());
            }
        }
        Ok(())
    }

    /// How many the nodes have installed, by their logs.
    pub(crate) fn snapshots(&self) -> Result<usize> {
        let mut count = 0;
        for entry in fs::read_dir(self.folder.path())? {
            let path = entry?.path();
            if path.extension().is_some_and(|kind| kind == "log") {
                count += fs::read_to_string(path)?.matches("received a snapshot").count();
            }
        }
        Ok(count)
    }

    pub(crate) fn keep(&mut self) -> &Path {
        self.folder.disable_cleanup(true);
        self.folder.path()
    }
}
