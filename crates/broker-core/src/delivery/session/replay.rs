//! Sending a session the past, from the histories, as its client makes room.
//!
//! All of a session's replays are read together, in the order of the log. Progress is recorded
//! periodically, so a crash may repeat a little. A QoS 2 message is recorded with its page.

use std::ops::Range;

use mqtt_codec::QoS;
use segment_store::{Offset, QueueId};
use smallvec::SmallVec;

use super::Session;
use super::reader::SessionReader;
use crate::connection::{EncodeBuffers, Outgoing};
use crate::log::{
    Gate, Journal, LoggedMessage, MAX_PAGE_MESSAGES, Page, Query, Replay, Selection, Source,
    Topics, readable,
};
use crate::message::{DeliveryOptions, SubscriptionOptions};
use crate::reader::Need;
use crate::routing::RouteId;
use crate::subscription::Subscription;

/// With more subscriptions than this, a rewind reads every history, and the router sorts it out.
const MAX_FILTERS: usize = 64;

/// What is noted while one page of the past is sent.
#[derive(Default)]
pub(super) struct Replayed {
    routes: Vec<RouteId>,
    has_qos2: bool,
}

impl Session {
    /// The backlog has all the session's messages from this offset on. After a crash that is not
    /// the checkpoint, since what has been sent at QoS 2 is not sent again.
    pub(crate) fn unsent_from(&self, journal: &Journal) -> Offset {
        self.reader.checkpoint(journal).max(self.qos2_end)
    }

    /// The topics of one subscription, or of all that are not shared. `None` if those are too many.
    pub(crate) fn topics(&self, subscription: Option<QueueId>) -> Option<Topics> {
        let subscriptions = self.subscriptions();
        let filter = |subscription: &Subscription| subscription.filter.clone();
        if let Some(queue) = subscription {
            return Some(Topics::of(subscriptions.get(queue).map(filter)));
        }
        let own = subscriptions.iter().map(|(_, one)| one).filter(|one| !one.is_shared());
        (subscriptions.len() <= MAX_FILTERS).then(|| Topics::of(own.map(filter)))
    }
}

