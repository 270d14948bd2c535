//! Poison detection: whether one message is what makes the remote broker disconnect.
//!
//! At MQTT 3, disconnecting is the only way to refuse a message. It is also the only way to say
//! "full", and is what a bad link looks like. So a *suspect* message is blamed only if:
//!
//! 1. Sent alone, it ends three connections in a row, each after about the same time. A bad link
//!    fails at random times; a poison message fails equally soon each time.
//! 2. In a *trial*, another message, the *canary*, is sent first and is accepted. A full broker
//!    would accept none.
//! 3. Sent straight after the canary, the suspect ends that connection too.
//!
//! One disconnect with the suspect sent alone is enough if an MQTT 5 DISCONNECT names a fault of
//! the message, or if an older release stored it with text that common brokers reject.

use std::time::Duration;

use mqtt_client::Error;
use mqtt_codec::{DecodeError, PacketId, PacketType, ReasonCode};

use super::message::Message;

const HANGUPS_BEFORE_TRIAL: u32 = 3;
/// The gap between failed trials doubles, up to this many disconnects.
const MOST_HANGUPS_BETWEEN_TRIALS: u32 = 64;
/// Two delays count as the same if they differ by at most this, or by at most a quarter.
const JITTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct PoisonDetector {
    suspect: Option<Suspect>,
    /// The last message accepted at QoS 1: the best canary, since repeating it keeps the order.
    pub(super) last_accepted: Option<Message>,
}

#[derive(Debug, Clone, Copy)]
struct Suspect {
    id: PacketId,
    is_sent_alone: bool,
    hangups: u32,
    last_delay: Duration,
    next_trial_at: u32,
    failed_trials: u32,
    is_trial_due: bool,
    has_canary_passed: bool,
}

/// A disconnect that came while the oldest message was unacknowledged.
pub(super) struct Hangup {
    pub(super) id: PacketId,
    pub(super) was_alone: bool,
    pub(super) has_unportable_text: bool,
    /// The time from sending the message to the disconnect.
    pub(super) delay: Duration,
}

#[derive(PartialEq, Eq)]
enum Blame {
    NotTheMessage,
    Unknown,
    TheMessage,
}

impl PoisonDetector {
    pub(super) fn begin_connection(&mut self) {
        self.suspect.iter_mut().for_each(|suspect| suspect.has_canary_passed = false);
    }

    pub(super) fn sends_alone(&self) -> bool {
        self.suspect.is_some_and(|suspect| suspect.is_sent_alone)
    }

    /// How long to wait before sending the suspect. Alternate connections wait, so that a link that
    /// cuts each connection at a fixed age gives unequal delays and the message is not blamed.
    pub(super) fn pause(&self) -> Option<Duration> {
        let is_due = |suspect: &Suspect| {
            suspect.is_sent_alone && suspect.hangups % 2 == 1 && suspect.last_delay > 2 * JITTER
        };
        self.suspect.filter(is_due).map(|suspect| suspect.last_delay / 2)
    }

    pub(super) fn is_trial_due(&self) -> bool {
        self.suspect.is_some_and(|suspect| suspect.is_trial_due)
    }

    /// Starts a trial if one is due. Returns the suspect's id and the number of failed trials.
    pub(super) fn begin_trial(&mut self) -> Option<(PacketId, u32)> {
        let suspect = self.suspect.as_mut().filter(|suspect| suspect.is_trial_due)?;
        suspect.is_trial_due = false;
        Some((suspect.id, suspect.failed_trials))
    }

    /// With no canary, postpones the trial by two disconnects, so that reconnecting backs off.
    pub(super) fn put_off_trial(&mut self) {
        if let Some(suspect) = &mut self.suspect {
            (suspect.is_trial_due, suspect.next_trial_at) = (false, suspect.hangups + 2);
        }
    }

    pub(super) fn end_trial(&mut self, has_canary_passed: bool) {
        let Some(suspect) = &mut self.suspect else { return };
        suspect.has_canary_passed = has_canary_passed;
        if !has_canary_passed {
            suspect.failed_trials += 1;
            suspect.next_trial_at =
                suspect.hangups + suspect.hangups.min(MOST_HANGUPS_BETWEEN_TRIALS);
        }
    }

    pub(super) fn seems_full(&self) -> bool {
        self.suspect.is_some_and(|suspect| suspect.failed_trials > 0)
    }

    /// Drops the suspect, once it is finished or its id cannot be trusted.
    pub(super) fn clear(&mut self) {
        self.suspect = None;
    }

    /// Counts a disconnect. If the message is poison, returns how many connections it has ended.
    pub(super) fn judge(&mut self, hangup: &Hangup, cause: &Error) -> Option<u32> {
        let blame = match blame(cause) {
            Blame::Unknown if hangup.has_unportable_text => Blame::TheMessage,
            other => other,
        };
        if blame == Blame::NotTheMessage {
            return None;
        }
        let known = self.suspect.filter(|suspect| suspect.id == hangup.id);
        let suspect = self.suspect.insert(known.unwrap_or(Suspect {
            id: hangup.id,
            is_sent_alone: false,
            hangups: 0,
            last_delay: hangup.delay,
            next_trial_at: HANGUPS_BEFORE_TRIAL,
            failed_trials: 0,
            is_trial_due: false,
            has_canary_passed: false,
        }));
        // A first disconnect may be a cut link, so the next connection still runs at full speed.
        suspect.is_sent_alone = known.is_some() || blame == Blame::TheMessage;
        if !hangup.was_alone {
            return None;
        }
        let last_delay = std::mem::replace(&mut suspect.last_delay, hangup.delay);
        let is_alike = hangup.delay.abs_diff(last_delay) <= JITTER.max(last_delay / 4);
        if !is_alike {
            (suspect.hangups, suspect.next_trial_at) = (0, HANGUPS_BEFORE_TRIAL);
        }
        suspect.hangups += 1;
        if blame == Blame::TheMessage || (suspect.has_canary_passed && is_alike) {
            return Some(suspect.hangups);
        }
        suspect.is_trial_due = suspect.hangups >= suspect.next_trial_at;
        None
    }
}

fn blame(cause: &Error) -> Blame {
    match cause {
        Error::Disconnected(
            ReasonCode::TOPIC_NAME_INVALID
            | ReasonCode::PACKET_TOO_LARGE
            | ReasonCode::PAYLOAD_FORMAT_INVALID
            | ReasonCode::RETAIN_NOT_SUPPORTED,
        )
        // Mosquitto sends this invalid code for a message over its `message_size_limit`.
        | Error::Malformed(DecodeError::InvalidReasonCode {
            packet: PacketType::PubAck | PacketType::PubRec,
            code: 0x95,
        }) => Blame::TheMessage,
        Error::Disconnected(
            ReasonCode::UNSPECIFIED_ERROR
            | ReasonCode::MALFORMED_PACKET
            | ReasonCode::PROTOCOL_ERROR
            | ReasonCode::IMPLEMENTATION_SPECIFIC_ERROR
            | ReasonCode::NOT_AUTHORIZED,
        )
        | Error::Closed
        | Error::Io(_) => Blame::Unknown,
        _ => Blame::NotTheMessage,
    }
}
