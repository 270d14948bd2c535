//! What a session pulls from the log, as its client makes room.
//!
//! The order is: deliveries to resend, messages older than a subscription that is owed retained
//! messages or a replay, those messages, and then the rest. Live QoS 0 messages wait in memory
//! meanwhile, and each is sent at its place in that order.
//!
//! After [`SessionReader::advance`], a session has a read under way, has no room, or is owed
//! nothing. So it must be called whenever a read ends or the client may have gained room.

mod latest;

use itertools::Itertools;
use mqtt_codec::{Ack, Packet, QoS};
use segment_store::{Offset, QueueId};
use smallvec::SmallVec;

use super::Session;
use super::replay::Replayed;
use crate::connection::{Connections, EncodeBuffers, Outgoing};
use crate::context::Context;
use crate::delivery::{Client, Recipient, Sessions};
use crate::event::{Subject, Why};
use crate::ids::{RETAINED_QUEUE, ReaderId, Sequence};
use crate::log::{
    Gate, LoggedMessage, MAX_PAGE_MESSAGES, Page, Query, SessionChange, Source, Stage, readable,
};
use crate::message::DeliveryOptions;
use crate::reader::{Cursors, Need, Plan, Stretch};
use crate::routing::{Retained, Router, Step};
use crate::subscription::{FeedView, RetainedCursor, Subscription};

/// A session whose client is connected, with the parts that it needs to read the log.
pub(crate) struct SessionReader<'a> {
    pub(crate) cx: &'a mut Context,
    pub(crate) connections: &'a mut Connections,
    pub(crate) sessions: &'a mut Sessions,
    pub(crate) router: &'a mut Router,
    pub(crate) retained: &'a Retained,
    pub(crate) client: Client,
}

