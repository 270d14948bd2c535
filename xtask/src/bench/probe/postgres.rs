//! How fast a dispatcher drains a backlog into PostgreSQL, beside `psql`'s `\copy` of the same rows.
//!
//! The server has its default settings, so both sync. No process is tied to a core.

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use mqtt_client::codec::QoS;
use rustix::process::geteuid;
use tempfile::TempDir;

use super::reading::Unit::{Bytes, PerSecond, Times};
use super::{Reading, Trial};
use crate::bench::host;
use crate::bridge::client::{Client, Message};
use crate::server::{self, Server};
use crate::workspace;

const MESSAGES: usize = 500_000;
const SHIPS: usize = 100;
/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65_534;
const PATIENCE: Duration = Duration::from_secs(120);
/// The rows are counted only once the broker has used no CPU for this long, so as not to slow it.
const POLL: Duration = Duration::from_millis(50);

const COLUMNS: &str = "time timestamptz NOT NULL, ship text NOT NULL, rpm int, temp numeric";
const TRANSFORM: &str =
    r#"{time, ship: (.topic | split("/")[1]), rpm: .payload.rpm, temp: .payload.temp}"#;

pub(super) fn measure(trial: Trial, has_index: bool) -> Result<Vec<Reading>> {
    trial.host.on_cores(&trial.host.cores, || {
        let database = Database::start()?;
        let (seconds, peak_bytes) = drain(trial, &database, has_index)?;
        database.query(r"\copy readings TO 'rows.tsv'")?;
        database.query("TRUNCATE readings")?;
        database.query("CHECKPOINT")?;
        // psql times the command itself, without its own start.
        let timing = database.run(&[r"\timing on", r"\copy readings FROM 'rows.tsv'"])?;
        let ms = timing.split_whitespace().skip_while(|word| *word != "Time:").nth(1);
        let copy_seconds = ms.context("psql gave no time")?.parse::<f64>()? / 1000.0;
        Ok(vec![
            PerSecond.reading("Rows a second", MESSAGES as f64 / seconds),
            PerSecond.reading(r"By psql's \copy", MESSAGES as f64 / copy_seconds),
            Times.reading(r"Time for a row, to \copy's", seconds / copy_seconds).at_most(2.0),
            Bytes.reading("Most memory meanwhile", peak_bytes),
        ])
    })
}

/// Returns the seconds from the broker's start to the last commit, and its most memory.
fn drain(trial: Trial, database: &Database, has_index: bool) -> Result<(f64, f64)> {
    let (folder, [address]) = (workspace::scratch()?, server::free_addresses()?);
    let config = folder.path().join("holdfast.toml");
    let start = |table: &str| {
        let settings = format!(
            "[[dispatcher]]\nname = 'readings'\nfilters = ['ship/+/engine']\ntable = '{table}'\n\
             url = 'postgres://postgres@127.0.0.1:{}/postgres'\ntransform = '{TRANSFORM}'\n",
            database.port
        );
        fs::write(&config, settings)?;
        let urls = [format!("tcp://{address}")];
        let mut command = server::holdfast(trial.broker.program(), folder.path(), &urls);
        command.arg("--config").arg(&config);
        Server::start(command, folder.path(), &[address])
    };
    let filling = start("absent")?;
    let messages = Vec::from_iter((0..MESSAGES).map(|n| {
        let payload = format!(r#"{{"rpm":{},"temp":{}.{}}}"#, 600 + n % 997, 60 + n % 31, n % 10);
        Message::new(format!("ship/s{}/engine", n % SHIPS), payload)
    }));
    Client::open(address, "fleet")?.publish(&messages, QoS::AtLeastOnce)?;
    drop(filling);

    // The server notes the time of each commit, so the end does not depend on when it is noticed.
    database.query(&format!("CREATE TABLE readings ({COLUMNS})"))?;
    if has_index {
        database.query("CREATE INDEX ON readings (ship, time)")?;
    }
    let server = start("readings")?;
    let (began, mut peak_bytes) = (SystemTime::now(), 0.0_f64);
    let (deadline, all) = (Instant::now() + PATIENCE, MESSAGES.to_string());
    let (mut used_seconds, mut is_done) = (0.0, false);
    while !is_done {
        thread::sleep(POLL);
        peak_bytes = peak_bytes.max(host::anonymous_bytes(server.pid())?);
        let before = std::mem::replace(&mut used_seconds, host::cpu_seconds(server.pid())?);
        is_done = used_seconds == before && database.query("SELECT count(*) FROM readings")? == all;
        ensure!(Instant::now() < deadline, "the rows never all came:\n{}", server.log_tail()?);
    }
    let last =
        "SELECT extract(epoch FROM max(pg_xact_commit_timestamp(xmin))) FROM holdfast_commits";
    let began = began.duration_since(SystemTime::UNIX_EPOCH)?.as_secs_f64();
    Ok((database.query(last)?.parse::<f64>()? - began, peak_bytes))
}

/// A server in `/var/tmp`, which is on a disk, and which its user can reach.
struct Database {
    programs: PathBuf,
    folder: TempDir,
    port: u16,
}

impl Database {
    fn start() -> Result<Self> {
        let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let initdb = which::which("initdb").ok().and_then(|path| path.canonicalize().ok());
        let on_path = initdb.and_then(|path| path.parent().map(Path::to_owned));
        let programs = on_path.or(versions.map(|version| version.path().join("bin")).max());
        let programs = programs.context("PostgreSQL's `initdb` is not on PATH")?;
        let (folder, [address]) = (tempfile::tempdir_in("/var/tmp")?, server::free_addresses()?);
        if geteuid().is_root() {
            chown(folder.path(), Some(NOBODY), Some(NOBODY))?;
        }
        let database = Self { programs, folder, port: address.port() };
        let options = format!(
            "-p {} -h 127.0.0.1 -c unix_socket_directories= -c track_commit_timestamp=on",
            database.port
        );
        database.call("initdb", &["-D", "data", "-U", "postgres", "-E", "UTF8", "--locale=C"])?;
        database.call("pg_ctl", &["start", "-D", "data", "-l", "server.log", "-o", &options])?;
        Ok(database)
    }

    fn query(&self, sql: &str) -> Result<String> {
        self.run(&[sql])
    }

    fn run(&self, commands: &[&str]) -> Result<String> {
        let port = self.port.to_string();
        let mut arguments = vec!["-XAt", "-h", "127.0.0.1", "-p", &port, "-U", "postgres"];
        arguments.extend(commands.iter().flat_map(|command| ["-c", command]));
        self.call("psql", &arguments)
    }

    fn call(&self, program: &str, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new(self.programs.join(program));
        command.args(arguments).current_dir(&self.folder).env("LC_ALL", "C");
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        let output = command.output().with_context(|| format!("cannot run {program}"))?;
        ensure!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?.trim().into())
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        let _ = self.call("pg_ctl", &["stop", "-D", "data", "-m", "immediate"]);
    }
}
