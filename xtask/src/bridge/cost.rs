//! How much of the link a bridge uses, and how many of its bytes.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mqtt_client::codec::QoS;

use super::SATELLITE;
use super::client::{Client, Message};
use super::station::{PREFIX, Remote, Station, Yard};
use super::telemetry::Telemetry;
use crate::slow_link::{Shape, SlowLink};

const LEAST_SHARE: f64 = 0.9;
/// Mosquitto's.
const DEFAULT_RECEIVE_MAXIMUM: f64 = 20.0;
/// For a backlog, and for messages that come one at a time.
const MOST_BYTES_RATIOS: [f64; 2] = [0.07, 0.25];
/// Between Holdfasts a faster link is not filled: `max_inflight` messages take too few bytes.
const TRUNK: Shape = Shape { bits_per_sec: 16_000, ..SATELLITE };

/// Drains a backlog of about a minute. The time counts from CONNECT, so it includes the ramp.
pub(super) fn link_use(yard: &Yard, remote: Remote, qos: QoS, protocol: &str) -> Result<String> {
    let (count, shape) =
        if remote == Remote::Holdfast { (22_000, TRUNK) } else { (4000, SATELLITE) };
    let more = format!("protocol = '{protocol}'");
    let messages: Vec<_> = Telemetry::new(yard.seed).take(count).collect();
    let link = carry(
        yard.shore(remote)?,
        shape,
        |link| yard.ship(link.address(), qos, &more),
        &messages,
        None,
        false,
    )?;
    let (share, (up, _)) = (link.share_used(), link.bytes());
    let result = format!("{:.1}% of the link, {count} messages in {up} bytes", 100.0 * share);
    let is_capped = (remote, protocol) == (Remote::DefaultMosquitto, "5");
    let most_per_sec = DEFAULT_RECEIVE_MAXIMUM / SATELLITE.round_trip.as_secs_f64();
    let cap = most_per_sec * (8 * up) as f64 / count as f64 / f64::from(SATELLITE.bits_per_sec);
    ensure!(share >= LEAST_SHARE * if is_capped { cap } else { 1.0 }, "{result}");
    if is_capped {
        return Ok(format!("{result}; its Receive Maximum allows {:.1}%", 100.0 * cap));
    }
    Ok(result)
}

/// Sends the same messages between two Holdfasts and between two Mosquittos, at QoS 1: as a backlog,
/// or as they are published, `per_sec`.
pub(super) fn bytes(yard: &Yard, count: usize, per_sec: Option<u32>) -> Result<String> {
    let messages: Vec<_> = Telemetry::new(yard.seed).take(count).collect();
    let total = |link: SlowLink| link.bytes().0 + link.bytes().1;
    let (ours, theirs) = thread::scope(|scope| {
        let theirs = scope.spawn(|| {
            let ship =
                |link: &_| Station::mosquitto_ship(link, &["ship/# out"], "notifications false");
            carry(yard.shore(Remote::Mosquitto)?, SATELLITE, ship, &messages, per_sec, true)
                .context("Mosquitto's bridge")
        });
        let ship = |link: &SlowLink| yard.ship(link.address(), QoS::AtLeastOnce, "");
        let ours = yard
            .shore(Remote::Holdfast)
            .and_then(|shore| carry(shore, SATELLITE, ship, &messages, per_sec, false));
        (ours, theirs.join().expect("a check reports its failure"))
    });
    let (ours, theirs) = (total(ours?), total(theirs?));
    let (ratio, each) = (ours as f64 / theirs as f64, |bytes: u64| bytes as f64 / count as f64);
    let payload = each(messages.iter().map(|message| message.payload.len() as u64).sum());
    let result = format!(
        "{ratio:.3} of Mosquitto's; {:.1} against {:.1} bytes a message, for payloads of {payload:.0}",
        each(ours),
        each(theirs),
    );
    ensure!(ratio <= MOST_BYTES_RATIOS[usize::from(per_sec.is_some())], "{result}");
    Ok(result)
}

/// Returns the link, once each message has crossed it exactly once and been acknowledged.
fn carry(
    shore: Station,
    shape: Shape,
    ship: impl FnOnce(&SlowLink) -> Result<Station>,
    messages: &[Message],
    per_sec: Option<u32>,
    is_baseline: bool,
) -> Result<SlowLink> {
    let mut listener =
        Client::open(shore.address(), "office")?.subscribed("fleet/#", QoS::AtLeastOnce)?;
    let link = SlowLink::to(shore.address(), shape)?;
    // Mosquitto's bridge loses messages to attempts that fail, and its bytes are the same either way.
    link.set_down(per_sec.is_none() && !is_baseline);
    let mut ship = ship(&link)?;
    let mut sensors = Client::open(ship.address(), "sensors")?;
    match per_sec {
        None => sensors.publish(messages, QoS::AtLeastOnce)?,
        Some(rate) => messages.chunks(1).try_for_each(|one| {
            thread::sleep(Duration::from_secs(1) / rate);
            sensors.publish(one, QoS::AtLeastOnce)
        })?,
    }
    link.set_down(false);
    let expected: Vec<_> = messages.iter().map(|message| message.under(PREFIX)).collect();
    let repeats = listener.expect(&expected).with_context(|| ship.log())?;
    ensure!(repeats == 0, "{repeats} messages came twice over a sound link");
    thread::sleep(2 * SATELLITE.round_trip);
    Ok(link)
}
