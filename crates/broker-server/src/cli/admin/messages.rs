//! `admin messages`: a query of the histories. It asks for a page at a time, so any number of
//! messages takes little memory, and a slow reader of its output holds nothing on the broker.

use std::io::Write;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use broker_core::Position;
use serde_json::value::RawValue;

use super::table::{LONG_CELL_BYTES, Table};
use super::{Admin, PAGE_ITEMS, views};
use crate::http::api::{Extent, MessagePage, StoredMessage, csv};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long `--follow` waits for a broker that restarts, or for a new leader.
const MAX_OUTAGE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub(super) struct Options {
    /// An MQTT filter, such as 'ship/+/engine'
    filter: String,

    /// Start here: earliest, a time such as 2030-01-31T03:10:00Z, a span such as -1h, or an offset
    #[arg(long, value_name = "POSITION", allow_hyphen_values = true, default_value = "earliest")]
    from: Position,

    /// End here, and not at the newest message
    #[arg(long, value_name = "POSITION", allow_hyphen_values = true)]
    to: Option<Position>,

    /// Only the newest N of those messages
    #[arg(long, value_name = "N")]
    last: Option<usize>,

    /// Go on to print each new message, until interrupted
    #[arg(long)]
    follow: bool,

    /// Print CSV that is safe to open in a spreadsheet
    #[arg(long)]
    csv: bool,
}

type Query = Vec<(&'static str, String)>;

impl Options {
    fn query(&self) -> Query {
        let mut query = vec![("filter", self.filter.clone()), ("from", self.from.to_string())];
        query.extend(self.to.map(|to| ("to", to.to_string())));
        query
    }
}

impl Admin {
    pub(super) fn messages(&mut self, mut options: Options) -> Result<()> {
        ensure!(!(self.json && options.csv), "give --json or --csv, not both");
        if let Some(count) = options.last {
            self.narrow_to_last(&mut options, count)?;
        }
        let mut query = options.query();
        query.extend([("limit", PAGE_ITEMS.to_string()), ("follow", options.follow.to_string())]);
        match (self.json, options.csv) {
            (true, _) => {}
            (_, true) => query.push(("raw", true.to_string())),
            _ => query.push(("max_payload_bytes", LONG_CELL_BYTES.to_string())),
        }

        let mut page = self.message_page(&query, None)?;
        match page.coverage.kind {
            Extent::Whole => {}
            Extent::Nothing => bail!(
                "no history keeps {0:?}; add [[history]] with filters = [{0:?}] to the broker's \
                 settings and reload them, and it keeps what is published from then on",
                options.filter
            ),
            Extent::Since | Extent::SomeTopics | Extent::Ahead => {
                eprintln!("warning: {}", page.coverage.text)
            }
        }
        if options.csv {
            self.out.write_all(csv::HEADER.as_bytes())?;
        }
        let (mut table, mut has_gap) = (Table::new(&views::MESSAGES), false);
        loop {
            if let Some(gap) = &page.gap {
                eprintln!("warning: {gap}");
                has_gap = true;
            }
            if options.csv {
                let (rows, mut text) = (parse_messages(&page.items)?, Vec::new());
                csv::write_rows(&rows, &mut text)?;
                self.out.write_all(&text)?;
            } else {
                self.print_items(&mut table, &page.items)?;
            }
            self.out.flush()?;
            let Some(cursor) = page.next else { break };
            if page.caught_up {
                thread::sleep(POLL_INTERVAL);
            }
            page = self
                .later_page(&query, &cursor, options.follow)
                .context("the output is incomplete")?;
        }
        ensure!(!has_gap, "the output is incomplete: it lacks the messages warned of above");
        if !self.json && !options.csv && table.is_empty() {
            writeln!(self.out, "no messages")?;
        }
        Ok(())
    }

    /// Moves `from` up to the newest `count` messages, by going backwards through their offsets.
    fn narrow_to_last(&self, options: &mut Options, count: usize) -> Result<()> {
        let mut query = options.query();
        let limit = count.saturating_add(1).min(PAGE_ITEMS).to_string();
        query.extend([("order", "newest".into()), ("limit", limit)]);
        query.push(("max_payload_bytes", "0".into()));
        let (mut seen, mut cursor) = (0, None);
        loop {
            let page = self.message_page(&query, cursor.as_deref())?;
            for StoredMessage { offset, .. } in parse_messages(&page.items)? {
                if seen == 0 && !options.follow {
                    options.to = Some(Position::Offset(offset));
                }
                if seen == count {
                    options.from = Position::Offset(offset + 1);
                    return Ok(());
                }
                seen += 1;
            }
            cursor = page.next;
            if cursor.is_none() {
                return Ok(());
            }
        }
    }

    fn later_page(&self, query: &Query, cursor: &str, is_patient: bool) -> Result<MessagePage> {
        let asked_at = Instant::now();
        loop {
            match self.message_page(query, Some(cursor)) {
                Err(_) if is_patient && asked_at.elapsed() < MAX_OUTAGE => {
                    thread::sleep(POLL_INTERVAL);
                }
                outcome => return outcome,
            }
        }
    }

    fn message_page(&self, query: &Query, cursor: Option<&str>) -> Result<MessagePage> {
        let pairs = query.iter().map(|(key, value)| (*key, value.as_str()));
        let pairs = Vec::from_iter(pairs.chain(cursor.map(|cursor| ("cursor", cursor))));
        let page = self.client.get(views::MESSAGES.route, &pairs)?;
        serde_json::from_str(page.get()).context("the reply is not a page of messages")
    }
}

/// Parses messages that were asked for in their raw form.
pub(super) fn parse_messages(items: &[Box<RawValue>]) -> Result<Vec<StoredMessage>> {
    let parse =
        |json| serde_json::from_str(json).context("the reply has an item that is no message");
    items.iter().map(|item| parse(item.get())).collect()
}
