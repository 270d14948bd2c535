//! `broker-server admin`: looks into a running broker and changes it, through its API.

mod backup;
mod change;
mod client;
mod cluster;
mod dead_letters;
mod https;
mod messages;
mod pinned;
mod status;
mod table;
mod topics;
mod trace;
pub(super) mod transform;
mod views;
mod waiting;

use std::io::{self, BufWriter, StdoutLock, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use self::client::{Client, Target};
use self::table::{Table, View, json_line};
use crate::http::api::Page;

/// The most that the API puts in a page.
const PAGE_ITEMS: usize = 1000;
/// Long enough for the broker to count its backlogs again.
const RECOUNT_WAIT: Duration = Duration::from_secs(2);

#[derive(Args)]
pub(super) struct Options {
    /// Print JSON: one object, or a line for each item of a list
    #[arg(long, global = true)]
    json: bool,

    #[command(flatten)]
    target: Target,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show how the broker is doing, and whose backlogs are the largest
    Status,
    /// List the sessions, groups, dispatchers and bridges that have the most waiting, or show,
    /// skip in or rewind the backlog of one
    Backlogs {
        #[command(subcommand)]
        action: Option<waiting::Action>,
    },
    /// Print the messages that the histories keep, by topic and time
    Messages(messages::Options),
    /// List the histories, and how far back each reaches
    Histories,
    /// List the connected clients, or disconnect one
    Clients(Listing<ClientAction>),
    /// List the sessions, connected or not, or drop one
    Sessions(Listing<SessionAction>),
    /// List a session's subscriptions
    Subscriptions(SessionName),
    /// List the topics that have had a message, with their rates and last values
    Topics(topics::Options),
    /// List the latest connections, disconnections, subscriptions, refusals and drops
    Events {
        /// Only this client's
        client_id: Option<String>,
        /// List this many at most
        #[arg(long, value_name = "N")]
        limit: Option<usize>,
    },
    /// Follow a client's packets in both directions, until interrupted
    Trace { client_id: String },
    /// List the shared subscription groups
    Groups,
    /// List the retained messages, or delete some
    Retained(Listing<RetainedAction>),
    /// List the dispatchers, or drop what waits for one that no longer takes it
    Dispatchers {
        #[command(subcommand)]
        action: Option<DispatcherAction>,
    },
    /// List, replay or purge dead letters
    DeadLetters(dead_letters::Options),
    /// List the dead-letter queues that are running or still hold letters
    DeadLetterQueues,
    /// List the bridges
    Bridges,
    /// List the bridges' lanes, and what waits in each
    Lanes,
    /// List the bridges' links, and how much of each budget is spent
    Links,
    /// List the sites whose bridges report to this broker
    Sites,
    /// Show each node's role and lag, or add, remove or replace one
    Cluster {
        #[command(subcommand)]
        action: Option<cluster::Action>,
    },
    /// Copy the data into a new folder, which --data-dir opens, while the broker runs
    Backup { dir: PathBuf },
}

#[derive(Args)]
struct Listing<Action: Subcommand> {
    /// List only those whose client id or topic starts with this
    #[arg(long, value_name = "TEXT")]
    prefix: Option<String>,

    /// List this many at most
    #[arg(long, value_name = "N")]
    limit: Option<usize>,

    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Args)]
struct SessionName {
    client_id: String,

    /// Whose session, if several users have this client id. Empty for an anonymous client's
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

#[derive(Subcommand)]
enum ClientAction {
    /// Close a client's connection. A persistent session stays
    Disconnect(SessionName),
}

#[derive(Subcommand)]
enum SessionAction {
    /// End a session, with all that waits for it and for the groups whose last member it is
    Drop {
        #[command(flatten)]
        session: SessionName,
        /// Only say what would be lost
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Subcommand)]
enum DispatcherAction {
    /// Drop its suspended checkpoints, and forget it if it is not in the configuration
    Drop {
        name: String,
        /// Only say what would be lost
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Subcommand)]
enum RetainedAction {
    /// Delete the retained message of a topic, or of every topic that a filter matches
    Delete {
        filter: String,
        /// Only say how many there are
        #[arg(long)]
        dry_run: bool,
        /// Only the messages up to this id, which --dry-run prints, and none that came since
        #[arg(long, value_name = "ID")]
        through: Option<u64>,
    },
}

type Query<'a> = Vec<(&'static str, &'a str)>;

impl SessionName {
    fn query(&self) -> Query<'_> {
        let user = self.user.as_deref().map(|user| ("user", user));
        [("client_id", &*self.client_id)].into_iter().chain(user).collect()
    }
}

