//! The JSON that `serve` exchanges with its page and with `send`, `status` and `cancel`.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use textdist_client::{MessageStatus, State, Status, TextType, UserName, UserStatus};

/// The body of `POST /api/messages`, which has either `to` or `all`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NewText {
    #[serde(default)]
    pub(crate) to: Vec<UserName>,
    #[serde(default)]
    pub(crate) all: bool,
    #[serde(default, rename = "type")]
    pub(crate) text_type: TextType,
    pub(crate) text: String,
}

/// The query of `GET /api/status`.
#[derive(Deserialize)]
pub(crate) struct Selection {
    /// Long poll: wait for a revision later than this one.
    pub(crate) after: Option<u64>,
    state: Option<State>,
    /// List only this many, the newest.
    limit: Option<usize>,
}

/// The answer to `GET /api/status`. The totals cover the messages left out of the list too.
#[derive(Serialize, Deserialize)]
pub(crate) struct Overview {
    revision: u64,
    pub(crate) disconnected: Option<String>,
    pub(crate) key_errors: BTreeSet<String>,
    pub(crate) users: Vec<User>,
    counts: BTreeMap<State, usize>,
    /// This total and `envelope_bytes` cover only the messages that have been sealed.
    text_bytes: usize,
    envelope_bytes: usize,
    pub(crate) messages: Vec<MessageStatus>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct User {
    pub(crate) name: UserName,
    pub(crate) online: bool,
    pub(crate) problem: Option<String>,
}

impl Overview {
    pub(crate) fn new(status: Status, key_errors: BTreeSet<String>, selection: &Selection) -> Self {
        let Status { revision, disconnected, users, mut messages, .. } = status;
        let (mut counts, mut text_bytes, mut envelope_bytes) = (BTreeMap::new(), 0, 0);
        for message in &messages {
            *counts.entry(message.state).or_default() += 1;
            if let Some(bytes) = message.envelope_bytes {
                text_bytes += message.text_bytes;
                envelope_bytes += bytes;
            }
        }
        messages.retain(|message| selection.state.is_none_or(|state| state == message.state));
        messages.drain(..messages.len().saturating_sub(selection.limit.unwrap_or(usize::MAX)));
        let user = |UserStatus { name, online, problem, .. }| User {
            name,
            online,
            problem: problem.map(|problem| problem.to_string()),
        };
        let users = users.into_iter().map(user).collect();
        Self {
            revision,
            disconnected,
            key_errors,
            users,
            counts,
            text_bytes,
            envelope_bytes,
            messages,
        }
    }
}
