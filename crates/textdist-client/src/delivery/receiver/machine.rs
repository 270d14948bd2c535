//! The receiver as a state machine.
//!
//! An item is *accepted* when it verifies and is next in the stream, and *taken* when the app
//! confirms it. Only taken items are saved and get receipts. The rest wait in memory, bounded by
//! the sender's window, and outlive a lost connection so that they need not be resent.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use mqtt_client::codec::FilterBuf;
use tracing::{debug, warn};

use super::taken::Taken;
use super::{Item, Text};
use crate::delivery::control::{Answer, Challenge, Control, ToReceiver, ToSender, Visit};
use crate::delivery::error::Result;
use crate::delivery::machine::{Machine, ReadRecord, Transmit};
use crate::delivery::stream::{ContentHash, Digest, Place, WINDOW_BYTES, WINDOW_ITEMS};
use crate::envelope::{self, Opened, Sealer};
use crate::key::random;
use crate::{Dictionary, DictionaryId, Key, Prefix, Settings, UserName};

/// The least time between two receipts, unless the window is half used, and between two tamper
/// reports. Receipts are cumulative, and the limit keeps forged traffic from running up a bill.
const QUIET: Duration = Duration::from_secs(2);
/// How long after a login to warn that no sender has responded.
const LOGIN_PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct ReceiverMachine {
    prefix: Prefix,
    name: UserName,
    sealer: Sealer,
    dictionary: Option<DictionaryId>,
    control: Control,
    taken: Taken,
    /// Accepted and not yet taken.
    inbox: VecDeque<Accepted>,
    expected: Place,
    visit: Visit,
    /// Control messages for this connection, in order.
    outgoing: VecDeque<ToSender>,
    /// A probe to answer again once the inbox is empty.
    deferred: Option<Challenge>,
    owed: Option<OwedReceipt>,
    last_receipt: Option<Instant>,
    last_report: Option<Instant>,
    warn_at: Option<Instant>,
    revision: u64,
}

struct Accepted {
    item: Item,
    place: Place,
    digest: Digest,
    bytes: usize,
}

/// A receipt that is being held back, and how much of the window it will free.
#[derive(Clone, Copy)]
struct OwedReceipt {
    receipt: ToSender,
    items: usize,
    bytes: usize,
}

impl ReceiverMachine {
    pub(crate) fn new(settings: &Settings, name: UserName, key: &Key, taken: Taken) -> Self {
        Self {
            prefix: settings.prefix.clone(),
            sealer: Sealer::new(key, name.clone(), settings.profile)
                .with_dictionary(settings.dictionary.clone()),
            dictionary: settings.dictionary.as_ref().map(Dictionary::id),
            control: Control::new(key, &name),
            name,
            taken,
            inbox: VecDeque::new(),
            expected: Place(random()),
            visit: Visit(random()),
            outgoing: VecDeque::new(),
            deferred: None,
            owed: None,
            last_receipt: None,
            last_report: None,
            warn_at: None,
            revision: 1,
        }
    }

    pub(crate) fn peek(&self) -> Option<&Item> {
        self.inbox.front().map(|accepted| &accepted.item)
    }

    /// The app has taken what [`peek`](Self::peek) gave.
    pub(crate) fn take(&mut self) {
        if let Some(accepted) = self.inbox.pop_front() {
            self.confirm(&accepted);
            self.skip_repeats();
        }
    }

    fn accept(&mut self, item: Item, place: Place, digest: Digest, bytes: usize) {
        if place != self.expected {
            return debug!("ignored a text that is replayed, or follows a lost one");
        }
        self.expected = place.after(digest);
        self.inbox.push_back(Accepted { item, place, digest, bytes });
        self.skip_repeats();
        self.revision += 1;
    }

    /// Confirms items that the app has taken before, without showing them again.
    fn skip_repeats(&mut self) {
        while let Some(repeat) = self.inbox.pop_front_if(|next| self.taken.contains(next.digest)) {
            self.confirm(&repeat);
        }
        if let Some(challenge) = self.deferred.take_if(|_| self.inbox.is_empty()) {
            self.answer(challenge);
        }
    }

    fn confirm(&mut self, &Accepted { place, digest, bytes, .. }: &Accepted) {
        self.taken.push(digest);
        let (items, earlier_bytes) = self.owed.map_or((0, 0), |owed| (owed.items, owed.bytes));
        let receipt = ToSender::Receipt(place, digest);
        self.owed = Some(OwedReceipt { receipt, items: items + 1, bytes: earlier_bytes + bytes });
    }

