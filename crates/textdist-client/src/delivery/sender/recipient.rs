//! The sender's side of one user's stream.
//!
//! Texts are sent only from a stream position (`Place`) that the receiver has just reported. A
//! login, a will, a tamper report or a long silence stops the flow and starts a probe. Nothing is
//! resent until the probe, which queues behind the texts, has been answered. So however slow the
//! link, it never carries two copies of a text at once.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::Problem;
use super::outbox::{Message, Outbox, Stage};
use super::texts::Texts;
use crate::delivery::control::{Answer, Challenge, Control, ToReceiver, ToSender, Visit};
use crate::delivery::error::Result;
use crate::delivery::machine::ReadRecord;
use crate::delivery::stream::{Digest, Place, WINDOW_BYTES, WINDOW_ITEMS};
use crate::envelope::{Header, Sealer};
use crate::key::random;
use crate::{Dictionary, Key, MessageId, Profile, Settings, UserName};

const FIRST_BACKOFF: Duration = Duration::from_secs(2);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);
/// Added to the backoff when awaiting a receipt or answer. Short, as a timeout only sends a probe.
const PATIENCE: Duration = Duration::from_secs(8);

pub(super) struct Recipient {
    name: UserName,
    pub(super) key: Key,
    sealer: Sealer,
    dictionary: Option<Dictionary>,
    control: Control,
    /// The receiver's connection that last answered a probe. Its logout or will clears this.
    online: Option<Visit>,
    /// The connection that last claimed to log in, which may be a replay.
    logging_in: Option<Visit>,
    phase: Phase,
    in_flight: VecDeque<Sent>,
    /// Timeouts since the last progress.
    failures: u32,
    pub(super) wake_at: Option<Instant>,
    problem: Option<Problem>,
    /// Whether the last message in this name failed to verify.
    unverified: bool,
}

#[derive(Clone, Copy)]
enum Phase {
    Probing { challenge: Challenge, due: bool },
    Flowing(Flow),
}

#[derive(Clone, Copy)]
struct Flow {
    next: Place,
    use_dictionary: bool,
}

/// An item that has been handed to the link.
struct Sent {
    id: MessageId,
    place: Place,
    /// The digest of the text or of its gap, whichever was sent.
    digest: Digest,
    bytes: usize,
}

pub(super) struct Context<'a> {
    pub(super) outbox: &'a mut Outbox,
    pub(super) texts: &'a mut Texts,
    pub(super) read: ReadRecord<'a>,
    pub(super) max_payload_bytes: usize,
    pub(super) now: Instant,
}

impl Recipient {
    pub(super) fn new(name: UserName, key: Key, settings: &Settings) -> Self {
        Self {
            sealer: Sealer::new(&key, name.clone(), settings.profile),
            dictionary: settings.dictionary.clone(),
            control: Control::new(&key, &name),
            name,
            key,
            online: None,
            logging_in: None,
            phase: Phase::Probing { challenge: Challenge(random()), due: true },
            in_flight: VecDeque::new(),
            failures: 0,
            wake_at: None,
            problem: None,
            unverified: false,
        }
    }

    pub(super) fn is_online(&self) -> bool {
        self.online.is_some()
    }

    pub(super) fn is_reachable(&self) -> bool {
        self.is_online() && !matches!(self.problem, Some(Problem::OtherProfile(_)))
    }

    /// Anyone can send an invalid message, so `WrongKey` is reported only for an offline user.
    pub(super) fn problem(&self) -> Option<Problem> {
        if self.is_online() { self.problem } else { self.unverified.then_some(Problem::WrongKey) }
    }

    /// The sender has lost the broker. The next connection starts by probing every user.
    pub(super) fn handle_disconnected(&mut self) {
        (self.online, self.failures) = (None, 0);
        self.probe(None);
    }

    /// A message was added to the queue, or cancelled.
    pub(super) fn handle_queued(&mut self) {
        if matches!(self.phase, Phase::Probing { .. }) && self.wake_at.is_none() {
            self.probe(None);
        }
    }

    pub(super) fn handle_timeout(&mut self, outbox: &Outbox) {
        self.wake_at = None;
        if outbox.first(&self.name).is_some() {
            self.failures = self.failures.saturating_add(1);
            self.probe(None);
        }
    }