impl SessionReader<'_> {
    #[inline]
    pub(super) fn session(&self) -> &Session {
        &self.sessions[self.client.session]
    }

    pub(super) fn subject(&self) -> Subject {
        self.sessions[self.client.session].subject(self.connections[self.client.connection].peer)
    }

    pub(super) fn recipient(&mut self) -> Recipient<'_> {
        Recipient::new(self.cx, self.connections, self.sessions, self.client)
    }

    /// How many more messages the session can take from the log.
    #[inline]
    pub(super) fn room(&self) -> usize {
        self.session().latest().map_or_else(|| self.client_room(), |latest| latest.room())
    }

    #[inline]
    fn client_room(&self) -> usize {
        self.client.room(self.connections, self.sessions, &self.cx.settings)
    }

    /// Starts the session's next read, if it needs one and has room, and sends the deferred QoS 0
    /// messages that no stored message is still ahead of.
    #[inline]
    pub(crate) fn advance(&mut self) {
        if !self.session().reader.is_reading()
            && let Some((need, query)) = self.next_read()
        {
            let ticket = self.cx.start_read(ReaderId::Session(self.client.session), need, query);
            self.sessions[self.client.session].reader.start_read(ticket);
        }
        self.release_deferred();
    }

    /// Sends the deferred QoS 0 messages that no longer have an older message ahead of them.
    #[inline]
    fn release_deferred(&mut self) {
        let session = &self.sessions[self.client.session];
        if !self.connections[self.client.connection].outbox.is_deferring()
            || session.inflight.has_resends()
        {
            return;
        }
        let checkpoint = session.reader.checkpoint(&self.cx.journal);
        let barrier = session.subscriptions().retained_from().min(session.reader.replay_barrier());
        let is_due = |mark| mark <= checkpoint && mark < barrier;
        self.connections.release_deferred(self.client.connection, is_due);
    }

    pub(crate) fn handle_page(&mut self, buffers: &mut EncodeBuffers, need: Need, page: &Page) {
        match need {
            Need::Resend(sequences) => self.resend(buffers, &sequences, page),
            Need::Backlog => self.send_backlog(buffers, page),
            Need::Replay => self.send_replay(buffers, page),
            Need::Latest(ready) => self.send_latest(buffers, ready, page),
            Need::Seek(sought) => {
                if let Some(cursors) = &mut self.sessions[self.client.session].reader.cursors {
                    cursors.handle_seek(&sought, page);
                }
            }
            Need::Retained(queue, cursor, step) => {
                // The client may have subscribed again or unsubscribed meanwhile.
                if let Some(subscription) = self.session().subscriptions().get(queue)
                    && subscription.retained.as_deref() == Some(&cursor)
                {
                    self.send_retained(buffers, subscription.clone(), cursor, step, page);
                }
            }
        }
    }

    fn next_read(&mut self) -> Option<(Need, Query)> {
        if self.session().latest().is_some() {
            return self.next_latest_read();
        }
        if self.session().inflight.has_resends() {
            return self.resend_read();
        }
        let room = self.room();
        if room == 0 { None } else { self.pull_read(room) }
    }

    /// The next read of messages that the session has not had yet.
    fn pull_read(&mut self, room: usize) -> Option<(Need, Query)> {
        self.report_gaps();
        loop {
            if let Some(read) = self.backlog_read(room).or_else(|| self.rewind_read(room)) {
                return Some(read);
            }
            let session = self.session();
            if session.reader.replay_barrier() >= session.subscriptions().retained_from() {
                return self.retained_read(room);
            }
            if let Some(query) = self.replay_read(room) {
                return Some((Need::Replay, query));
            }
        }
    }

    fn resend_room(&self) -> usize {
        if !self.connections.has_paced_room(self.client.connection, &self.cx.settings) {
            return 0;
        }
        let window = self.connections[self.client.connection].negotiated.window;
        self.session().inflight.resend_room(window)
    }

    fn resend_read(&self) -> Option<(Need, Query)> {
        let inflight = self.session().inflight.iter();
        let (sequences, locations): (Vec<_>, _) = inflight
            .filter(|delivery| delivery.stage == Stage::ToResend)
            .filter_map(|delivery| Some((delivery.sequence, delivery.source.location()?)))
            .take(self.resend_room().min(MAX_PAGE_MESSAGES))
            .unzip();
        (!sequences.is_empty()).then_some((Need::Resend(sequences), Query::Each(locations)))
    }

    /// Resends keep their order and their packet ids [MQTT-4.4.0-1] [MQTT-4.6.0-1].
    fn resend(&mut self, buffers: &mut EncodeBuffers, sequences: &[Sequence], page: &Page) {
        let now = self.cx.clock.now();
        for (&sequence, (_, logged)) in sequences.iter().zip(page.messages()) {
            if self.resend_room() == 0 {
                return;
            }
            let delivery = self.session().inflight.get(sequence);
            let delivery = delivery.filter(|delivery| delivery.stage == Stage::ToResend);
            let Some(delivery) = delivery.cloned() else { continue };
            let (Some(mut logged), Some((queue, offset))) = (logged, delivery.source.location())
            else {
                self.cx.stats.count_drops(|drops| &mut drops.damaged, 1);
                self.cx.events.add_drops(self.subject(), Why::DAMAGED, 1);
                self.give_up(sequence);
                continue;
            };
            if !self.recipient().check_read(logged.stored.message.topic) || self.is_replaced(logged)
            {
                self.give_up(sequence);
                continue;
            }
            let piece_bytes = self.connections.piece_bytes(&self.cx.settings);
            let mut stamp = None;
            if matches!(delivery.source, Source::Replayed(..))
                || self.session().subscriptions().is_for_replay(logged.record)
            {
                (logged, stamp) =
                    (logged.for_replay(now), self.recipient().stamp(offset, logged.history_time()));
            }
            let mut outgoing =
                Outgoing::from_log(logged, queue, piece_bytes, buffers, now).duplicate();
            outgoing.set_stamp(stamp);
            outgoing.hide_forgeries(self.session().subscriptions().is_for_replay(logged.record));
            if self.connections[self.client.connection].prepare(&mut outgoing, &delivery.options) {
                self.sessions[self.client.session].inflight.set_stage(sequence, Stage::Published);
                let mut writer =
                    self.connections.writer(self.client.connection, &mut self.cx.stats);
                writer.publish_paced(Gate::OPEN, &mut outgoing, Some(sequence.packet_id()));
            } else {
                self.recipient().drop_too_large(&outgoing);
                self.give_up(sequence);
            }
        }
    }

    /// Ends a delivery that cannot be resent. At QoS 2 it sends PUBREL, to free the client's id.
    pub(crate) fn give_up(&mut self, sequence: Sequence) {
        let session = &mut self.sessions[self.client.session];
        let Some(delivery) = session.inflight.get(sequence) else { return };
        self.cx.note_delivered(delivery.source);
        if delivery.options.qos == QoS::ExactlyOnce {
            session.change(&mut self.cx.journal, SessionChange::Released(sequence));
            let (gate, pubrel) = (session.gate(), Packet::PubRel(Ack::new(sequence.packet_id())));
            self.recipient().acknowledge(gate, &pubrel);
        } else {
            session.inflight.remove(sequence);
            self.cx.stats.messages_inflight -= 1;
            self.sessions.note_progress(self.client.session);
        }
    }

    fn backlog_read(&mut self, room: usize) -> Option<(Need, Query)> {
        let (reader, subscriptions) = self.sessions[self.client.session].reader_and_subscriptions();
        let checkpoint = reader.behind_at()?;
        let barrier = subscriptions.retained_from().min(reader.replay_barrier());
        let rewind = reader.rewind_ahead().map_or(Offset::MAX..Offset::MAX, |it| it.range.clone());
        let end = barrier.min(rewind.start);
        if checkpoint >= end {
            return None;
        }
        let (router, journal) = (&*self.router, &self.cx.journal);
        reader.cursors =
            reader.cursors.take().or_else(|| Cursors::new(router, subscriptions, checkpoint));
        let plan = match &mut reader.cursors {
            Some(cursors) => cursors.plan(router, subscriptions, checkpoint, room),
            None => Stretch::first_of(&router.backlogs(subscriptions, checkpoint)).map(Plan::Scan),
        };
        match plan {
            Some(Plan::Scan(stretch)) => {
                Some((Need::Backlog, reader.next_page(stretch, end, room, journal)?))
            }
            Some(Plan::Seek(mut list)) => {
                list.iter_mut().for_each(|(_, range)| *range = readable(range.clone(), journal));
                Some((Need::Seek(list.clone()), Query::Seek(list)))
            }
            None if !reader.replays().is_empty() => {
                reader.advance_to(barrier.min(rewind.end));
                None
            }
            None => {
                self.go_live();
                None
            }
        }
    }

    fn go_live(&mut self) {
        let (session, journal) = (&mut self.sessions[self.client.session], &mut self.cx.journal);
        session.reader.go_live();
        while let Some(draining) = session.subscriptions().next_draining() {
            let now = journal.next_offset();
            let drained = Subscription { span: now..now, ..draining.clone() };
            self.router.attach(self.client.connection, self.client.session, &drained);
            // Record the change, so that its QoS 0 backlog is not sent again after a crash.
            session.change(journal, SessionChange::Subscribed(drained));
        }
        // Narrowing again forgets the closed feeds, which are empty now.
        let closing = Vec::from_iter(session.subscriptions().closing());
        let rights = &self.connections[self.client.connection].rights;
        session.narrow(&closing, rights, self.router, journal);
    }

    fn send_backlog(&mut self, buffers: &mut EncodeBuffers, page: &Page) {
        let (now, mut expired, mut forbidden) = (self.cx.clock.now(), 0, 0);
        let mut rewound = self.session().reader.rewind_at_checkpoint().map(|_| Replayed::default());
        let is_finished = page.messages().all(|(offset, logged)| {
            self.sessions[self.client.session].reader.advance_to(offset);
            self.release_deferred();
            if self.room() == 0 {
                return false;
            }
            let session = &mut self.sessions[self.client.session];
            session.reader.advance_to(offset.next());
            let Some(logged) = logged else { return true };
            if session.subscriptions().is_waiting(logged.record, logged.stored.message.qos) {
                session.reader.count_out(offset, logged.record_bytes());
            }
            if rewound.as_mut().is_some_and(|sent| self.send_rewound(buffers, logged, sent)) {
                return true;
            }
            match owed(self.session(), logged) {
                Some(_) if logged.stored.message.has_expired(now) => expired += 1,
                Some(_) if !self.recipient().check_read(logged.stored.message.topic) => {
                    forbidden += 1
                }
                Some(Owed { queue, options, .. })
                    if self.keep_latest(logged, Source::Subscription(queue, offset), &options) => {}
                Some(Owed { queue, options, is_for_replay }) => {
                    let piece_bytes = self.connections.piece_bytes(&self.cx.settings);
                    let outgoing =
                        &mut Outgoing::from_log(logged, queue, piece_bytes, buffers, now);
                    if is_for_replay {
                        outgoing.set_stamp(self.recipient().stamp(offset, logged.stored.time));
                    }
                    if !logged.stored.message.properties.is_empty() {
                        outgoing.hide_forgeries(
                            self.session().subscriptions().is_for_replay(logged.record),
                        );
                    }
                    let source = Source::Subscription(queue, offset);
                    self.recipient().send(outgoing, options, source, Gate::OPEN);
                }
                None => {}
            }
            true
        });
        let session = &mut self.sessions[self.client.session];
        if let Some(end) = page.scanned_to.filter(|_| is_finished) {
            session.reader.advance_to(end);
        }
        let client_id = session.client_id.clone();
        if let Some(sent) = rewound {
            self.report_gaps();
            self.sessions[self.client.session].reader.advance_rewind();
            self.record_replayed(&sent);
        }
        self.sessions.note_progress(self.client.session);
        if expired > 0 {
            self.cx.report_expired(self.subject(), expired);
        }
        if forbidden > 0 {
            tracing::warn!(
                ?client_id,
                count = forbidden,
                "dropping queued messages that the ACL now forbids the client to read"
            );
        }
    }

    fn retained_read(&self, room: usize) -> Option<(Need, Query)> {
        let (subscription, cursor) = self.session().subscriptions().next_cursor()?;
        let limit =
            if subscription.options.qos == QoS::AtMostOnce { MAX_PAGE_MESSAGES } else { room };
        let step =
            self.retained.step(subscription.filter.as_filter(), cursor, limit, self.cx.clock.now());
        let locations = step.messages.iter().map(|(_, offset)| (RETAINED_QUEUE, *offset)).collect();
        Some((Need::Retained(subscription.queue(), cursor.clone(), step), Query::Each(locations)))
    }

    fn send_retained(
        &mut self,
        buffers: &mut EncodeBuffers,
        mut subscription: Subscription,
        mut cursor: RetainedCursor,
        step: Step,
        page: &Page,
    ) {
        let now = self.cx.clock.now();
        // Send only once the cursor's move is durable, or a crash would repeat even QoS 0 messages.
        let is_persistent = self.session().is_persistent();
        let gate = if is_persistent { self.cx.journal.gate_ahead() } else { Gate::OPEN };
        let mut left = step.messages.len();
        for ((topic, offset), (_, logged)) in step.messages.into_iter().zip(page.messages()) {
            if self.room() == 0 {
                break;
            }
            if let Some(logged @ LoggedMessage { stored, .. }) = logged
                && self.retained.is_current(&topic, offset)
                && !stored.message.has_expired(now)
                && !(subscription.options.no_local && self.session().has_published(&stored))
                && self.session().lane.as_ref().is_none_or(|lane| !lane.cedes(stored.message.topic))
                && self.recipient().check_read(stored.message.topic)
            {
                let options = DeliveryOptions::new(&stored.message, [subscription.wanted()]);
                // A retained message sent for a new subscription has the retain flag
                // [MQTT-3.3.1-8].
                let options = DeliveryOptions { retain: true, ..options };
                if !self.keep_latest(logged, Source::Retained(offset), &options) {
                    let piece_bytes = self.connections.piece_bytes(&self.cx.settings);
                    let outgoing =
                        &mut Outgoing::from_log(logged, RETAINED_QUEUE, piece_bytes, buffers, now);
                    self.recipient().send(outgoing, options, Source::Retained(offset), gate);
                }
            }
            cursor.after = Some(topic);
            left -= 1;
        }
        let is_finished = left == 0 && step.resume_after.is_none();
        if left == 0 {
            cursor.after = step.resume_after;
        }
        subscription.retained = (!is_finished).then(|| Box::new(cursor));
        // In one batch, so that a crash leaves each message either ahead of the cursor or in flight.
        let session = &mut self.sessions[self.client.session];
        session.change(&mut self.cx.journal, SessionChange::Subscribed(subscription));
        session.record_progress(&mut self.cx.journal);
    }
}

