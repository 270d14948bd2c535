//! What the broker remembers of one client.
//!
//! A persistent session writes each change to the write-ahead log, and replay applies the same
//! changes through the same function. The exception is QoS 1 progress, which is written only
//! periodically: a crash may repeat a QoS 1 delivery, but never loses one.

mod inflight;
mod lane;
mod latest;
mod narrow;
pub(super) mod reader;
mod replay;
pub(super) mod table;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use mqtt_codec::{PacketId, QoS};
use segment_store::Offset;

use self::inflight::Inflight;
use self::lane::Lane;
use crate::access::{ClientKey, Owner, split_lane};
use crate::event::Subject;
use crate::ids::{ConnectionId, Sequence, SessionNumber};
use crate::log::{
    Delivery, Gate, Journal, Presence, Progress, Record, SessionChange, Source, Stage,
    StoredMessage, StoredReader,
};
use crate::message::{DeliveryOptions, Sender, shortened};
use crate::reader::Reader;
use crate::subscription::Subscriptions;
use crate::time::Timestamp;

/// The session expiry interval that means "never" in MQTT 5.
pub(crate) const NEVER_EXPIRES: u32 = u32::MAX;

/// Progress is recorded at least once in this many deliveries, and a delivery waits rather than get
/// twice this far ahead of the durable record. So recovery can skip every packet id that may be in
/// use, and a late PUBACK from before a crash acknowledges nothing by mistake.
const SEQUENCES_PER_RESERVATION: u64 = 8192;

#[derive(Debug)]
pub(crate) struct Session {
    pub(crate) client_id: Arc<str>,
    pub(crate) owner: Owner,
    /// The session's id in the log, or `None` if it ends with its connection.
    pub(crate) number: Option<SessionNumber>,
    pub(crate) connection: Option<ConnectionId>,
    pub(crate) reader: Reader,
    pub(crate) inflight: Inflight,
    /// Only for a session of one of this broker's bridges.
    pub(crate) lane: Option<Box<Lane>>,
    /// The client id and user name as its stored messages have them, if either is shortened.
    short_names: Option<Box<(String, String)>>,
    presence: Presence,
    subscriptions: Subscriptions,
    /// Packet ids of the client's QoS 2 publishes that await their PUBREL.
    receipts: BTreeSet<PacketId>,
    /// Every QoS 2 message below this offset has been delivered or is in flight. The checkpoint
    /// alone cannot say so after a crash, because it is recorded late.
    qos2_end: Offset,
    /// Opens once every change to the session so far is durable. Replies wait for it.
    gate: Gate,
    reservation: (Sequence, Gate),
    expires_at: Option<Timestamp>,
    has_unrecorded_progress: bool,
}

impl Session {
    pub(crate) fn new(client_id: Arc<str>, owner: Owner, number: Option<SessionNumber>) -> Self {
        Self {
            short_names: short_names(&client_id, &owner),
            client_id,
            owner,
            number,
            connection: None,
            reader: number.map_or(Reader::live(), |number| Reader::behind(number.0)),
            inflight: Inflight::default(),
            lane: None,
            presence: Presence { expiry_secs: NEVER_EXPIRES, closed_at: None },
            subscriptions: Subscriptions::default(),
            receipts: BTreeSet::new(),
            qos2_end: Offset::ZERO,
            gate: Gate::OPEN,
            reservation: Default::default(),
            expires_at: None,
            has_unrecorded_progress: false,
        }
    }

    pub(crate) fn user(&self) -> Option<&str> {
        self.owner.user()
    }

    pub(crate) fn key(&self) -> ClientKey {
        ClientKey { client_id: self.client_id.clone(), owner: self.owner.clone() }
    }

    /// The session's client, as events name it.
    pub(crate) fn subject(&self, address: Option<SocketAddr>) -> Subject {
        Subject { client_id: self.client_id.clone(), user: self.owner.shared_user(), address }
    }

