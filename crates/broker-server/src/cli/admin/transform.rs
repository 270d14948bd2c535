//! `broker-server transform`: tries a jq program as a dispatcher would run it, and sends nothing.

use std::io::{self, Write};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, bail, ensure};
use broker_connectors::dispatcher::Transform;
use broker_core::Rfc3339;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::PAGE_ITEMS;
use super::client::{Client, Target};

#[derive(clap::Args)]
#[command(
    after_help = "With neither --payload nor --stored, it reads a message as JSON from each \
                        line of standard input, as `admin messages --json` prints them."
)]
pub(in crate::cli) struct Options {
    /// The jq program, as in a dispatcher's `transform`
    #[arg(allow_hyphen_values = true)]
    program: String,

    /// Try it on a message with this payload
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    payload: Option<String>,

    /// That message's topic
    #[arg(long, default_value = "sample", requires = "payload")]
    topic: String,

    /// Try it on the newest messages of this MQTT filter in a running broker's history
    #[arg(long, value_name = "FILTER", conflicts_with = "payload")]
    stored: Option<String>,

    /// How many of those messages
    #[arg(long, value_name = "N", default_value = "10", requires = "stored")]
    last: usize,

    #[command(flatten)]
    target: Target,
}

pub(in crate::cli) fn run(options: Options) -> Result<()> {
    let Options { program, payload, topic, stored, last, target } = options;
    let transform = Transform::new(&program).map_err(|cause| anyhow!(cause))?;
    let messages: Box<dyn Iterator<Item = io::Result<String>>> = match (payload, stored) {
        (Some(payload), _) => Box::new([Ok(sample(&topic, &payload))].into_iter()),
        (_, Some(filter)) => Box::new(newest(target, &filter, last)?.into_iter().rev().map(Ok)),
        (None, None) => Box::new(io::stdin().lines()),
    };
    let (mut tried, mut failed) = (0, 0);
    for message in messages {
        let message = message.context("cannot read standard input")?;
        if message.trim().is_empty() {
            continue;
        }
        tried += 1;
        match transform.apply_to_json(&message) {
            Ok(outputs) if outputs.is_empty() => {
                let name = name(&message, tried);
                crate::cli::report(
                    "note",
                    format_args!("{name}: no output, so it would be filtered out"),
                );
            }
            Ok(outputs) => outputs.iter().try_for_each(|json| writeln!(io::stdout(), "{json}"))?,
            Err(cause) => {
                failed += 1;
                crate::cli::report("warning", format_args!("{}: {cause}", name(&message, tried)));
            }
        }
    }
    ensure!(failed == 0, "{failed} of {tried} messages would become dead letters");
    Ok(())
}

fn sample(topic: &str, payload: &str) -> String {
    let is_json = serde_json::from_str::<&RawValue>(payload).is_ok();
    let payload = if is_json { payload.into() } else { json!(payload).to_string() };
    format!(
        r#"{{"offset":0,"time":"{}","topic":{},"client_id":"sample","user":null,"qos":1,"retain":false,"properties":{{}},"payload":{payload}}}"#,
        Rfc3339(SystemTime::now()),
        json!(topic),
    )
}

/// The last `count` stored messages as JSON, newest first.
fn newest(target: Target, filter: &str, count: usize) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Page {
        items: Vec<Box<RawValue>>,
        next: Option<String>,
    }

    let (client, mut messages, mut cursor) = (Client::new(target)?, Vec::new(), None::<String>);
    while messages.len() < count {
        let limit = (count - messages.len()).min(PAGE_ITEMS).to_string();
        let mut query = vec![("filter", filter), ("order", "newest"), ("limit", limit.as_str())];
        query.extend(cursor.as_deref().map(|cursor| ("cursor", cursor)));
        let page: Page = serde_json::from_str(client.get("messages", &query)?.get())
            .context("the reply is not a page of messages")?;
        messages.extend(page.items.iter().map(|item| item.get().to_owned()));
        cursor = page.next;
        if cursor.is_none() {
            break;
        }
    }
    if messages.is_empty() {
        bail!(
            "no history has a message of {filter:?}; add a [[history]] for it, or give --payload"
        );
    }
    Ok(messages)
}

/// Names a message by its offset and topic, or else by its number in the input.
fn name(message: &str, number: usize) -> String {
    #[derive(Deserialize)]
    struct Place {
        offset: u64,
        topic: String,
    }

    match serde_json::from_str(message) {
        Ok(Place { offset, topic }) => format!("offset {offset} on {topic:?}"),
        Err(_) => format!("message {number}"),
    }
}