/// How a stored message is to be delivered to a session.
struct Owed {
    /// A queue that it comes through.
    queue: QueueId,
    options: DeliveryOptions,
    /// Whether a history keeps it, and it is for a subscription that began with a replay.
    is_for_replay: bool,
}

fn owed(session: &Session, logged: LoggedMessage<'_>) -> Option<Owed> {
    let (offset, mut message) = (logged.record.offset(), logged.stored.message);
    let (subscriptions, is_own) = (session.subscriptions(), session.has_published(&logged.stored));
    let takes = |subscription: &Subscription| {
        let is_echo = is_own && subscription.options.no_local;
        !subscription.is_shared()
            && !is_echo
            // QoS 0 may be in the queue for a bridge that has the same filter.
            && subscription.takes_stored(message.qos)
            // A queue id is only a hash, so the topic must be matched too.
            && subscription.filter.as_filter().matches(message.topic)
    };
    let mut feeds: SmallVec<[FeedView<'_>; 2]> = (logged.record.queues())
        .filter_map(|queue| subscriptions.feed(queue))
        .filter(|feed| feed.span.start <= offset && takes(feed.subscription))
        .collect();
    let queue = feeds.iter().find(|feed| feed.span.contains(&offset))?.queue;
    if feeds.len() > 1 && feeds.iter().any(|feed| feed.is_scoped) {
        // A subscription counts once, however many of its feeds the message is in.
        feeds = feeds.into_iter().unique_by(|feed| feed.subscription.filter.as_str()).collect();
    }
    let is_for_replay =
        feeds.iter().any(|feed| feed.subscription.is_replay()) && logged.history_time().is_some();
    if is_for_replay {
        message.qos = message.qos.max(QoS::AtLeastOnce);
    }
    let options =
        DeliveryOptions::new(&message, feeds.iter().map(|feed| feed.subscription.wanted()));
    let is_repeat = options.qos == QoS::ExactlyOnce && session.has_had_at_qos2(offset);
    (!is_repeat && !session.reader.has_skipped(offset)).then_some(Owed {
        queue,
        options,
        is_for_replay,
    })
}