    pub(crate) fn sender(&self) -> Sender<'_> {
        Sender::new(&self.client_id, &self.owner)
    }

    /// As [`Self::sender`], with names that are short enough to store in every message.
    #[inline]
    pub(crate) fn short_sender(&self) -> Sender<'_> {
        match self.short_names.as_deref() {
            Some((client_id, user)) => Sender { client_id, user: Some(user) },
            None => self.sender(),
        }
    }

    /// Whether the session's own client published `stored`, as far as its record says.
    pub(crate) fn has_published(&self, stored: &StoredMessage<'_>) -> bool {
        stored.publisher.is_some_and(|sender| {
            [self.sender(), self.short_sender()].into_iter().any(|own| {
                (sender.client_id == own.client_id || self.is_same_bridge(sender.client_id))
                    && sender.user.is_none_or(|user| Some(user) == own.user)
            })
        })
    }

    /// Whether this session and the one with `client_id` are lanes of one of this broker's bridges.
    pub(crate) fn is_same_bridge(&self, client_id: &str) -> bool {
        self.owner == Owner::Bridge && split_lane(client_id).0 == split_lane(&self.client_id).0
    }

    fn name_bytes(&self) -> usize {
        self.client_id.len() + self.user().map_or(0, str::len)
    }

    fn release_receipts(&mut self, journal: &mut Journal) {
        for packet_id in self.receipts.clone() {
            self.change(journal, SessionChange::ReceiptReleased(packet_id));
        }
    }

    pub(crate) fn is_persistent(&self) -> bool {
        self.number.is_some()
    }

    pub(crate) fn presence(&self) -> Presence {
        self.presence
    }

    pub(crate) fn expires_at(&self) -> Option<Timestamp> {
        self.expires_at
    }

    pub(crate) fn has_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|at| at <= now)
    }

    pub(crate) fn subscriptions(&self) -> &Subscriptions {
        &self.subscriptions
    }

    pub(crate) fn reader_and_subscriptions(&mut self) -> (&mut Reader, &Subscriptions) {
        (&mut self.reader, &self.subscriptions)
    }

    pub(crate) fn receipts(&self) -> impl Iterator<Item = PacketId> {
        self.receipts.iter().copied()
    }

    pub(crate) fn holds_receipt(&self, packet_id: PacketId) -> bool {
        self.receipts.contains(&packet_id)
    }

    pub(crate) fn has_had_at_qos2(&self, offset: Offset) -> bool {
        offset < self.qos2_end
    }

    pub(crate) fn gate(&self) -> Gate {
        self.gate
    }

    /// Applies a change and, if the session is persistent, records it.
    #[inline]
    pub(crate) fn change(&mut self, journal: &mut Journal, change: SessionChange) {
        self.apply(&change);
        if let Some(number) = self.number {
            journal.append(&Record::Session(number, change));
            self.gate = journal.gate();
        }
    }

    #[inline]
    pub(crate) fn apply(&mut self, change: &SessionChange) {
        match change {
            SessionChange::Presence(presence) => self.presence = *presence,
            SessionChange::Subscribed(new) => self.subscriptions.insert(new.clone()),
            SessionChange::Unsubscribed(queue) => {
                self.subscriptions.remove(*queue);
                self.reader.count = None;
                self.reader.end_replay(Some(*queue));
            }
            SessionChange::Narrowed(queue, feeds) => {
                self.subscriptions.set_feeds(*queue, feeds.clone());
                self.reader.forget_backlog();
            }
            SessionChange::Progress(progress) => {
                self.reader = Reader::behind(progress.checkpoint);
                self.qos2_end = progress.qos2_end;
                self.inflight = Inflight::restore(&progress.deliveries, progress.next_sequence);
            }
            SessionChange::Published(delivery) => {
                if let Source::Subscription(_, offset) = delivery.source {
                    self.qos2_end = offset.next();
                }
                self.inflight.push(delivery.clone());
            }
            SessionChange::Released(sequence) => {
                self.inflight.set_stage(*sequence, Stage::Released)
            }
            SessionChange::Completed(sequence) => self.inflight.remove(*sequence),
            SessionChange::ReceiptHeld(packet_id) => drop(self.receipts.insert(*packet_id)),
            SessionChange::ReceiptReleased(packet_id) => drop(self.receipts.remove(packet_id)),
            SessionChange::Latest(topic, message) => {
                self.lane.get_or_insert_default().latest.set(topic, message.clone())
            }
            SessionChange::LatestTaken(topic) => {
                self.lane.iter_mut().for_each(|lane| lane.latest.remove(topic))
            }
        }
    }

    /// Notes an incoming QoS 2 packet id that is stored in its message's record, durable at `gate`.
    pub(crate) fn hold_receipt(&mut self, packet_id: PacketId, gate: Gate) {
        self.apply(&SessionChange::ReceiptHeld(packet_id));
        self.gate = self.gate.max(gate);
    }

    /// Starts a QoS 1 or 2 delivery, for which there must be room. Returns its packet id, and the
    /// gate that the id must wait for.
    #[inline]
    pub(crate) fn start_delivery(
        &mut self,
        journal: &mut Journal,
        options: DeliveryOptions,
        source: Source,
    ) -> (PacketId, Gate) {
        let sequence = self.inflight.next_sequence();
        let delivery = Delivery { sequence, stage: Stage::Published, source, options };
        let mut gate = Gate::OPEN;
        if delivery.options.qos == QoS::ExactlyOnce {
            self.change(journal, SessionChange::Published(delivery));
            gate = self.gate;
        } else {
            self.inflight.push(delivery);
        }
        let (reserved_from, reservation_gate) = self.reservation;
        if sequence.0 - reserved_from.0 >= SEQUENCES_PER_RESERVATION {
            self.reserve_sequences(journal);
            gate = gate.max(reservation_gate);
        }
        (sequence.packet_id(), gate)
    }

    /// Records progress, which reserves the packet ids that follow.
    pub(crate) fn reserve_sequences(&mut self, journal: &mut Journal) {
        self.record_progress(journal);
        let gate = if self.is_persistent() { journal.gate() } else { Gate::OPEN };
        self.reservation = (self.inflight.next_sequence(), gate);
    }

    /// Skips every packet id that may have been sent and not recorded before a crash.
    pub(crate) fn skip_reserved_sequences(&mut self) {
        self.inflight.skip_sequences(2 * SEQUENCES_PER_RESERVATION + 2);
    }

    pub(crate) fn record_progress(&mut self, journal: &mut Journal) {
        self.has_unrecorded_progress = false;
        let Some(number) = self.number else { return self.reader.trim_detour() };
        let kept = self.inflight.iter().filter(|delivery| delivery.loan().is_none());
        let progress = Progress {
            checkpoint: self.reader.checkpoint(journal),
            qos2_end: self.qos2_end,
            next_sequence: self.inflight.next_sequence(),
            deliveries: kept.cloned().collect(),
        };
        journal.append(&Record::Session(number, SessionChange::Progress(progress)));
        self.reader.record_detour(StoredReader::Session(number), journal);
    }

    /// Writes `SessionOpened` twice: if the only copy were damaged, replay would lose the session.
    fn record_opening(&self, journal: &mut Journal) {
        for number in [self.number; 2].into_iter().flatten() {
            journal.append(&Record::SessionOpened(number, &self.client_id, self.owner.clone()));
        }
    }

    pub(crate) fn write_snapshot(&mut self, journal: &mut Journal) {
        let Some(number) = self.number else { return };
        self.record_opening(journal);
        let subscriptions = self.subscriptions.iter().map(|(_, subscription)| subscription.clone());
        let narrowed = self.subscriptions.narrowed();
        let latest = self.lane.iter().flat_map(|lane| lane.latest.in_line());
        let changes = std::iter::once(SessionChange::Presence(self.presence))
            .chain(subscriptions.map(SessionChange::Subscribed))
            .chain(
                narrowed.map(|(queue, feeds)| SessionChange::Narrowed(queue, Some(feeds.into()))),
            )
            .chain(self.receipts.iter().copied().map(SessionChange::ReceiptHeld))
            .chain(latest.map(|(topic, message)| SessionChange::Latest(topic, message)));
        changes.for_each(|change| journal.append(&Record::Session(number, change)));
        self.record_progress(journal);
    }
}

fn short_names(client_id: &str, owner: &Owner) -> Option<Box<(String, String)>> {
    let user = owner.user().unwrap_or_default();
    let short = (shortened(client_id), shortened(user));
    (short.0 != client_id || short.1 != user).then(|| Box::new((short.0.into(), short.1.into())))
}