    pub(super) fn handle_frame(&mut self, frame: &[u8], outbox: &mut Outbox, now: Instant) {
        let message = self.control.open_as_sender(frame);
        if message.is_none() && !self.unverified {
            warn!(user = %self.name, "{}", Problem::WrongKey);
        }
        self.unverified = message.is_none();
        match message {
            Some(ToSender::Login(visit)) if self.online != Some(visit) => {
                (self.logging_in, self.failures) = (Some(visit), 0);
                self.probe(None);
            }
            Some(ToSender::Logout(visit)) if self.online == Some(visit) => {
                info!(user = %self.name, "offline");
                self.online = None;
                match &mut self.phase {
                    Phase::Flowing(_) => self.probe(Some(now + PATIENCE + self.backoff())),
                    // The connection that ended may have answered this challenge, so use a new one.
                    Phase::Probing { challenge, due } => {
                        (*challenge, *due) = (Challenge(random()), true);
                    }
                }
            }
            Some(ToSender::Answer(answer)) => self.handle_answer(answer, outbox),
            Some(ToSender::Receipt(place, digest)) => {
                if self.in_flight.iter().any(|sent| (sent.place, sent.digest) == (place, digest)) {
                    self.confirm(digest, outbox);
                    if let Phase::Flowing(_) = self.phase {
                        self.wake_at =
                            self.in_flight.front().map(|_| now + PATIENCE + self.backoff());
                    }
                }
            }
            Some(ToSender::Tampered(visit, place)) => {
                self.handle_tampered(visit, place, outbox, now)
            }
            Some(ToSender::Login(_) | ToSender::Logout(_)) | None => {}
        }
    }

    pub(super) fn poll_transmit(&mut self, cx: &mut Context) -> Result<Option<Vec<u8>>> {
        let payload = match self.phase {
            Phase::Probing { due: false, .. } => None,
            Phase::Probing { challenge, due: true } => {
                self.phase = Phase::Probing { challenge, due: false };
                Some(self.control.seal_for_receiver(ToReceiver::Probe(challenge)))
            }
            Phase::Flowing(flow) => self.next_item(flow, cx)?,
        };
        if payload.is_some() && self.wake_at.is_none() {
            self.wake_at = Some(cx.now + PATIENCE + self.backoff());
        }
        Ok(payload)
    }

    /// Stops the flow, and probes at once or at `at`. The challenge stays the same until the flow
    /// resumes or the user logs out, so a late answer is still valid.
    fn probe(&mut self, at: Option<Instant>) {
        let challenge = match self.phase {
            Phase::Probing { challenge, .. } => challenge,
            Phase::Flowing(_) => Challenge(random()),
        };
        (self.phase, self.wake_at) = (Phase::Probing { challenge, due: at.is_none() }, at);
    }

    fn backoff(&self) -> Duration {
        FIRST_BACKOFF.saturating_mul(2_u32.saturating_pow(self.failures)).min(LONGEST_BACKOFF)
    }

    fn handle_answer(&mut self, answer: Answer, outbox: &mut Outbox) {
        if !matches!(self.phase, Phase::Probing { challenge, .. } if challenge == answer.challenge)
        {
            return;
        }
        if self.online.replace(answer.visit).is_none() {
            info!(user = %self.name, "online");
        }
        self.confirm(answer.last_taken, outbox);
        let problem = self.mismatch(&answer);
        self.set_problem(problem);
        if let Some(next) = answer.next.filter(|_| self.is_reachable()) {
            self.phase = Phase::Flowing(Flow { next, use_dictionary: problem.is_none() });
            self.in_flight.clear();
            self.wake_at = None;
        }
    }

    fn handle_tampered(&mut self, visit: Visit, place: Place, outbox: &mut Outbox, now: Instant) {
        let id = match self.in_flight.iter().find(|sent| sent.place == place) {
            Some(sent) => Some(sent.id),
            // If even probes arrive damaged, mark the first queued text as tampered with.
            None if self.online != Some(visit) && self.logging_in == Some(visit) => {
                outbox.first(&self.name).map(|message| message.id)
            }
            None => None,
        };
        let Some(message) = id.and_then(|id| outbox.get(id)) else { return };
        if message.stage == Stage::Queued {
            warn!(user = %self.name, id = %message.id, "tampered with on its way");
            outbox.set_stage(message.id, Stage::Tampered);
        }
        if let Phase::Flowing(_) = self.phase {
            self.probe(Some(now + self.backoff()));
        }
    }

