//! The sender as a state machine: the outbox, the users, and whose turn it is to transmit.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::Instant;

use mqtt_client::codec::FilterBuf;
use tracing::debug;

use super::outbox::{Message, Outbox, Stage};
use super::recipient::{Context, Recipient};
use super::texts::Texts;
use super::{MessageStatus, State, Status, UserStatus};
use crate::delivery::error::Result;
use crate::delivery::machine::{Machine, ReadRecord, Transmit};
use crate::{Error, Key, MAX_TEXT_BYTES, MessageId, Settings, TextType, UserName};

/// The most that a PUBLISH adds to its topic and payload.
const PUBLISH_OVERHEAD_BYTES: usize = 8;

pub(crate) struct SenderMachine {
    settings: Settings,
    outbox: Outbox,
    texts: Texts,
    users: Users,
    /// The broker's packet limit, or why the sender is not connected.
    link: Result<usize, String>,
    revision: u64,
}

/// The recipients, indexed so that idle ones cost nothing when polling.
#[derive(Default)]
struct Users {
    by_name: BTreeMap<UserName, Recipient>,
    /// Users who may have something to transmit, served round-robin starting after `served`.
    ready: BTreeSet<UserName>,
    served: Option<UserName>,
    timers: BTreeSet<(Instant, UserName)>,
}

impl SenderMachine {
    pub(crate) fn new(settings: &Settings, outbox: Outbox) -> Self {
        Self {
            settings: settings.clone(),
            outbox,
            texts: Texts::default(),
            users: Users::default(),
            link: Err("connecting".into()),
            revision: 1,
        }
    }

    pub(crate) fn add_user(&mut self, name: UserName, key: Key) {
        if self.users.by_name.get(&name).is_none_or(|user| user.key != key) {
            self.revoke(&name);
            let user = Recipient::new(name.clone(), key, &self.settings);
            self.users.by_name.insert(name.clone(), user);
            self.users.ready.insert(name);
        }
    }

    pub(crate) fn revoke(&mut self, name: &UserName) {
        if let Some(at) = self.users.by_name.remove(name).and_then(|user| user.wake_at) {
            self.users.timers.remove(&(at, name.clone()));
        }
        self.revision += 1;
    }

    /// Stores `text` for each of `to`, or for everyone. It is all or nothing.
    pub(crate) fn send(
        &mut self,
        to: Option<&[UserName]>,
        text_type: &TextType,
        text: &str,
        unix_ms: u64,
    ) -> Result<Vec<MessageStatus>> {
        let known = &self.users.by_name;
        let mut seen = BTreeSet::new();
        let recipients: Vec<UserName> = match to {
            Some(names) => names.iter().filter(|&name| seen.insert(name)).cloned().collect(),
            None => known.keys().cloned().collect(),
        };
        if text.len() > MAX_TEXT_BYTES {
            return Err(Error::TooLarge);
        } else if recipients.is_empty() {
            return Err(Error::NoRecipients);
        } else if let Some(name) = recipients.iter().find(|&name| !known.contains_key(name)) {
            return Err(Error::UnknownUser(name.clone()));
        }
        let ids = self.outbox.push(&recipients, text_type, text, unix_ms);
        for name in &recipients {
            self.users.update(name, Recipient::handle_queued);
        }
        self.revision += 1;
        ids.into_iter().map(|id| self.message(id)).collect()
    }

    pub(crate) fn cancel(&mut self, id: MessageId) -> Result<()> {
        let message = self.outbox.get(id).ok_or(Error::UnknownMessage(id))?;
        match message.stage {
            Stage::Delivered => return Err(Error::AlreadyDelivered(id)),
            Stage::Recalling | Stage::Cancelling | Stage::Cancelled => {}
            Stage::Queued | Stage::Tampered => {
                self.users.update(&message.to, Recipient::handle_queued);
                let went_out = message.envelope_bytes.is_some();
                self.outbox
                    .set_stage(id, if went_out { Stage::Recalling } else { Stage::Cancelling });
                self.revision += 1;
            }
        }
        Ok(())
    }

    pub(crate) fn message(&self, id: MessageId) -> Result<MessageStatus> {
        self.outbox.get(id).map(|message| self.describe(message)).ok_or(Error::UnknownMessage(id))
    }

