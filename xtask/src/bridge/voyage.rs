//! Whether every message arrives, in order, whatever becomes of the link and the brokers.

use std::time::{Duration, Instant};
use std::{slice, thread};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use mqtt_client::codec::QoS;

use super::SATELLITE;
use super::client::{Client, Message};
use super::station::{PREFIX, Remote, Station, Yard};
use super::telemetry::Telemetry;
use crate::slow_link::SlowLink;

/// So that a dead link is given up in seconds.
const IMPATIENT: &str = "keep_alive = '3s'\ntimeout = '2s'\nmin_bytes_per_second = 8000";
/// A fault waits for this much to have crossed since the last, which is past any handshake.
const UNDER_WAY_BYTES: u64 = 3000;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy)]
enum Fault {
    Cut,
    /// The shore does not notice.
    HalfCut,
    /// Shorter than the timeout.
    Stall,
    /// The connection never passes another byte.
    Darkness,
    KillShip,
    KillShore,
    /// The better link goes down, and the other takes over.
    LeaveHarbour,
    /// The better link comes back.
    EnterHarbour,
}

/// The lanes of a voyage that has some. Each also matches the bridge's own filters.
const LANES: &str = "
    [[bridge.lane]]
    name = 'engines'
    out = ['ship/engine/#']
    in = ['orders/urgent']
    [[bridge.lane]]
    name = 'reefers'
    out = ['ship/reefer/#', 'ship/engine/#']
";

fn lane_of(topic: &str) -> usize {
    let is_in = |names: &&[&str]| names.iter().any(|name| topic.contains(name));
    [&["/engine/", "/urgent"][..], &["/reefer/"]].iter().take_while(|names| !is_in(names)).count()
}

