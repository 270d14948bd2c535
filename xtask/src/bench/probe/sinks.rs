//! How fast a dispatcher drains a backlog into an HTTP consumer, and in how much memory.
//!
//! The consumer counts the lines that it is sent, so a dispatcher gains nothing by dropping one.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};

use super::reading::MIB;
use super::reading::Unit::{Bytes, PerSecond};
use super::{Probe, Reading, Trial};
use crate::bench::broker::Kind;
use crate::bench::host;
use crate::bench::load::{Generator, Shape, Workload};
use crate::server::{self, Server};
use crate::workspace;

const FAR: Duration = Duration::from_millis(20);
const ONE_TOPIC: Shape = Shape::Pairs(1);
/// A drain that stands still for this long has failed.
const PATIENCE: Duration = Duration::from_secs(90);

pub(super) const PROBES: [Probe; 5] = [
    Probe {
        name: "sink-hot",
        title: "200,000 messages on one topic, to a consumer 20 ms away",
        runs: |kind| kind == Kind::Holdfast,
        measure: |trial| drain(trial, ONE_TOPIC, 200_000, FAR),
    },
    Probe {
        name: "sink-topics",
        title: "One message on each of 30,000 topics, to the same",
        runs: |kind| kind == Kind::Holdfast,
        measure: |trial| drain(trial, Shape::Spread { pairs: 100, devices: 300 }, 30_000, FAR),
    },
    Probe {
        name: "sink-backlog",
        title: "2,000,000 messages on one topic, to a consumer that answers at once",
        runs: |kind| kind == Kind::Holdfast,
        measure: |trial| drain(trial, ONE_TOPIC, 2_000_000, Duration::ZERO),
    },
    Probe {
        name: "sink-postgres",
        title: "500,000 messages on 100 topics, through a transform into PostgreSQL",
        runs: |kind| kind == Kind::Holdfast,
        measure: |trial| super::postgres::measure(trial, false),
    },
    Probe {
        name: "sink-postgres-index",
        title: "The same, into a table with an index on ship and time",
        runs: |kind| kind == Kind::Holdfast,
        measure: |trial| super::postgres::measure(trial, true),
    },
];

fn drain(trial: Trial, shape: Shape, messages: u64, delay: Duration) -> Result<Vec<Reading>> {
    let (folder, consumer) = (workspace::scratch()?, TcpListener::bind("127.0.0.1:0")?);
    let ([address], config) = (server::free_addresses()?, folder.path().join("holdfast.toml"));
    let settings = |url: &str| {
        format!(
            "[[dispatcher]]\nname = 'sink'\nurl = '{url}'\nfilters = ['#']\nbatch = 500\n\
             format = 'lines'\ntransform = '{{time, topic, payload}}'\n"
        )
    };
    let start = || {
        let urls = [format!("tcp://{address}")];
        let mut command = server::holdfast(trial.broker.program(), folder.path(), &urls);
        command.arg("--config").arg(&config);
        trial.host.on_broker_core(|| Server::start(command, folder.path(), &[address]))
    };
    // A dispatcher that has run once collects its messages while it is left out of the settings.
    let url = format!("http://{}/", consumer.local_addr()?);
    fs::write(&config, settings(&url))?;
    drop(start()?);
    fs::write(&config, "")?;
    let filling = start()?;
    let each = messages / shape.publishers() as u64;
    Generator::publishers(address, &Workload::new(shape, 1, 128, 512))?.finish_after(each)?;
    drop(filling);

    fs::write(&config, settings(&url))?;
    let (server, lines) = (start()?, Arc::new(AtomicU64::new(0)));
    let (began, counter) = (Instant::now(), lines.clone());
    thread::spawn(move || {
        for stream in consumer.incoming().flatten() {
            let counter = counter.clone();
            thread::spawn(move || serve(stream, delay, &counter));
        }
    });
    let (mut peak_bytes, mut seen, mut moved_at) = (0.0_f64, 0, began);
    while seen < messages {
        thread::sleep(Duration::from_millis(2));
        peak_bytes = peak_bytes.max(host::anonymous_bytes(server.pid())?);
        let now_seen = lines.load(Ordering::Relaxed);
        if now_seen > seen {
            (seen, moved_at) = (now_seen, Instant::now());
        }
        ensure!(moved_at.elapsed() < PATIENCE, "only {seen} of {messages} messages came");
    }
    ensure!(seen == messages, "{seen} lines came for {messages} messages");
    Ok(vec![
        PerSecond.reading("Messages a second", messages as f64 / began.elapsed().as_secs_f64()),
        Bytes.reading("Most memory meanwhile", peak_bytes).at_most(48.0 * MIB),
    ])
}

fn serve(stream: TcpStream, delay: Duration, lines: &AtomicU64) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut stream = BufReader::new(stream);
    loop {
        let mut length = None;
        for line in stream.by_ref().lines() {
            match line?.split_once(": ") {
                Some(("Content-Length", bytes)) => length = bytes.parse::<usize>().ok(),
                None if length.is_some() => break,
                _ => {}
            }
        }
        let mut body = vec![0; length.ok_or(io::ErrorKind::UnexpectedEof)?];
        stream.read_exact(&mut body)?;
        thread::sleep(delay);
        stream.get_mut().write_all(b"HTTP/1.1 204 No Content\r\n\r\n")?;
        lines.fetch_add(
            body.iter().filter(|byte| **byte == b'\n').count() as u64,
            Ordering::Relaxed,
        );
    }
}