    pub(crate) fn status(&self) -> Status {
        let user = |(name, user): (&UserName, &Recipient)| UserStatus {
            name: name.clone(),
            online: user.is_online(),
            problem: user.problem(),
        };
        Status {
            revision: self.revision,
            disconnected: self.link.clone().err(),
            users: self.users.by_name.iter().map(user).collect(),
            messages: self.outbox.messages().map(|message| self.describe(message)).collect(),
        }
    }

    fn describe(&self, message: &Message) -> MessageStatus {
        let reachable = self.users.by_name.get(&message.to).is_some_and(Recipient::is_reachable);
        MessageStatus {
            id: message.id,
            to: message.to.clone(),
            state: match message.stage {
                Stage::Queued if reachable => State::Sent,
                Stage::Queued => State::Offline,
                Stage::Tampered => State::Tampered,
                Stage::Recalling | Stage::Cancelling | Stage::Cancelled => State::Cancelled,
                Stage::Delivered => State::Delivered,
            },
            text_type: message.text_type.clone(),
            preview: message.preview.clone(),
            text_bytes: message.text_bytes,
            envelope_bytes: message.envelope_bytes,
            stored_unix_ms: message.stored_unix_ms,
        }
    }
}

impl Machine for SenderMachine {
    type Saved = Outbox;

    fn saved(&mut self) -> &mut Outbox {
        &mut self.outbox
    }

    fn filters(&self) -> Vec<FilterBuf> {
        self.settings.prefix.sender_filters()
    }

    fn handle_connected(&mut self, max_packet_bytes: usize, _: Instant) {
        self.link = Ok(max_packet_bytes);
        self.revision += 1;
    }

    fn handle_disconnected(&mut self, cause: &str) {
        self.link = Err(cause.into());
        self.users.by_name.values_mut().for_each(Recipient::handle_disconnected);
        self.users.timers.clear();
        self.users.ready.extend(self.users.by_name.keys().cloned());
        self.revision += 1;
    }

    fn handle_message(&mut self, topic: &str, payload: &[u8], now: Instant) {
        let Some((name, frame)) = self.settings.prefix.origin(topic, payload) else { return };
        let handle = |user: &mut Recipient| user.handle_frame(frame, &mut self.outbox, now);
        match self.users.update(&name, handle) {
            Some(()) => self.revision += 1,
            None => debug!(user = %name, "ignored a message from someone with no key"),
        }
    }

    fn poll_transmit(&mut self, now: Instant, read: ReadRecord<'_>) -> Result<Option<Transmit>> {
        let Ok(max_packet_bytes) = self.link else { return Ok(None) };
        while let Some((_, name)) = self.users.timers.first().filter(|(at, _)| *at <= now).cloned()
        {
            self.users.update(&name, |user| user.handle_timeout(&self.outbox));
        }
        while let Some(name) = self.users.next_ready() {
            let topic = self.settings.prefix.user(&name);
            let overhead_bytes = PUBLISH_OVERHEAD_BYTES + topic.as_str().len();
            let mut cx = Context {
                outbox: &mut self.outbox,
                texts: &mut self.texts,
                read,
                max_payload_bytes: max_packet_bytes.saturating_sub(overhead_bytes),
                now,
            };
            self.revision += 1;
            let polled = self.users.update(&name, |user| user.poll_transmit(&mut cx));
            match polled.transpose()?.flatten() {
                Some(payload) => return Ok(Some(Transmit { topic, payload })),
                None => self.users.ready.remove(&name),
            };
        }
        Ok(None)
    }

    fn poll_timeout(&self) -> Option<Instant> {
        self.users.timers.first().map(|&(at, _)| at)
    }

    fn revision(&self) -> u64 {
        self.revision
    }
}

impl Users {
    /// Changes a user, if there is one of that name, and keeps the indexes in step.
    fn update<T>(
        &mut self,
        name: &UserName,
        change: impl FnOnce(&mut Recipient) -> T,
    ) -> Option<T> {
        let user = self.by_name.get_mut(name)?;
        if let Some(at) = user.wake_at {
            self.timers.remove(&(at, name.clone()));
        }
        let outcome = change(user);
        self.timers.extend(user.wake_at.map(|at| (at, name.clone())));
        self.ready.insert(name.clone());
        Some(outcome)
    }

    fn next_ready(&mut self) -> Option<UserName> {
        let from = self.served.as_ref().map_or(Bound::Unbounded, Bound::Excluded);
        let later = self.ready.range::<UserName, _>((from, Bound::Unbounded)).next();
        self.served = later.or(self.ready.first()).cloned();
        self.served.clone()
    }
}