impl SessionReader<'_> {
    /// The read of the replays' next page, or `None` if instead the first of them has ended.
    pub(super) fn replay_read(&mut self, room: usize) -> Option<Query> {
        let session = self.session();
        let (replays, end) = (session.reader.replays(), session.reader.replay_barrier());
        let start = replays.iter().map(|replay| replay.range.start).min()?;
        let topics = replays.iter().try_fold(Topics::default(), |mut all, replay| {
            all.filters.extend(session.topics(replay.subscription)?.filters);
            Some(all)
        });
        let topics = topics.map(|topics| self.readable(topics));
        if start >= end.min(self.cx.histories.end(topics.as_ref())) {
            let session = &mut self.sessions[self.client.session];
            session.reader.advance_replays(end);
            session.record_progress(&mut self.cx.journal);
            return None;
        }
        let since = replays.iter().map(|replay| replay.since).min()?;
        let needs_no_window = replays.iter().all(|replay| {
            let subscription = replay.subscription.and_then(|id| session.subscriptions().get(id));
            subscription.is_some_and(|subscription| subscription.options.qos == QoS::AtMostOnce)
        });
        Some(Query::Select {
            selection: self.cx.histories.select(topics, since..Selection::ALL_TIMES.end),
            range: readable(start..end, &self.cx.journal),
            limit: if needs_no_window { MAX_PAGE_MESSAGES } else { room.min(MAX_PAGE_MESSAGES) },
        })
    }

    /// The parts of `topics` that the client may read. Nothing paces the reading of the others,
    /// since nothing is sent for them.
    fn readable(&self, topics: Topics) -> Topics {
        let rights = &self.connections[self.client.connection].rights;
        let parts = topics.filters.iter().flat_map(|filter| match rights.narrow(filter) {
            Some(scopes) => scopes.into_iter().map(|scope| scope.filter).collect(),
            None => vec![filter.clone()],
        });
        Some(Topics::of(parts)).filter(|parts| parts.filters.len() <= MAX_FILTERS).unwrap_or(topics)
    }

    /// The read of the backlog's next page, with what a rewind adds to it.
    pub(super) fn rewind_read(&self, room: usize) -> Option<(Need, Query)> {
        let (reader, subscriptions) = (&self.session().reader, self.session().subscriptions());
        let Range { start, end } = reader.rewind_at_checkpoint()?.range;
        let barrier = subscriptions.retained_from().min(reader.replay_barrier());
        if start >= barrier {
            return None;
        }
        let backlogs = self.router.backlogs(subscriptions, start);
        let queues = backlogs.iter().map(|backlog| backlog.queue).collect();
        let topics = self.session().topics(None).map(|topics| self.readable(topics));
        let selection = self.cx.histories.select_with(topics, queues);
        let range = readable(start..end.min(barrier), &self.cx.journal);
        Some((
            Need::Backlog,
            Query::Select { selection, range, limit: room.min(MAX_PAGE_MESSAGES) },
        ))
    }

    /// Tells the client, and the log, of any messages that were given up before it reached them.
    #[inline]
    pub(super) fn report_gaps(&mut self) {
        let session = &mut self.sessions[self.client.session];
        for index in 0..session.reader.replays().len() {
            let topics = session.topics(session.reader.replays()[index].subscription);
            let replay = &mut session.reader.detour_mut().replays[index];
            if let Some(left) =
                self.cx.histories.find_gap(topics.as_ref(), replay, &self.cx.calendar)
            {
                self.connections[self.client.connection].has_untold_gap = true;
                let address = self.connections[self.client.connection].peer;
                self.cx.report_history_gap(session.subject(address), left);
            }
        }
    }

    pub(super) fn send_replay(&mut self, buffers: &mut EncodeBuffers, page: &Page) {
        self.report_gaps();
        let mut sent = Replayed::default();
        let is_finished = page.messages().all(|(offset, logged)| {
            if self.room() == 0 {
                return false;
            }
            if let Some(logged) = logged {
                self.send_past(buffers, logged, &mut sent);
            }
            self.sessions[self.client.session].reader.advance_replays(offset.next());
            true
        });
        let reached = page.scanned_to.filter(|_| is_finished).unwrap_or(Offset::ZERO);
        self.sessions[self.client.session].reader.advance_replays(reached);
        self.record_replayed(&sent);
        self.sessions.note_progress(self.client.session);
    }

    /// Sends a message of the backlog's page if the rewind asks for it. Returns whether it does.
    pub(super) fn send_rewound(
        &mut self,
        buffers: &mut EncodeBuffers,
        logged: LoggedMessage<'_>,
        sent: &mut Replayed,
    ) -> bool {
        let awaits = |replay: &Replay| {
            replay.subscription.is_none()
                && replay.awaits(logged.record.offset(), logged.stored.time)
        };
        self.session().reader.replays().iter().any(awaits) && self.send_past(buffers, logged, sent)
    }

    /// A message that has been sent at QoS 2 must not be sent again after a crash.
    pub(super) fn record_replayed(&mut self, sent: &Replayed) {
        if sent.has_qos2 {
            self.sessions[self.client.session].record_progress(&mut self.cx.journal);
        }
    }

    /// Sends a message that a replay asks for and a history still keeps, if the client may read it.
    /// Returns whether it is such a message.
    fn send_past(
        &mut self,
        buffers: &mut EncodeBuffers,
        logged: LoggedMessage<'_>,
        sent: &mut Replayed,
    ) -> bool {
        let wanted = self.replayed_for(logged, &mut sent.routes);
        let keeper = self.cx.histories.keeper_of(logged.record).filter(|_| !wanted.is_empty());
        let Some(queue) = keeper else { return false };
        if self.recipient().check_read(logged.stored.message.topic) {
            let (now, offset) = (self.cx.clock.now(), logged.record.offset());
            let logged = logged.for_replay(now);
            let options = DeliveryOptions::new(&logged.stored.message, wanted.iter().copied());
            if self.keep_latest(logged, Source::Replayed(queue, offset), &options) {
                return true;
            }
            sent.has_qos2 |= options.qos == QoS::ExactlyOnce;
            let piece_bytes = self.connections.piece_bytes(&self.cx.settings);
            let outgoing = &mut Outgoing::from_log(logged, queue, piece_bytes, buffers, now);
            outgoing.set_stamp(self.recipient().stamp(offset, logged.stored.time));
            self.cx.stats.messages_replayed += 1;
            self.recipient().send(outgoing, options, Source::Replayed(queue, offset), Gate::OPEN);
        }
        true
    }

    /// The subscriptions for which a replay has yet to deliver this message.
    fn replayed_for(
        &mut self,
        LoggedMessage { record, stored, .. }: LoggedMessage<'_>,
        routes: &mut Vec<RouteId>,
    ) -> SmallVec<[SubscriptionOptions; 2]> {
        let (session, topic) = (&self.sessions[self.client.session], stored.message.topic);
        if session.reader.has_skipped(record.offset())
            || session.lane.as_ref().is_some_and(|lane| lane.cedes(topic))
        {
            return SmallVec::new();
        }
        let is_due = |replay: &&Replay| replay.awaits(record.offset(), stored.time);
        let due = session.reader.replays().iter().filter(is_due);
        let mut queues = SmallVec::<[QueueId; 2]>::new();
        if due.clone().any(|replay| replay.subscription.is_none()) {
            self.router.find_routes(topic, routes);
            queues.extend(routes.iter().map(|route| self.router[*route].queue));
        } else {
            queues.extend(due.filter_map(|replay| replay.subscription));
        }
        let takes = |subscription: &&Subscription| {
            let is_echo = subscription.options.no_local && session.has_published(&stored);
            !subscription.is_shared() && !is_echo && subscription.filter.as_filter().matches(topic)
        };
        let subscriptions =
            queues.into_iter().filter_map(|queue| session.subscriptions().get(queue));
        subscriptions.filter(takes).map(Subscription::wanted).collect()
    }
}