    /// Finishes the message whose text or gap has this digest, and all before it.
    fn confirm(&mut self, taken: Digest, outbox: &mut Outbox) {
        let is_taken =
            |message: &&Message| taken == message.digest || taken == message.digest.gap();
        let Some(last) = outbox.queue(&self.name, None).find(is_taken).map(|last| last.id) else {
            return;
        };
        while let Some(message) = outbox.first(&self.name).filter(|next| next.id <= last) {
            self.in_flight.pop_front_if(|sent| sent.id == message.id);
            // A text that was cancelled too late has been delivered all the same.
            let delivered = if message.id == last {
                taken == message.digest
            } else {
                message.stage != Stage::Cancelling
            };
            let stage = if delivered { Stage::Delivered } else { Stage::Cancelled };
            outbox.set_stage(message.id, stage);
        }
        self.failures = 0;
    }

    fn next_item(&mut self, flow: Flow, cx: &mut Context) -> Result<Option<Vec<u8>>> {
        let bytes: usize = self.in_flight.iter().map(|sent| sent.bytes).sum();
        if bytes >= WINDOW_BYTES || self.in_flight.len() >= WINDOW_ITEMS {
            return Ok(None);
        }
        let after = self.in_flight.back().map(|sent| sent.id);
        let Some(message) = cx.outbox.queue(&self.name, after).next().cloned() else {
            return Ok(None);
        };
        let (id, place) = (message.id, flow.next);
        if self.problem == Some(Problem::TooLargeForBroker(id)) {
            if message.stage.needs_text() {
                return Ok(None);
            }
            self.problem = None;
        }

        let (payload, digest) = match self.seal(&message, flow, cx)? {
            Some(envelope) if envelope.len() > cx.max_payload_bytes => {
                self.set_problem(Some(Problem::TooLargeForBroker(id)));
                return Ok(None);
            }
            Some(envelope) => (envelope, message.digest),
            None => {
                // Sending has resumed at this message, so any earlier copy of it was lost.
                cx.outbox.set_stage(id, Stage::Cancelling);
                let gap = ToReceiver::Gap(place, id, message.digest);
                (self.control.seal_for_receiver(gap), message.digest.gap())
            }
        };
        self.in_flight.push_back(Sent { id, place, digest, bytes: payload.len() });
        self.phase = Phase::Flowing(Flow { next: place.after(digest), ..flow });
        Ok(Some(payload))
    }

    /// The message's envelope, or `None` if it has no text any more.
    fn seal(&self, message: &Message, flow: Flow, cx: &mut Context) -> Result<Option<Vec<u8>>> {
        if !message.stage.needs_text() {
            return Ok(None);
        }
        let (id, offset) = (message.id, message.text_offset());
        let record = (cx.read)(offset)?;
        let Some(text) = record.as_deref().and_then(Outbox::text_of) else {
            warn!(user = %self.name, %id, "cancelled, since the disk has lost its text");
            return Ok(None);
        };
        let header = Header { id, text_type: message.text_type.clone(), place: flow.next.0 };
        let dictionary = self.dictionary.as_ref().filter(|_| flow.use_dictionary);
        let envelope =
            self.sealer.seal_with(&header, text, || cx.texts.encode(offset, text, dictionary));
        cx.outbox.set_envelope_bytes(id, envelope.len());
        Ok(Some(envelope))
    }

    fn mismatch(&self, answer: &Answer) -> Option<Problem> {
        let dictionary = self.dictionary.as_ref().map(Dictionary::id);
        if answer.profile != self.sealer.profile() {
            return Some(Problem::OtherProfile(answer.profile));
        }
        let is_used = answer.profile == Profile::Sealed && dictionary.is_some();
        (is_used && dictionary != answer.dictionary)
            .then_some(Problem::DictionaryMismatch(answer.dictionary))
    }

    fn set_problem(&mut self, problem: Option<Problem>) {
        if let Some(new) = problem.filter(|_| problem != self.problem) {
            warn!(user = %self.name, "{new}");
        }
        self.problem = problem;
    }
}
