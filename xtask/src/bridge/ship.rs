//! A ship on a thin link: how long an alarm takes, what a file costs, and whether a budget holds.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{slice, thread};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use mqtt_client::codec::QoS::{self, AtLeastOnce};

use super::SATELLITE;
use super::client::{Client, Message};
use super::station::{PREFIX, Remote, Station, Yard};
use super::telemetry::Telemetry;
use crate::slow_link::{Shape, SlowLink};

const THIN: Shape = Shape { bits_per_sec: 16_000, ..SATELLITE };
const LANES: &str = "
    [[bridge.lane]]
    name = 'alarms'
    out = ['ship/alarm/#']
    in = ['orders/alarm/#']
    [[bridge.lane]]
    name = 'files'
    out = ['ship/file/#']
    in = ['orders/file/#']
";
const SLOWEST_ALARM: Duration = Duration::from_secs(2);
const CUT_INTERVAL: Duration = Duration::from_secs(30);
const MOST_FILE_RATIO: f64 = 1.1;
const MOST_OVERRUN: f64 = 0.01;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    Out,
    In,
}

/// A shore, and a ship with `LANES` that has been connected to it. Their link is down.
struct Pair {
    shore: Station,
    ship: Station,
    link: SlowLink,
}

impl Pair {
    fn new(yard: &Yard, remote: Remote, shape: Shape, qos: QoS, keys: &str) -> Result<Self> {
        let shore = yard.shore(remote)?;
        let (link, url) = shore.best_link(shape)?;
        let ship = yard.linked_ship(qos, &format!("{url}{keys}{LANES}"))?;
        let mut pair = Self { shore, ship, link };
        // A lane subscribes before it sends, so this shows that the shore keeps its orders.
        let mut office = pair.listener(Way::Out, "+/first")?;
        for topic in ["alarm/first", "file/first", "log/first"] {
            pair.publish(Way::Out, &[Message::new(topic, "")])?;
            office.receive().with_context(|| pair.ship.log())?;
        }
        thread::sleep(4 * shape.round_trip);
        pair.link.set_down(true);
        pair.link.cut(true);
        Ok(pair)
    }

    /// Publishes where `way` starts, under `ship/` or `orders/`.
    fn publish(&self, way: Way, messages: &[Message]) -> Result<()> {
        let (station, prefix) = match way {
            Way::Out => (&self.ship, "ship/".into()),
            Way::In => (&self.shore, format!("{PREFIX}orders/")),
        };
        let messages = Vec::from_iter(messages.iter().map(|message| message.under(&prefix)));
        Client::open(station.address(), "sender")?.flood(&messages)
    }

    fn listener(&self, way: Way, filter: &str) -> Result<Client> {
        let (station, prefix) = match way {
            Way::Out => (&self.shore, format!("{PREFIX}ship/")),
            Way::In => (&self.ship, "orders/".into()),
        };
        Client::open(station.address(), filter)?.subscribed(&(prefix + filter), AtLeastOnce)
    }

    fn bytes(&self) -> u64 {
        self.link.bytes().0 + self.link.bytes().1
    }
}

fn file(yard: &Yard, bytes: usize) -> Message {
    let mut noise = vec![0; bytes];
    Rng::with_seed(yard.seed).fill(&mut noise);
    Message::new("file/chart", noise)
}

/// Times alarms behind 100,000 readings and a file of 5 MB. With `is_both`, the link is as full the
/// other way. Mosquitto gets no file, which would hold its lane for good.
pub(super) fn alarms(
    yard: &Yard,
    remote: Remote,
    way: Way,
    qos: QoS,
    is_both: bool,
) -> Result<String> {
    const ALARMS: u32 = 20;
    let mut pair = Pair::new(yard, remote, THIN, qos, "")?;
    let count = if remote == Remote::Holdfast { 100_000 } else { 10_000 };
    let mut backlog = Vec::from_iter(Telemetry::new(yard.seed).take(count));
    backlog.extend((remote == Remote::Holdfast).then(|| file(yard, 5_000_000)));
    for way in [Way::Out, Way::In].into_iter().filter(|other| is_both || *other == way) {
        pair.publish(way, &backlog)?;
    }
    let (mut alarms, mut readings) =
        (pair.listener(way, "alarm/#")?, pair.listener(way, "ship/#")?);
    pair.link.set_down(false);
    readings.receive().with_context(|| pair.ship.log())?;
    // Without a trunk, the other lanes connect after the default one.
    thread::sleep(if remote == Remote::Holdfast { Duration::ZERO } else { 10 * THIN.round_trip });
    let (mut random, mut times) = (Rng::with_seed(yard.seed), Vec::new());
    for number in 0..ALARMS {
        thread::sleep(Duration::from_millis(random.u64(..1500)));
        let alarm =
            Message::new("alarm/fire", format!("{{\"zone\":\"engine room\",\"number\":{number}}}"));
        let began = Instant::now();
        pair.publish(way, slice::from_ref(&alarm))?;
        ensure!(alarms.receive().with_context(|| pair.ship.log())?.payload == alarm.payload);
        times.push(began.elapsed());
    }
    let mut passed = 0;
    while passed < count && readings.try_receive(Duration::from_millis(20))?.is_some() {
        passed += 1;
    }
    times.sort();
    let (median, slowest) = (times[times.len() / 2], times[times.len() - 1]);
    let result =
        format!("{median:.2?}, and {slowest:.2?} at worst; {passed} readings crossed meanwhile");
    ensure!(slowest <= SLOWEST_ALARM && (1..count).contains(&passed), "{result}");
    Ok(result)
}

