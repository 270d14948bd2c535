//! Subscribers that ask for a history's messages.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mqtt_codec::{Packet, QoS};

use super::Workload;
use super::connection::Connection;
use super::message::{Delivery, Template};
use super::wire::{self, Session};

/// Replaces each subscriber's session with one that has asked for all of the past, and has left
/// before acknowledging any of it.
pub(super) fn ask_and_leave(broker: SocketAddr, workload: &Workload) -> Result<()> {
    for index in 0..workload.shape.subscribers() {
        let open = |session| {
            Connection::open(broker, workload.dialect, &workload.subscriber_id(index), session)
        };
        open(Session::Clean)?.disconnect()?;
        let mut connection = open(Session::New)?;
        let replay = |filter| format!("$replay/earliest/{filter}");
        let filters = Vec::from_iter(workload.filters(index).into_iter().map(replay));
        connection.send(&wire::subscribe(workload.dialect, &filters, workload.qos)?)?;
        connection.receive(|reply| wire::check_suback(&reply, filters.len(), workload.qos))?;
        connection.disconnect()?;
    }
    Ok(())
}

/// Replays the last hour of one publisher's topic, which must be its `count` messages, unchanged and
/// in order. Returns the times from SUBSCRIBE to the first and to the last.
pub(crate) fn replay_one_topic(
    broker: SocketAddr,
    workload: &Workload,
    site: usize,
    count: u64,
) -> Result<[Duration; 2]> {
    let mut connection = Connection::open(broker, workload.dialect, "reader", Session::Clean)?;
    let (template, filter) = (Template::new(workload, site)?, workload.topic(site));
    let began = Instant::now();
    let request = [format!("$replay/-1h/{filter}")];
    connection.send(&wire::subscribe(workload.dialect, &request, QoS::AtMostOnce)?)?;
    connection.receive(|reply| wire::check_suback(&reply, 1, QoS::AtMostOnce))?;
    let mut first = None;
    for due in 0..count {
        connection.receive(|packet| {
            let Packet::Publish(publish) = packet else { bail!("a subscriber got {packet:?}") };
            let delivery = Delivery::of(&publish).context("a message was cut short")?;
            let is_due = delivery.stamp.sequence == due && template.matches(&delivery);
            ensure!(is_due, "message {due} of a replay was lost, overtaken or changed");
            Ok(())
        })?;
        first.get_or_insert_with(|| began.elapsed());
    }
    Ok([first.context("nothing was replayed")?, began.elapsed()])
}
