//! The manual's recipe against real time-series databases, with either side killed under load.
//!
//! They need Debian's `influxdb` and `victoria-metrics`, so they run only with `--ignored`.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::client::in_url;
use super::{Server, wait_until};
use crate::process::Folder;

const ROUNDS: u64 = 4;
const POSTS_PER_ROUND: u64 = 60;
const POINTS_PER_POST: u64 = 50;
const POINTS: u64 = ROUNDS * POSTS_PER_ROUND * POINTS_PER_POST;
/// A ship's name with every character that the line protocol treats specially in a tag.
const SHIP: &str = "Ana, of=Vigo";

/// Dropping it is a kill.
struct Database(Child);

impl Database {
    fn start(command: &mut Command, address: SocketAddr, health: &str) -> Self {
        let child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let database = Self(child.expect("the database is installed"));
        wait_until(|| request(address, "GET", health).is_some());
        database
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

/// The body of a 2xx reply.
fn request(address: SocketAddr, method: &str, target: &str) -> Option<String> {
    let (mut stream, mut reply) = (TcpStream::connect(address).ok()?, String::new());
    write!(stream, "{method} {target} HTTP/1.0\r\nContent-Length: 0\r\n\r\n").ok()?;
    stream.read_to_string(&mut reply).ok()?;
    let (head, body) = reply.split_once("\r\n\r\n")?;
    head.split(' ').nth(1)?.starts_with('2').then(|| body.into())
}

/// Posts every point. Halfway through each round it kills the broker, or else calls `stop_database`
/// and starts that again once the round is posted. Returns when all is delivered.
fn load(
    folder: &Folder,
    url: &str,
    mut database: Database,
    stop_database: impl Fn(Database),
    start_database: impl Fn() -> Database,
) -> Database {
    let configuration = format!(
        r#"[[dispatcher]]
        name = "metrics"
        url = "{url}"
        filters = ["fleet/+/ship/engine/+"]
        batch = 200
        format = "lines"
        transform = '''
          (.topic | split("/")[1]) as $ship | .payload[]
          | {{measurement: "engine", tags: {{$ship}}, fields: {{rpm: (.rpm | tonumber)}}, time}}
          | line_protocol'''"#
    );
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let point = |n| serde_json::json!({"rpm": n, "time": (now - POINTS + n) * 1_000_000_000});
    let post = |server: &mut Server, post: u64| {
        let points =
            Value::from_iter((0..POINTS_PER_POST).map(|n| point(post * POINTS_PER_POST + n)));
        server.http.post(&format!("fleet/{SHIP}/ship/engine/1"), points);
    };
    let mut server = Server::start(folder, &configuration);
    for round in 0..ROUNDS {
        let (first, half) = (round * POSTS_PER_ROUND, POSTS_PER_ROUND / 2);
        (first..first + half).for_each(|number| post(&mut server, number));
        if round % 2 == 0 {
            server.kill();
            server = Server::start(folder, &configuration);
            (first + half..first + 2 * half).for_each(|number| post(&mut server, number));
        } else {
            stop_database(database);
            (first + half..first + 2 * half).for_each(|number| post(&mut server, number));
            server.http.status_at("failures", 1);
            database = start_database();
        }
    }
    wait_until(|| server.http.status_at("acknowledged", 1)["topics_behind"] == 0);
    assert!(server.http.letters().is_empty());
    database
}

#[test]
#[ignore = "needs influxd"]
fn influxdb_gets_every_point_though_either_side_is_killed() {
    let (folder, address, backups) = (Folder::new(), free_address(), free_address());
    let settings = format!(
        "reporting-enabled = false\nreporting-disabled = true\nbind-address = '{backups}'\n\
         [meta]\ndir = 'meta'\n[data]\ndir = 'points'\nwal-dir = 'wal'\n\
         [monitor]\nstore-enabled = false\n[http]\nbind-address = '{address}'\n"
    );
    folder.write("influxdb.conf", settings);
    let start = || {
        let mut command = Command::new("influxd");
        command.args(["run", "-config", "influxdb.conf"]).current_dir(folder.path(""));
        Database::start(&mut command, address, "/ping")
    };
    let query =
        |text| request(address, "POST", &format!("/query?db=fleet&q={}", in_url(text))).unwrap();
    let database = start();
    query("CREATE DATABASE fleet");
    let _database =
        load(&folder, &format!("http://{address}/write?db=fleet"), database, drop, start);

    let found: Value =
        serde_json::from_str(&query("SELECT rpm FROM engine GROUP BY ship")).unwrap();
    let series = &found["results"][0]["series"][0];
    assert_eq!(series["tags"]["ship"], SHIP);
    let values = series["values"].as_array().unwrap().iter().map(|row| row[1].as_u64().unwrap());
    assert!(values.eq(0..POINTS));
}

/// VictoriaMetrics answers before it has written to disk, so it is stopped in the way that it
/// survives. The broker is killed all the same.
#[test]
#[ignore = "needs victoria-metrics"]
fn victoria_metrics_gets_every_point_though_the_broker_is_killed_and_it_is_restarted() {
    let (folder, address) = (Folder::new(), free_address());
    let start = || {
        let mut command = Command::new("victoria-metrics");
        command.arg(format!("-httpListenAddr={address}")).arg("-search.disableCache");
        command.arg(format!("-storageDataPath={}", folder.path("points").display()));
        Database::start(&mut command, address, "/health")
    };
    let stop = |mut database: Database| {
        kill_process(Pid::from_child(&database.0), Signal::TERM).unwrap();
        database.0.wait().unwrap();
    };
    let _database = load(&folder, &format!("http://{address}/write"), start(), stop, start);

    let selector = in_url(&format!("engine_rpm{{ship={SHIP:?}}}"));
    wait_until(|| {
        request(address, "GET", "/internal/force_flush");
        let lines = request(address, "GET", &format!("/api/v1/export?match={selector}")).unwrap();
        let series = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let values = series.flat_map(|series| series["values"].as_array().unwrap().clone());
        BTreeSet::from_iter(values.map(|value| value.as_u64().unwrap())).into_iter().eq(0..POINTS)
    });
}
