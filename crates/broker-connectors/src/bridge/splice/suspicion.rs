//! Whether a far end that hangs up does so because of one message.
//!
//! At MQTT 3, hanging up is the only way to refuse a message for good. It is also the only way to
//! say "full", and what a failing link looks like. So a message is blamed only on this evidence:
//!
//! 1. Sent alone, it ends three connections running, each after about the same time. A link that
//!    fails does not keep time.
//! 2. In a *trial*, another message is sent first, and is taken. A far end that is full takes none.
//! 3. Sent straight after that, it ends that connection too.
//!
//! At MQTT 5 a DISCONNECT may name a fault of the message, and then it is enough that it was alone.
//! So it is for a message from an older release with text that common brokers hang up on.

use std::time::Duration;

use mqtt_client::Error;
use mqtt_codec::{DecodeError, PacketId, PacketType, ReasonCode};

use super::parcel::Parcel;

const STRIKES_BEFORE_TRIAL: u32 = 3;
/// After a trial that finds the far end full, the strikes double until the next, up to this many more.
const MOST_STRIKES_BETWEEN_TRIALS: u32 = 64;
/// Two times are about the same if they differ by this, or by a quarter.
const JITTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Suspicion {
    suspect: Option<Suspect>,
    /// The last message taken at QoS 1. It makes the best witness, since a repeat keeps the order.
    pub(super) last_taken: Option<Parcel>,
}

#[derive(Debug, Clone, Copy)]
struct Suspect {
    id: PacketId,
    is_sent_alone: bool,
    strikes: u32,
    last_delay: Duration,
    next_trial_at: u32,
    failed_trials: u32,
    is_trial_due: bool,
    has_witness_passed: bool,
}

/// A connection's end, while the oldest message was unanswered.
pub(super) struct Hangup {
    pub(super) id: PacketId,
    pub(super) was_alone: bool,
    pub(super) has_unportable_text: bool,
    /// Since it was sent.
    pub(super) delay: Duration,
}

#[derive(PartialEq, Eq)]
enum Blame {
    NotTheMessage,
    Unknown,
    TheMessage,
}

impl Suspicion {
    pub(super) fn begin_connection(&mut self) {
        self.suspect.iter_mut().for_each(|suspect| suspect.has_witness_passed = false);
    }

    /// Whether the connection is to start with one message at a time.
    pub(super) fn wants_care(&self) -> bool {
        self.suspect.is_some_and(|suspect| suspect.is_sent_alone)
    }

    /// How long to idle before sending the suspect. Every other time it goes later, so that a link
    /// which ends each connection at a fixed age does not seem to keep time with it.
    pub(super) fn pause(&self) -> Option<Duration> {
        let is_due = |own: &Suspect| {
            own.is_sent_alone && own.strikes % 2 == 1 && own.last_delay > 2 * JITTER
        };
        self.suspect.filter(is_due).map(|suspect| suspect.last_delay / 2)
    }

    pub(super) fn is_trial_due(&self) -> bool {
        self.suspect.is_some_and(|suspect| suspect.is_trial_due)
    }

    /// The suspect, and the number of earlier trials, if one is due. It is then due no more.
    pub(super) fn begin_trial(&mut self) -> Option<(PacketId, u32)> {
        let suspect = self.suspect.as_mut().filter(|suspect| suspect.is_trial_due)?;
        suspect.is_trial_due = false;
        Some((suspect.id, suspect.failed_trials))
    }

    /// There was no witness to send. The next trial is two strikes on, so that there is a wait between.
    pub(super) fn put_off_trial(&mut self) {
        if let Some(suspect) = &mut self.suspect {
            (suspect.is_trial_due, suspect.next_trial_at) = (false, suspect.strikes + 2);
        }
    }

    pub(super) fn end_trial(&mut self, has_witness_passed: bool) {
        let Some(suspect) = &mut self.suspect else { return };
        suspect.has_witness_passed = has_witness_passed;
        if !has_witness_passed {
            suspect.failed_trials += 1;
            suspect.next_trial_at =
                suspect.strikes + suspect.strikes.min(MOST_STRIKES_BETWEEN_TRIALS);
        }
    }

    pub(super) fn seems_full(&self) -> bool {
        self.suspect.is_some_and(|suspect| suspect.failed_trials > 0)
    }

    /// The oldest message has been dealt with.
    pub(super) fn clear(&mut self) {
        self.suspect = None;
    }

    /// Returns the number of connections that the message has ended, if it is to be blamed.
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
            strikes: 0,
            last_delay: hangup.delay,
            next_trial_at: STRIKES_BEFORE_TRIAL,
            failed_trials: 0,
            is_trial_due: false,
            has_witness_passed: false,
        }));
        // One hangup is only a cut, and the next connection runs at full speed.
        suspect.is_sent_alone = known.is_some() || blame == Blame::TheMessage;
        if !hangup.was_alone {
            return None;
        }
        let last_delay = std::mem::replace(&mut suspect.last_delay, hangup.delay);
        let is_alike = hangup.delay.abs_diff(last_delay) <= JITTER.max(last_delay / 4);
        (suspect.strikes, suspect.next_trial_at) = if is_alike {
            (suspect.strikes + 1, suspect.next_trial_at)
        } else {
            (1, STRIKES_BEFORE_TRIAL)
        };
        if blame == Blame::TheMessage || (suspect.has_witness_passed && is_alike) {
            return Some(suspect.strikes);
        }
        suspect.is_trial_due = suspect.strikes >= suspect.next_trial_at;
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
        // Mosquitto answers so for a message past its `message_size_limit`.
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