/// Publishes at both ends, and strikes while each batch is crossing. With `has_lanes`, the bridge has
/// three lanes and two links.
pub(super) fn run(
    yard: &Yard,
    remote: Remote,
    qos: QoS,
    protocol: &str,
    rounds: usize,
    has_lanes: bool,
) -> Result<String> {
    use Fault::{Cut, Darkness, EnterHarbour, HalfCut, KillShip, KillShore, LeaveHarbour, Stall};
    let mut shore = yard.shore(remote)?;
    let links =
        [SlowLink::to(shore.address(), SATELLITE)?, SlowLink::to(shore.address(), SATELLITE)?];
    let (harbour, keys) = (&links[0], format!("{IMPATIENT}\nprotocol = '{protocol}'\n"));
    let mut ship = if has_lanes {
        let tables = links
            .each_ref()
            .map(|link| format!("[[bridge.link]]\nurl = 'tcp://{}'\n", link.address()));
        yard.linked_ship(qos, &format!("{keys}{LANES}{}", tables.concat()))?
    } else if remote == Remote::HoldfastOfOldShip {
        yard.earlier()?.ship(harbour.address(), qos, &keys)?
    } else {
        yard.ship(harbour.address(), qos, &keys)?
    };
    let lane = |topic: &str| if has_lanes { lane_of(topic) } else { 0 };
    // These two stay away until the end, so that any repeat is the bridge's.
    Client::open(shore.address(), "office")?.subscribed("fleet/7/ship/#", qos)?;
    Client::open(ship.address(), "crew")?.subscribed("orders/#", qos)?;

    let mut faults = vec![Cut, KillShip, Stall, Darkness, HalfCut];
    // Mosquitto loses what it has acknowledged when it is killed.
    faults.extend((remote != Remote::Mosquitto).then_some(KillShore));
    if has_lanes {
        faults.insert(3, LeaveHarbour);
        faults.insert(5, EnterHarbour);
    }
    // A few seconds of the link, which only two Holdfasts at MQTT 5 compress.
    let batch = match (remote, protocol) {
        (Remote::Holdfast, "5") => 1600,
        (Remote::OldHoldfast | Remote::HoldfastOfOldShip, "5") => 800,
        _ => 120,
    };
    let bytes_up = || links.iter().map(|link| link.bytes().0).sum();
    let (mut telemetry, mut random) = (Telemetry::new(yard.seed), Rng::with_seed(yard.seed));
    let (mut sent, mut orders) = (Vec::new(), Vec::new());
    for fault in faults.repeat(rounds) {
        let (before, mut readings): (u64, _) =
            (bytes_up(), Vec::from_iter(telemetry.by_ref().take(batch)));
        if has_lanes {
            let photo = Vec::from_iter(std::iter::repeat_with(|| random.u8(..)).take(12_000));
            readings.insert(batch / 8, Message::new("ship/reefer/photo", photo));
        }
        Client::open(ship.address(), "sensors")?.publish(&readings, qos)?;
        sent.extend(readings.iter().map(|reading| reading.under(PREFIX)));
        await_bytes(bytes_up, before + UNDER_WAY_BYTES).with_context(|| ship.log())?;
        if orders.is_empty() {
            // Orders are kept only once every lane has connected and subscribed.
            thread::sleep(if has_lanes { 6 * SATELLITE.round_trip } else { Duration::ZERO });
        }
        // The first time, this lets the bridge's SUBSCRIBE arrive.
        thread::sleep(SATELLITE.round_trip / 2);
        let numbers = orders.len()..orders.len() + 60;
        let batch = Vec::from_iter(numbers.map(|number| {
            Message::new(["orders/route", "orders/urgent"][number % 2], format!("order {number}"))
        }));
        Client::open(shore.address(), "planner")?
            .publish(&Vec::from_iter(batch.iter().map(|order| order.under(PREFIX))), qos)?;
        orders.extend(batch);

        thread::sleep(Duration::from_millis(random.u64(..1000)));
        match fault {
            Cut => links.iter().for_each(|link| link.cut(true)),
            HalfCut => links.iter().for_each(|link| link.cut(false)),
            Stall => harbour.stall(Duration::from_millis(1500)),
            Darkness => links.iter().for_each(SlowLink::go_dark),
            LeaveHarbour => {
                harbour.set_down(true);
                harbour.cut(false);
            }
            EnterHarbour => harbour.set_down(false),
            KillShip => ship.kill_and_restart()?,
            KillShore => shore.kill_and_restart()?,
        }
    }

    let mut office = Client::open(shore.address(), "office")?;
    let mut out =
        office.expect_lanes(&sent, lane).with_context(|| format!("ashore\n{}", ship.log()))?;
    let mut crew = Client::open(ship.address(), "crew")?;
    let mut back =
        crew.expect_lanes(&orders, lane).with_context(|| format!("aboard\n{}", ship.log()))?;

    // One more message in each lane. Any late repeat or echo comes before it.
    for topic in &["ship/log", "ship/engine/1", "ship/reefer/1"][..if has_lanes { 3 } else { 1 }] {
        let reading = Message::new(*topic, "end");
        Client::open(ship.address(), "sensors")?.publish(slice::from_ref(&reading), qos)?;
        out += office.expect_after(&sent, &reading.under(PREFIX)).with_context(|| ship.log())?;
    }
    for topic in &["orders/route", "orders/urgent"][..if has_lanes { 2 } else { 1 }] {
        let order = Message::new(*topic, "end");
        Client::open(shore.address(), "planner")?.publish(&[order.under(PREFIX)], qos)?;
        back += crew.expect_after(&orders, &order).with_context(|| ship.log())?;
    }
    let result = format!(
        "{} messages out and {} in, all in order, through {} faults; {out} and {back} came again",
        sent.len(),
        orders.len(),
        faults.len() * rounds,
    );
    ensure!(!has_lanes || links[1].bytes().0 > 0, "the second link was never used");
    ensure!(qos < QoS::ExactlyOnce || out + back == 0, "{result}");
    Ok(result)
}