pub(super) fn run(Options { target, json, command }: Options) -> Result<()> {
    let out = BufWriter::new(io::stdout().lock());
    let mut admin = Admin { client: Client::new(target)?, json, out };
    let outcome = admin.run(command).and_then(|()| Ok(admin.out.flush()?));
    // A closed pipe, as with `| head`, is no failure. Only output errors are bare `io::Error`s.
    outcome.or_else(|error| {
        match error.chain().next().and_then(|outermost| outermost.downcast_ref::<io::Error>()) {
            Some(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            Some(_) => Err(error.context("cannot write to standard output")),
            None => Err(error),
        }
    })
}

struct Admin {
    client: Client,
    json: bool,
    out: BufWriter<StdoutLock<'static>>,
}

impl Admin {
    fn run(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Status => self.status(),
            Command::Backlogs { action: None } => self.backlogs(None),
            Command::Backlogs { action: Some(action) } => self.one_backlog(action),
            Command::Messages(options) => self.messages(options),
            Command::Histories => self.list(&views::HISTORIES, Vec::new(), None),
            Command::Clients(listing) => match &listing.action {
                None => self.list_by_prefix(&views::CLIENTS, &listing),
                Some(ClientAction::Disconnect(session)) => self.disconnect(session),
            },
            Command::Sessions(listing) => match &listing.action {
                None => self.list_by_prefix(&views::SESSIONS, &listing),
                Some(SessionAction::Drop { session, dry_run }) => {
                    self.drop_session(session, *dry_run)
                }
            },
            Command::Subscriptions(session) => {
                self.list(&views::SUBSCRIPTIONS, session.query(), None)
            }
            Command::Topics(options) => self.topics(&options),
            Command::Events { client_id, limit } => {
                let query = Vec::from_iter(client_id.as_deref().map(|id| ("client_id", id)));
                self.list(&views::EVENTS, query, limit)
            }
            Command::Trace { client_id } => self.trace(&client_id),
            Command::Groups => self.list(&views::GROUPS, Vec::new(), None),
            Command::Retained(listing) => match &listing.action {
                None => self.list_by_prefix(&views::RETAINED, &listing),
                Some(RetainedAction::Delete { filter, dry_run, through }) => {
                    self.delete_retained(filter, *dry_run, *through)
                }
            },
            Command::Dispatchers { action } => match action {
                None => self.list(&views::DISPATCHERS, Vec::new(), None),
                Some(DispatcherAction::Drop { name, dry_run }) => {
                    self.drop_checkpoints(&name, dry_run)
                }
            },
            Command::DeadLetters(options) => self.dead_letters(options),
            Command::DeadLetterQueues => self.list(&views::DEAD_LETTER_QUEUES, Vec::new(), None),
            Command::Bridges => self.list(&views::BRIDGES, Vec::new(), None),
            Command::Lanes => self.list(&views::LANES, Vec::new(), None),
            Command::Links => self.list(&views::LINKS, Vec::new(), None),
            Command::Sites => self.list(&views::SITES, Vec::new(), None),
            Command::Cluster { action } => self.cluster(action),
            Command::Backup { dir } => {
                let backup::Summary { files, bytes } = backup::take(&self.client, &dir)?;
                let (dir, size) = (dir.to_string_lossy(), bytesize::ByteSize(bytes));
                let summary = json!({ "dir": dir, "files": files, "bytes": bytes }).to_string();
                self.report(&summary, &format!("backed up {size} into {dir:?}"))
            }
        }
    }

    fn status(&mut self) -> Result<()> {
        let stats = self.client.get("stats", &[])?;
        if self.json {
            return self.report(stats.get(), "");
        }
        status::print(&stats, &mut self.out)?;
        writeln!(self.out)?;
        self.backlogs(Some(5))
    }

    /// Requests the list twice: the first request starts the counting, and growth needs two counts.
    fn backlogs(&mut self, limit: Option<usize>) -> Result<()> {
        if !self.page(&views::BACKLOGS, &Vec::new())?.items.is_empty() {
            self.out.flush()?;
            std::thread::sleep(RECOUNT_WAIT);
        }
        self.list(&views::BACKLOGS, Vec::new(), limit)
    }

    fn page(&self, view: &View, query: &Query<'_>) -> Result<Page<Box<RawValue>, Value>> {
        let page = self.client.get(view.route, query)?;
        serde_json::from_str(page.get()).context("the reply is not a list")
    }

    fn list_by_prefix(&mut self, view: &View, listing: &Listing<impl Subcommand>) -> Result<()> {
        let query = Vec::from_iter(listing.prefix.as_deref().map(|prefix| ("prefix", prefix)));
        self.list(view, query, listing.limit)
    }

    /// Prints each page as it comes, so a list of any length takes little memory.
    fn list(&mut self, view: &View, query: Query<'_>, limit: Option<usize>) -> Result<()> {
        let (mut table, mut left, mut from) = (Table::new(view), limit.unwrap_or(usize::MAX), None);
        while left > 0 {
            let (count, mut query) = (left.min(PAGE_ITEMS).to_string(), query.clone());
            query.push(("limit", &count));
            query.extend(from.as_deref().map(|from| ("from", from)));
            let page = self.page(view, &query)?;
            left = left.saturating_sub(page.items.len());
            self.print_items(&mut table, &page.items)?;
            let Some(next) = page.next else { break };
            from = Some(next.as_str().map_or_else(|| next.to_string(), Into::into));
        }
        if !self.json && table.is_empty() {
            writeln!(self.out, "no {}", view.plural)?;
        }
        Ok(())
    }

    fn print_items(&mut self, table: &mut Table<'_>, items: &[Box<RawValue>]) -> Result<()> {
        if self.json {
            return items.iter().try_for_each(|item| self.report(item.get(), ""));
        }
        Ok(table.print(items, &mut self.out)?)
    }

    fn report(&mut self, json: &str, sentence: &str) -> Result<()> {
        Ok(writeln!(self.out, "{}", if self.json { json_line(json) } else { sentence.into() })?)
    }
}