    fn answer(&mut self, challenge: Challenge) {
        let ready = self.inbox.is_empty();
        self.deferred = (!ready).then_some(challenge);
        self.outgoing.retain(|message| !matches!(message, ToSender::Answer(_)));
        self.outgoing.push_back(ToSender::Answer(Answer {
            challenge,
            visit: self.visit,
            next: ready.then_some(self.expected),
            last_taken: self.taken.last(),
            profile: self.sealer.profile(),
            dictionary: self.dictionary,
        }));
    }

    fn handle_envelope(&mut self, payload: &[u8], now: Instant) {
        match self.sealer.open(payload) {
            Ok(Opened { header, text }) => {
                let digest =
                    Digest::of_text(header.id, &ContentHash::new(&header.text_type, &text));
                let (place, bytes) = (Place(header.place), payload.len());
                // The app already took a gap for this text, so the sender was restored from a
                // backup. The answer to its next probe corrects it.
                if self.taken.contains(digest.gap()) {
                    return self.accept(Item::Gap(header.id), place, digest.gap(), bytes);
                }
                let text = String::from_utf8_lossy(&text).into_owned();
                let item = Item::Text(Text { id: header.id, text_type: header.text_type, text });
                self.accept(item, place, digest, bytes);
            }
            // It is authentic, so nobody has tampered with it.
            Err(error @ envelope::Error::DictionaryMismatch { .. }) => warn!("not shown: {error}"),
            Err(_) if self.last_report.is_some_and(|at| now < at + QUIET) => {}
            Err(_) => {
                warn!(
                    "not shown, and reported: a message that is damaged, or sealed with another key"
                );
                self.last_report = Some(now);
                self.outgoing.retain(|message| !matches!(message, ToSender::Tampered(..)));
                self.outgoing.push_back(ToSender::Tampered(self.visit, self.expected));
            }
        }
    }

    /// When the owed receipt may go, if it has to wait.
    fn receipt_held_until(&self) -> Option<Instant> {
        let owed = self.owed?;
        let may_wait = owed.items < WINDOW_ITEMS / 2 && owed.bytes < WINDOW_BYTES / 2;
        self.last_receipt.filter(|_| may_wait).map(|at| at + QUIET)
    }

    fn transmit(&self, message: ToSender) -> Transmit {
        let payload = self.control.seal_for_sender(message);
        match message {
            ToSender::Login(_) | ToSender::Logout(_) => self.prefix.login(&self.name, payload),
            _ => Transmit { topic: self.prefix.receipt(&self.name), payload },
        }
    }
}

impl Machine for ReceiverMachine {
    type Saved = Taken;

    fn saved(&mut self) -> &mut Taken {
        &mut self.taken
    }

    fn filters(&self) -> Vec<FilterBuf> {
        self.prefix.receiver_filters(&self.name)
    }

    fn will(&self) -> Option<Transmit> {
        Some(self.transmit(ToSender::Logout(self.visit)))
    }

    fn handle_connected(&mut self, _: usize, now: Instant) {
        self.outgoing.push_front(ToSender::Login(self.visit));
        self.warn_at = Some(now + LOGIN_PATIENCE);
    }

    fn handle_disconnected(&mut self, _: &str) {
        self.visit = Visit(random());
        self.outgoing.clear();
        self.deferred = None;
    }

    fn handle_message(&mut self, _: &str, payload: &[u8], now: Instant) {
        match self.control.open_as_receiver(payload) {
            Some(ToReceiver::Probe(challenge)) => {
                (self.warn_at, self.last_report) = (None, None);
                self.answer(challenge);
            }
            Some(ToReceiver::Gap(place, id, text)) => {
                self.accept(Item::Gap(id), place, text.gap(), payload.len());
            }
            None => self.handle_envelope(payload, now),
        }
    }

    fn final_messages(&mut self) -> Vec<Transmit> {
        let receipt = self.owed.take().map(|owed| owed.receipt);
        let messages =
            self.outgoing.iter().copied().chain(receipt).chain([ToSender::Logout(self.visit)]);
        messages.map(|message| self.transmit(message)).collect()
    }

    fn poll_transmit(&mut self, now: Instant, _: ReadRecord<'_>) -> Result<Option<Transmit>> {
        if self.warn_at.take_if(|at| *at <= now).is_some() {
            warn!(
                "no sender has answered the login: it is down, or has another key or prefix for this name"
            );
        }
        let mut message = self.outgoing.pop_front();
        let is_due =
            message.is_none() && self.receipt_held_until().is_none_or(|until| until <= now);
        if let Some(owed) = self.owed.take_if(|_| is_due) {
            (message, self.last_receipt) = (Some(owed.receipt), Some(now));
        }
        Ok(message.map(|message| self.transmit(message)))
    }

    fn poll_timeout(&self) -> Option<Instant> {
        self.receipt_held_until().into_iter().chain(self.warn_at).min()
    }

    fn revision(&self) -> u64 {
        self.revision
    }
}