/// A Mosquitto on the ship, whose bridge carries the same filter both ways, at each version.
pub(super) fn mosquitto_bridge(yard: &Yard) -> Result<String> {
    for version in ["mqttv311", "mqttv50"] {
        let shore = yard.shore(Remote::Holdfast)?;
        let mut office =
            Client::open(shore.address(), "office")?.subscribed("fleet/#", QoS::AtLeastOnce)?;
        let link = SlowLink::to(shore.address(), SATELLITE)?;
        let more = format!("bridge_protocol_version {version}");
        let mut ship = Station::mosquitto_ship(&link, &["ship/# both"], &more)?;
        let mut crew =
            Client::open(ship.address(), "crew")?.subscribed("ship/#", QoS::AtLeastOnce)?;

        let mut readings: Vec<_> = Telemetry::new(yard.seed).take(50).collect();
        Client::open(ship.address(), "sensors")?.publish(&readings, QoS::AtLeastOnce)?;
        let ashore = Vec::from_iter(readings.iter().map(|reading| reading.under(PREFIX)));
        let repeats = office.expect(&ashore).with_context(|| ship.log())?;
        let order = Message { retain: true, ..Message::new("ship/route", "Busan") };
        Client::open(shore.address(), "planner")?
            .publish(&[order.under(PREFIX)], QoS::AtLeastOnce)?;
        // An echo would come before it.
        readings.push(Message { retain: false, ..order.clone() });
        ensure!(repeats + crew.expect(&readings)? == 0, "messages came back at {version}");
        let mut late =
            Client::open(ship.address(), "late")?.subscribed("ship/route", QoS::AtLeastOnce)?;
        ensure!(late.receive()? == order, "the retain flag was lost at {version}");
    }
    Ok("both ways at 3.1.1 and 5, with no echo, and retain flags kept".into())
}

/// Each way in which Mosquitto refuses a message for good costs that message alone.
pub(super) fn mosquitto_limits(yard: &Yard) -> Result<String> {
    let cases = [
        ("max_packet_size 1000", "5"),
        ("max_packet_size 1000", "3.1.1"),
        ("message_size_limit 1000", "5"),
        ("max_qos 1\nretain_available false\nmax_packet_size 1000", "5"),
    ];
    for (limit, protocol) in cases {
        let shore = Station::mosquitto(limit)?;
        let mut office =
            Client::open(shore.address(), "office")?.subscribed("fleet/#", QoS::AtLeastOnce)?;
        let mut ship =
            yard.ship(shore.address(), QoS::ExactlyOnce, &format!("protocol = '{protocol}'"))?;
        let last = Message { retain: true, ..Message::new("ship/log", "after") };
        let messages = [
            Message::new("ship/log", "before"),
            Message::new("ship/photo", "x".repeat(2000)),
            last,
        ];
        Client::open(ship.address(), "sensors")?.publish(&messages, QoS::AtLeastOnce)?;
        let expected = ["before", "after"].map(|text| Message::new("ship/log", text).under(PREFIX));
        let repeats = office
            .expect(&expected)
            .with_context(|| format!("{limit:?} at {protocol}\n{}", ship.log()))?;
        ensure!(repeats == 0, "a message came twice with {limit:?} at {protocol}");
        let began = Instant::now();
        while !ship.log().contains("keeping a dead letter") {
            ensure!(
                began.elapsed() < PATIENCE,
                "no dead letter with {limit:?} at {protocol}\n{}",
                ship.log()
            );
            thread::sleep(Duration::from_millis(10));
        }
    }
    Ok(format!(
        "{} ways of refusing, and each made a dead letter and let the rest through",
        cases.len()
    ))
}

fn await_bytes(bytes_up: impl Fn() -> u64, up: u64) -> Result<()> {
    let began = Instant::now();
    while bytes_up() < up {
        ensure!(began.elapsed() < PATIENCE, "the bridge stopped sending");
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
