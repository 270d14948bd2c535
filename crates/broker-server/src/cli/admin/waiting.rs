//! `admin backlogs show`, `skip` and `rewind`: the backlog of one reader.

use std::io::Write;

use anyhow::{Context, Result};
use broker_core::Position;
use clap::{Args, Subcommand};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::change::{counted, parse};
use super::messages::parse_messages;
use super::table::{LONG_CELL_BYTES, Table};
use super::{Admin, PAGE_ITEMS, views};
use crate::http::api::{Extent, Page, Rewound};

#[derive(Subcommand)]
pub(super) enum Action {
    /// List the messages that wait for one reader, oldest first
    Show {
        #[command(flatten)]
        reader: Reader,
        /// Start at this offset
        #[arg(long, value_name = "OFFSET", default_value_t = 0)]
        from: u64,
        /// List this many at most
        #[arg(long, value_name = "N")]
        limit: Option<usize>,
    },
    /// Take one message out of a reader's backlog, and keep it as a dead letter
    Skip {
        #[command(flatten)]
        reader: Reader,
        /// The message's offset, as `show` prints it [default: the oldest that waits]
        offset: Option<u64>,
    },
    /// Send a reader again what the history has of its topics, and then its backlog
    Rewind {
        #[command(flatten)]
        reader: Reader,
        /// From where: earliest, a time such as 2030-01-31T03:10:00Z, a span such as -1h, or an offset
        #[arg(allow_hyphen_values = true)]
        position: Position,
        /// Only say how many messages it would get
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Args)]
pub(super) struct Reader {
    #[arg(value_parser = ["session", "group", "dispatcher", "bridge"])]
    kind: String,

    /// A session's client id, a group's whole $share/ filter, or the dispatcher's or bridge's name
    name: String,

    /// Whose session, if several users have this client id. Empty for an anonymous client's
    #[arg(long, value_name = "NAME")]
    user: Option<String>,

    /// To show or skip, only this topic of a dispatcher
    #[arg(long)]
    topic: Option<String>,
}

impl Reader {
    fn body(&self, mut rest: Value) -> Value {
        (rest["kind"], rest["name"]) = (json!(self.kind), json!(self.name));
        (rest["user"], rest["topic"]) = (json!(self.user), json!(self.topic));
        rest
    }

    fn title(&self) -> String {
        format!("the {} {:?}", self.kind, self.name)
    }
}

impl Admin {
    pub(super) fn one_backlog(&mut self, action: Action) -> Result<()> {
        match action {
            Action::Show { reader, from, limit } => self.show_backlog(&reader, from, limit),
            Action::Skip { reader, offset } => self.skip(&reader, offset),
            Action::Rewind { reader, position, dry_run } => self.rewind(&reader, position, dry_run),
        }
    }

    fn show_backlog(&mut self, reader: &Reader, from: u64, limit: Option<usize>) -> Result<()> {
        let (mut table, mut next) = (Table::new(&views::WAITING_MESSAGES), Some(from));
        let (mut left, cut) =
            (limit.unwrap_or(usize::MAX), (!self.json).then_some(LONG_CELL_BYTES));
        while let Some(from) = next.filter(|_| left > 0) {
            let page = self.backlog_page(reader, from, left.min(PAGE_ITEMS), cut)?;
            self.print_items(&mut table, &page.items)?;
            (left, next) = (left.saturating_sub(page.items.len()), page.next);
        }
        if !self.json && table.is_empty() {
            writeln!(self.out, "no {}", views::WAITING_MESSAGES.plural)?;
        }
        Ok(())
    }

    fn skip(&mut self, reader: &Reader, offset: Option<u64>) -> Result<()> {
        let offset = offset.map_or_else(|| self.oldest_offset(reader), Ok)?;
        let reply = self.client.post("backlogs/skip", reader.body(json!({ "offset": offset })))?;
        let list = match reader.kind.as_str() {
            "session" | "group" => "--skipped".into(),
            kind => format!("--{kind} {}", reader.name),
        };
        let title = reader.title();
        let sentence =
            format!("skipped the message {offset} for {title}; `admin dead-letters {list}` has it");
        self.report(reply.get(), &sentence)
    }

    fn oldest_offset(&self, reader: &Reader) -> Result<u64> {
        let mut from = 0;
        loop {
            let page = self.backlog_page(reader, from, 1, Some(0))?;
            if let Some(oldest) = parse_messages(&page.items)?.first() {
                return Ok(oldest.offset);
            }
            from = page.next.with_context(|| format!("nothing waits for {}", reader.title()))?;
        }
    }

    fn rewind(&mut self, reader: &Reader, position: Position, dry_run: bool) -> Result<()> {
        anyhow::ensure!(reader.topic.is_none(), "a rewind is of all topics, so leave out --topic");
        let body = reader.body(json!({ "position": position.to_string(), "dry_run": dry_run }));
        let reply = self.client.post("backlogs/rewind", body)?;
        let Rewound { rewound, messages, counted_all, coverage } = parse(&reply)?;
        if coverage.kind != Extent::Whole {
            eprintln!("warning: {}", coverage.text);
        }
        let done = if rewound { "rewound" } else { "would rewind" };
        let (bound, messages) =
            (if counted_all { "" } else { "at least " }, counted(messages, "message"));
        self.report(reply.get(), &format!("{done} {} by {bound}{messages}", reader.title()))
    }

    fn backlog_page(
        &self,
        reader: &Reader,
        from: u64,
        limit: usize,
        max_payload_bytes: Option<usize>,
    ) -> Result<Page<Box<RawValue>, u64>> {
        let body = json!({ "from": from, "limit": limit, "max_payload_bytes": max_payload_bytes });
        parse(&self.client.post(views::WAITING_MESSAGES.route, reader.body(body))?)
    }
}