/// Sends a file that does not compress, over TLS, on a link that is cut every 30 s.
pub(super) fn cut_file(yard: &Yard, way: Way, bytes: usize) -> Result<String> {
    let mut pair = Pair::new(yard, Remote::Holdfast, THIN, AtLeastOnce, "")?;
    let (file, mut listener) = (file(yard, bytes), pair.listener(way, "file/#")?);
    pair.publish(way, slice::from_ref(&file))?;
    let (before, began, is_done) = (pair.bytes(), Instant::now(), AtomicBool::new(false));
    pair.link.set_down(false);
    let came = thread::scope(|scope| {
        let cutter = scope.spawn(|| {
            let mut next = began + CUT_INTERVAL;
            while !is_done.load(Relaxed) {
                thread::park_timeout(next.saturating_duration_since(Instant::now()));
                if next <= Instant::now() {
                    pair.link.cut(true);
                    next += CUT_INTERVAL;
                }
            }
        });
        let came = listener
            .try_receive(CUT_INTERVAL + Duration::from_secs(16 * bytes as u64) / THIN.bits_per_sec);
        is_done.store(true, Relaxed);
        cutter.thread().unpark();
        came
    });
    ensure!(
        came?.is_some_and(|came| came.payload == file.payload),
        "it did not arrive whole\n{}",
        pair.ship.log()
    );
    let (ratio, secs) = ((pair.bytes() - before) as f64 / bytes as f64, began.elapsed().as_secs());
    let cuts = secs / CUT_INTERVAL.as_secs();
    let result = format!(
        "{bytes} bytes took {ratio:.3} times that, both ways together, in {secs} s with {cuts} cuts"
    );
    ensure!(ratio <= MOST_FILE_RATIO, "{result}");
    Ok(result)
}

/// Spends a budget through a cut and a kill, with more waiting than it allows.
pub(super) fn budget(yard: &Yard, remote: Remote, way: Way) -> Result<String> {
    const BYTES: u64 = 300_000;
    let shape = Shape { bits_per_sec: 1_000_000, round_trip: Duration::from_millis(100) };
    let keys = format!("budget = {{ bytes = {BYTES}, per = 'month' }}\n");
    let mut pair = Pair::new(yard, remote, shape, AtLeastOnce, &keys)?;
    let mut backlog = Vec::from_iter(Telemetry::new(yard.seed).take(3000));
    backlog.extend((remote == Remote::Holdfast).then(|| file(yard, 1_000_000)));
    pair.publish(way, &backlog)?;
    pair.link.set_down(false);
    let (began, mut faults) = (Instant::now(), 0);
    while !pair.ship.log().contains("a budget is spent") {
        ensure!(
            began.elapsed().as_secs() < 120,
            "only {} bytes crossed\n{}",
            pair.bytes(),
            pair.ship.log()
        );
        match (faults, pair.bytes() * 3 / BYTES) {
            (0, 1..) => pair.link.cut(true),
            (1, 2..) => pair.ship.kill_and_restart()?,
            _ => faults -= 1,
        }
        faults += 1;
        thread::sleep(Duration::from_millis(10));
    }
    thread::sleep(Duration::from_secs(4));
    pair.ship.kill_and_restart()?;
    thread::sleep(Duration::from_secs(2));
    let share = pair.bytes() as f64 / BYTES as f64;
    let result = format!("{:.2}% of {BYTES} bytes crossed", 100.0 * share);
    ensure!((0.85..1.0 + MOST_OVERRUN).contains(&share), "{result}");
    Ok(result)
}

/// Counts a connection with a new TLS session and one that resumes it, and then five idle minutes,
/// which hold one report.
pub(super) fn idle(yard: &Yard) -> Result<String> {
    let shore = yard.shore(Remote::Holdfast)?;
    let (link, url) = shore.best_link(THIN)?;
    let _ship = yard.linked_ship(AtLeastOnce, &format!("{url}{LANES}"))?;
    let bytes_in = |secs| {
        let before = link.bytes();
        thread::sleep(Duration::from_secs(secs));
        link.bytes().0 + link.bytes().1 - before.0 - before.1
    };
    let first = bytes_in(15);
    link.cut(true);
    let (again, day) = (bytes_in(15), bytes_in(300) * 288);
    let result = format!("{day} bytes a day; {first} to connect, and {again} to connect again");
    ensure!(again < first && day < 200_000, "{result}");
    Ok(result)
}
