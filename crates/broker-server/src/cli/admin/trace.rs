//! `admin trace`: one client's packets as they come, until the command is interrupted.

use std::io::Write;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::Admin;
use super::table::{Kind, cell};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a trace that has begun waits for a broker that restarts, or for a new leader.
const MAX_OUTAGE: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
struct TracePage {
    items: Vec<Box<RawValue>>,
    next: String,
    lost: u64,
    restarted: bool,
}

impl Admin {
    pub(super) fn trace(&mut self, client_id: &str) -> Result<()> {
        let mut page = self.trace_page(&[("client_id", client_id)])?;
        loop {
            self.print_trace(&page)?;
            if page.items.is_empty() && page.lost == 0 {
                thread::sleep(POLL_INTERVAL);
            }
            let asked_at = Instant::now();
            page = loop {
                match self.trace_page(&[("client_id", client_id), ("from", &page.next)]) {
                    Err(_) if asked_at.elapsed() < MAX_OUTAGE => thread::sleep(POLL_INTERVAL),
                    outcome => break outcome?,
                }
            };
        }
    }

    fn trace_page(&self, query: &[(&str, &str)]) -> Result<TracePage> {
        serde_json::from_str(self.client.get("trace", query)?.get())
            .context("the reply is not a trace")
    }

    fn print_trace(&mut self, page: &TracePage) -> Result<()> {
        if page.restarted {
            let sentence = "the trace was interrupted, so lines may be missing";
            self.report(&json!({ "restarted": true }).to_string(), sentence)?;
        }
        if page.lost > 0 {
            let sentence = format!("{} lines were lost, because the client is too fast", page.lost);
            self.report(&json!({ "lost": page.lost }).to_string(), &sentence)?;
        }
        for item in &page.items {
            let [time, address, direction] =
                ["time", "address", "direction"].map(|name| cell(item, name, Kind::Text));
            let text = cell(item, "text", Kind::Prose);
            self.report(item.get(), &format!("{time}  {address}  {direction:4}  {text}"))?;
        }
        Ok(self.out.flush()?)
    }
}
