//! The commands that disconnect or delete something. Each reports how much it affected.

use anyhow::{Context, Result, bail};
use broker_core::dispatch::QueueError;
use http::Method;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Admin, SessionName, views};
use crate::http::api::{Deleted, Loss, RetainedCount};

/// What is lost when a dispatcher's suspended checkpoints are dropped.
#[derive(Deserialize)]
struct Suspended {
    topics_suspended: u64,
    messages_suspended: u64,
    running: bool,
    dead_letters: u64,
}

impl Loss {
    /// Such as ", with 3 messages". Empty if nothing is lost.
    fn clause(&self) -> String {
        let messages = counted(self.messages, "message");
        match (self.messages, self.groups) {
            (0, 0) => String::new(),
            (_, 0) => format!(", with {messages}"),
            (_, groups) => format!(", with {} and {messages}", counted(groups, "shared group")),
        }
    }
}

impl Admin {
    pub(super) fn disconnect(&mut self, session: &SessionName) -> Result<()> {
        let (client_id, body) = (&session.client_id, Value::from_iter(session.query()));
        let loss: Loss = parse(&self.client.post("sessions/loss", body.clone())?)?;
        let reply = self.client.post("clients/disconnect", body)?;
        let lost = if loss.follows_disconnect { loss.clause() } else { String::new() };
        let ended = if lost.is_empty() { "" } else { ", which ended its session" };
        self.report(reply.get(), &format!("disconnected {client_id:?}{ended}{lost}"))
    }

    pub(super) fn drop_session(&mut self, session: &SessionName, dry_run: bool) -> Result<()> {
        let (client_id, body) = (&session.client_id, Value::from_iter(session.query()));
        let loss = self.client.post("sessions/loss", body.clone())?;
        let what = format!("the session {client_id:?}{}", parse::<Loss>(&loss)?.clause());
        if dry_run {
            return self.report(loss.get(), &format!("would drop {what}"));
        }
        let reply = self.client.post("sessions/drop", body)?;
        self.report(reply.get(), &format!("dropped {what}"))
    }

    pub(super) fn drop_checkpoints(&mut self, name: &str, dry_run: bool) -> Result<()> {
        let query = vec![("dispatcher", name)];
        let status = self.page(&views::DISPATCHERS, &query)?.items.pop();
        let status = status.context("the reply names no dispatcher")?;
        let Suspended { topics_suspended, messages_suspended, running, dead_letters } =
            parse(&status)?;
        if !running && dead_letters > 0 {
            bail!(QueueError::HasDeadLetters(dead_letters));
        }
        let (checkpoints, messages) =
            (counted(topics_suspended, "checkpoint"), counted(messages_suspended, "message"));
        let what = format!("{checkpoints} of {name:?}, with {messages}");
        if dry_run {
            return self.report(status.get(), &format!("would drop {what}"));
        }
        let reply = self.client.call(Method::DELETE, "dispatchers", &query, None)?;
        self.report(reply.get(), &format!("dropped {what}"))
    }

    pub(super) fn delete_retained(
        &mut self,
        filter: &str,
        dry_run: bool,
        through: Option<u64>,
    ) -> Result<()> {
        let selection = json!({ "filter": filter, "through": through });
        let what = |count| format!("{} of {filter:?}", counted(count, "retained message"));
        if dry_run {
            let reply = self.client.post("retained/count", selection)?;
            let RetainedCount { count, through } = parse(&reply)?;
            let advice = format!("add --through {through} to spare any that come meanwhile");
            self.report(reply.get(), &format!("would delete {}; {advice}", what(count)))
        } else if filter.contains(['+', '#']) || through.is_some() {
            let reply = self.client.post("retained/purge", selection)?;
            let Deleted { deleted } = parse(&reply)?;
            self.report(reply.get(), &format!("deleted {}", what(deleted)))
        } else {
            let reply = self.client.post("retained/delete", json!({ "topic": filter }))?;
            self.report(reply.get(), &format!("deleted the retained message of {filter:?}"))
        }
    }
}

pub(super) fn parse<T: DeserializeOwned>(reply: &RawValue) -> Result<T> {
    serde_json::from_str(reply.get()).context("the broker's reply lacks a field; is it older?")
}

pub(super) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
