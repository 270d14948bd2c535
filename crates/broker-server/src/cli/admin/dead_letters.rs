//! `admin dead-letters`: listing, replaying and purging them.

use anyhow::{Result, bail};
use broker_core::dispatch::{FORBIDDEN, SKIPPED};
use clap::{Args, Subcommand};
use http::Method;

use super::{Admin, Query, table, views};

#[derive(Args)]
pub(super) struct Options {
    #[command(flatten)]
    owner: Owner,

    /// List this many at most
    #[arg(long, value_name = "N")]
    limit: Option<usize>,

    #[command(subcommand)]
    action: Option<LetterAction>,
}

#[derive(Args)]
struct Owner {
    /// Only this dispatcher's letters
    #[arg(long, value_name = "NAME", global = true)]
    dispatcher: Option<String>,

    /// Only this bridge's letters
    #[arg(long, value_name = "NAME", global = true, conflicts_with = "dispatcher")]
    bridge: Option<String>,

    /// Only the MQTT 3 publishes that the ACL forbade
    #[arg(long, global = true, conflicts_with_all = ["dispatcher", "bridge", "queue"])]
    forbidden: bool,

    /// Only the messages that were skipped for a session or group
    #[arg(long, global = true, conflicts_with_all = ["dispatcher", "bridge", "queue", "forbidden"])]
    skipped: bool,

    /// Only the letters that this dead-letter queue has yet to hand over
    #[arg(long, value_name = "NAME", global = true, conflicts_with_all = ["dispatcher", "bridge"])]
    queue: Option<String>,
}

#[derive(Subcommand)]
enum LetterAction {
    /// Send again one letter, or all of a --dispatcher, --bridge or --queue, --forbidden or --skipped
    Replay(Selection),
    /// Delete one letter, or all of a --dispatcher, --bridge or --queue, --forbidden or --skipped
    Purge(Selection),
}

#[derive(Args)]
struct Selection {
    /// Only the letter with this id
    id: Option<u64>,

    /// Only the letters up to this id, such as the last that was listed
    #[arg(long, value_name = "ID", conflicts_with = "id")]
    through: Option<u64>,
}

impl Owner {
    fn query(&self) -> Query<'_> {
        let named =
            [("dispatcher", &self.dispatcher), ("bridge", &self.bridge), ("queue", &self.queue)];
        let named = named.into_iter().filter_map(|(key, name)| Some((key, name.as_deref()?)));
        let own = self.forbidden.then_some(FORBIDDEN).or(self.skipped.then_some(SKIPPED));
        named.chain(own.map(|owner| ("dispatcher", owner))).collect()
    }
}

impl Admin {
    pub(super) fn dead_letters(&mut self, Options { owner, limit, action }: Options) -> Result<()> {
        match (action, limit) {
            (None, _) => self.list(&views::DEAD_LETTERS, owner.query(), limit),
            (Some(action), None) => self.change_letters(&action, owner.query()),
            (Some(_), Some(_)) => bail!(
                "--limit only shortens a list; to replay or purge the first letters, give the \
                 id of the last of them with --through"
            ),
        }
    }

    fn change_letters(&mut self, action: &LetterAction, owner: Query<'_>) -> Result<()> {
        let (method, suffix, done, Selection { id, through }) = match action {
            LetterAction::Replay(selection) => (Method::POST, "/replay", "replayed", selection),
            LetterAction::Purge(selection) => (Method::DELETE, "", "purged", selection),
        };
        let route = match id {
            Some(id) => format!("dead-letters/{id}{suffix}"),
            None if !owner.is_empty() => format!("dead-letters{suffix}"),
            None => bail!(
                "give a letter's id, or --forbidden or --skipped, or --dispatcher, --bridge or \
                 --queue with a name"
            ),
        };
        let (through, mut query) = (through.map(|id| id.to_string()), owner);
        query.extend(through.as_deref().map(|id| ("through", id)));
        let reply = self.client.call(method, &route, &query, None)?;
        let count = table::cell(&reply, done, table::Kind::Number);
        let mut sentence = format!("dead letters {done}: {count}");
        if matches!(action, LetterAction::Replay(_)) && query.contains(&("dispatcher", FORBIDDEN)) {
            sentence.push_str("; any that the ACL still forbids stay in the list");
        }
        self.report(reply.get(), &sentence)
    }
}
