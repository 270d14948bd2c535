//! Keeps the figures of bridges and sites under `$SYS`.

use std::collections::BTreeMap;
use std::sync::Weak;
use std::time::{Duration, Instant};

use broker_runtime::Error;
use broker_runtime::engine::Engine;
use mqtt_codec::TopicBuf;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use tokio::time::sleep;

use super::Running;
use super::report::{self, Report, Site};

/// How soon a connection's change of state is published. A large fleet is looked at less often.
const STATE_POLL: Duration = Duration::from_millis(500);
const POLL_FOR_EACH_SITE: Duration = Duration::from_millis(1);
/// The most that the topics and values of all sites take, since any client can report as a site.
const MAX_SITE_BYTES: usize = 16 << 20;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'/').add(b'+').add(b'#').add(b'%');

type Values = Vec<(String, String)>;

/// Runs until the engine stops, or `running` is gone.
pub(super) async fn keep_publishing(engine: Engine, running: Weak<Running>) -> Result<(), Error> {
    let Some(interval) = engine.settings().sys_interval else { return Ok(()) };
    let (mut last_states, mut counted_at) = (Values::new(), Instant::now());
    while let Some(running) = running.upgrade() {
        let (monitors, sites) = (running.lock().clone(), report::sites(&engine)?);
        let own = monitors.iter().map(|(name, monitor)| (&name[..], monitor.is_connected()));
        let states = states(own, &sites);
        let has_news = sites
            .iter()
            .any(|site| site.last_heard.elapsed().is_ok_and(|age| age < counted_at.elapsed()));
        if states != last_states
            || has_news
            || (!states.is_empty() && counted_at.elapsed() >= interval)
        {
            let mut values = states.clone();
            for (name, monitor) in &monitors {
                let (status, path) = (monitor.read()?, format!("bridges/{name}"));
                add_report(&mut values, &path, &Report::new(&status, report::disk(&engine)?));
                values.extend(status.lanes.iter().map(|lane| {
                    (
                        format!("{path}/lanes/{}/replaced", lane.name),
                        lane.messages_replaced.to_string(),
                    )
                }));
            }
            add_sites(&mut values, &sites, MAX_SITE_BYTES);
            // A name that is too long for a topic is left out.
            let values = values.into_iter().filter_map(|(path, value)| {
                Some((format!("$SYS/broker/{path}").parse::<TopicBuf>().ok()?, value))
            });
            let values = Vec::from_iter(values);
            engine.queues(|queues| queues.set_sys_values(values))?;
            (last_states, counted_at) = (states, Instant::now());
        }
        drop((running, monitors));
        sleep(STATE_POLL.max(POLL_FOR_EACH_SITE * sites.len() as u32)).await;
    }
    Ok(())
}

/// Mosquitto's `connection/NAME/state`, for this broker's bridges by name and for sites by client
/// id. A site whose id another user or a bridge also has is left out, so it speaks for no other.
fn states<'a>(own: impl Iterator<Item = (&'a str, bool)>, sites: &'a [Site]) -> Values {
    let mut states = BTreeMap::new();
    for site in sites {
        states
            .entry(&site.client_id[..])
            .and_modify(|state| *state = None)
            .or_insert(Some(site.is_connected));
    }
    states.extend(own.map(|(name, is_connected)| (name, Some(is_connected))));
    let states = states.into_iter().filter_map(|(name, state)| {
        Some((format!("connection/{}/state", level(name)), u8::from(state?).to_string()))
    });
    states.collect()
}

/// Adds as many sites as fit in `room_bytes`. Those with the longest names are left out first.
fn add_sites(values: &mut Values, sites: &[Site], mut room_bytes: usize) {
    let mut sites = Vec::from_iter(sites);
    sites.sort_by_key(|site| site.client_id.len() + site.user.as_ref().map_or(0, String::len));
    for site in sites {
        let start = values.len();
        add_site(values, site);
        let bytes = values[start..].iter().map(|(path, value)| path.len() + value.len()).sum();
        let Some(left_bytes) = room_bytes.checked_sub(bytes) else { return values.truncate(start) };
        room_bytes = left_bytes;
    }
}

fn add_site(values: &mut Values, site: &Site) {
    let path = format!(
        "sites/{}/{}",
        level(site.user.as_deref().unwrap_or_default()),
        level(&site.client_id)
    );
    let last_heard = humantime::format_rfc3339_seconds(site.last_heard);
    values.push((format!("{path}/connected"), u8::from(site.is_connected).to_string()));
    values.push((format!("{path}/last_heard"), last_heard.to_string()));
    add_report(values, &path, &site.report);
}

fn add_report(values: &mut Values, path: &str, report: &Report) {
    values.push((format!("{path}/link"), report.link.clone()));
    let mut add =
        |name: &str, value: u64| values.push((format!("{path}/{name}"), value.to_string()));
    if let Some((used_bytes, room_bytes)) = report.disk {
        add("disk/used_bytes", used_bytes);
        add("disk/room_bytes", room_bytes);
    }
    if let Some(status) = report.budget {
        add("budget/bytes", status.budget.bytes.get());
        add("budget/used_bytes", status.used_bytes);
        add("budget/spent", status.is_spent.into());
    }
    for lane in &report.lanes {
        add(&format!("lanes/{}/messages", lane.name), lane.messages);
        add(&format!("lanes/{}/bytes", lane.name), lane.bytes);
        add(
            &format!("lanes/{}/oldest_age_seconds", lane.name),
            lane.oldest_age.unwrap_or_default().as_secs(),
        );
    }
}

/// `text` as one level of a topic.
fn level(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sites_with_the_longest_names_are_left_out_when_there_is_no_room() {
        let sites = ["a".repeat(200), "seven".into()].map(|client_id| Site {
            user: None,
            client_id,
            is_connected: true,
            last_heard: std::time::SystemTime::UNIX_EPOCH,
            report: Report::default(),
        });
        let mut values = Values::new();
        add_sites(&mut values, &sites, 500);
        assert!(!values.is_empty() && values.iter().all(|(path, _)| path.contains("/seven/")));
    }
}
