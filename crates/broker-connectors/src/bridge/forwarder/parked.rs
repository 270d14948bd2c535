//! Makes dead letters of outgoing messages, and *parks* those that a full store has no room for.
//!
//! A parked message stays unacknowledged, and so on disk, while later ones are sent. Sending those
//! may be the only way to free space.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use mqtt_codec::PacketId;

use super::message::{Message, Stage};
use super::{Context, Io};

const RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Parked {
    messages: VecDeque<Message>,
    bytes: usize,
    retry_at: Option<Instant>,
}

/// Remembers each parked message's rejection, so that a later connection does not resend it.
#[derive(Default)]
pub(super) struct ParkedStages(HashMap<PacketId, (Stage, u32)>);

impl ParkedStages {
    pub(super) fn take(&mut self, message: &Message) -> Option<(Stage, u32)> {
        self.0.remove(&message.delivery.packet_id()?).filter(|_| message.dup)
    }
}

impl Parked {
    pub(super) fn len(&self) -> usize {
        self.messages.len()
    }

    pub(super) fn len_bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.retry_at.filter(|_| !self.messages.is_empty())
    }

    /// Returns a rejected message if its dead letter was stored, and otherwise parks it.
    pub(super) fn dead_letter_or_park(
        &mut self,
        cx: &mut Context<'_>,
        message: Message,
        io: &mut impl Io,
        now: Instant,
    ) -> Option<Message> {
        if keep_letter(cx, &message, io) {
            return Some(message);
        }
        if self.messages.is_empty() {
            cx.warn("storage has no room for a dead letter yet".into());
            self.retry_at = Some(now + RETRY);
        }
        let saved =
            message.delivery.packet_id().map(|id| (id, (message.stage.clone(), message.refusals)));
        cx.run.parked_stages.0.extend(saved);
        self.bytes += message.len_bytes();
        self.messages.push_back(message);
        None
    }

    /// Returns the oldest parked message, if a retry is due and its dead letter could be stored.
    pub(super) fn retry(
        &mut self,
        cx: &mut Context<'_>,
        io: &mut impl Io,
        now: Instant,
    ) -> Option<Message> {
        self.deadline().filter(|at| *at <= now)?;
        let Some(message) = self.messages.pop_front_if(|message| keep_letter(cx, message, io))
        else {
            self.retry_at = Some(now + RETRY);
            return None;
        };
        self.bytes -= message.len_bytes();
        cx.run.parked_stages.take(&message);
        Some(message)
    }
}

fn keep_letter(cx: &mut Context<'_>, message: &Message, io: &mut impl Io) -> bool {
    let Stage::Rejected(cause) = &message.stage else {
        unreachable!("only a rejected message is a dead letter")
    };
    let is_kept = io.dead_letter(message.rejection(cause), message.delivery.packet_id());
    if is_kept {
        tracing::warn!(topic = ?message.topic.as_str(), ?cause, "keeping a dead letter");
        cx.counters.error = Some(format!("kept a dead letter: {cause}"));
    }
    is_kept
}
