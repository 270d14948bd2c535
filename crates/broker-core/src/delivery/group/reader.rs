//! Handing a shared group's messages to its members, in turn among those that have room.
//!
//! While the group is behind, its live QoS 0 messages wait in memory for their turn.

use mqtt_codec::{FilterBuf, QoS, Topic};
use segment_store::{Offset, QueueId};

use super::{DeferredMessage, SharedGroups};
use crate::connection::{Connections, EncodeBuffers, Outgoing};
use crate::context::Context;
use crate::delivery::{Client, Recipient, Sessions};
use crate::event::Subject;
use crate::ids::ReaderId;
use crate::log::{
    Gate, LoggedMessage, MAX_PAGE_MESSAGES, Page, Query, Record, Source, StoredMessage,
};
use crate::message::DeliveryOptions;
use crate::reader::{Need, Stretch};
use crate::routing::{QueueBacklog, RouteId, Router, Subscriber};

/// The shared groups, with the parts that they need to read the log and reach their members.
pub(crate) struct GroupReader<'a> {
    pub(crate) cx: &'a mut Context,
    pub(crate) connections: &'a mut Connections,
    pub(crate) sessions: &'a mut Sessions,
    pub(crate) router: &'a mut Router,
    pub(crate) groups: &'a mut SharedGroups,
}

impl GroupReader<'_> {
    #[inline(always)]
    fn recipient(&mut self, client: Client) -> Recipient<'_> {
        Recipient::new(self.cx, self.connections, self.sessions, client)
    }

    #[inline]
    fn room(&self, client: Client) -> usize {
        client.room(self.connections, self.sessions, &self.cx.settings)
    }

    /// Removes from `routes` the groups in which no member may read `topic`, so none stores it.
    pub(crate) fn leave_out_unreadable(&mut self, routes: &mut Vec<RouteId>, topic: Topic<'_>) {
        let count = routes.len();
        routes.retain(|&route| !self.router[route].is_shared || self.has_reader(route, topic));
        self.cx.stats.deliveries_forbidden += (count - routes.len()) as u64;
    }

    /// Offers a newly published message to a group. At QoS 1 and 2 it has been stored at `offset`,
    /// and if it `is_large` it is sent from the log.
    pub(crate) fn offer_live(
        &mut self,
        route: RouteId,
        outgoing: &mut Outgoing<'_>,
        offset: Option<Offset>,
        is_large: bool,
        gate: Gate,
    ) {
        let queue = self.router[route].queue;
        let is_caught_up = self.groups.get(queue).is_some_and(|group| group.is_caught_up());
        let Some(offset) = offset.filter(|_| outgoing.message.qos > QoS::AtMostOnce) else {
            return match is_caught_up {
                true => self.offer_droppable(route, outgoing, gate),
                false => self.defer(route, outgoing),
            };
        };
        if (is_large || !is_caught_up || !self.offer(route, outgoing, (queue, offset), gate))
            && let Some(group) = self.groups.get_mut(queue)
        {
            group.reader.fall_behind(offset);
        }
        if is_large {
            self.pump(queue);
        }
    }

    /// Starts a read for a group that is behind and has a member with room.
    pub(crate) fn pump(&mut self, queue: QueueId) {
        self.release_deferred(queue);
        let Some(group) = self.groups.get_mut(queue) else { return };
        if group.reader.is_reading() || group.is_caught_up() {
            return;
        }
        let Some(route) = self.router.find(&group.filter) else { return };
        let checkpoint = group.reader.checkpoint(&self.cx.journal);
        let backlog = QueueBacklog::within(queue, checkpoint..self.router[route].end);
        let is_replaying = !group.reader.replays().is_empty();
        if backlog.is_none() && !is_replaying {
            group.reader.go_live();
        }
        if group.is_caught_up() {
            return;
        }
        let (too_small_bytes, has_returned) =
            (group.too_small_bytes, group.returned().next().is_some());

        // Wait for a member that may read the next message. If none is left, reread it to drop it.
        let restricted = self.router.members.restricted(queue);
        let topic = (restricted
            .filter(|(offset, _)| has_returned || is_replaying || *offset >= checkpoint))
        .map(|(_, topic)| topic.as_topic())
        .filter(|topic| self.has_reader(route, *topic));
        let is_awaited =
            too_small_bytes > 0 && self.has_larger_member(route, topic, too_small_bytes);
        let members = self
            .readers(route, topic)
            .filter(|member| !is_awaited || self.max_packet_bytes(member) > too_small_bytes);
        let rooms = members.map(|member| self.room(Client::from(member))).filter(|room| *room > 0);
        let room = rooms.take(MAX_PAGE_MESSAGES).sum::<usize>().min(MAX_PAGE_MESSAGES);
        let Some(group) = self.groups.get_mut(queue).filter(|_| room > 0) else { return };
        if is_replaying && !has_returned {
            return self.read_replay(queue, room);
        }
        let locate = |offset| (group.replayed_through(offset).unwrap_or(queue), offset);
        let returned: Vec<_> = group.returned().take(room).map(locate).collect();
        let query = if returned.is_empty() {
            let stretch = Stretch::first_of(backlog.as_slice());
            stretch.and_then(|stretch| {
                group.reader.next_page(stretch, Offset::MAX, room, &self.cx.journal)
            })
        } else {
            Some(Query::Each(returned))
        };
        let Some(query) = query else { return };
        group.reader.start_read(self.cx.start_read(ReaderId::Group(queue), Need::Backlog, query));
    }

    pub(crate) fn handle_page(&mut self, buffers: &mut EncodeBuffers, queue: QueueId, page: &Page) {
        let Some(filter) = self.groups.get(queue).map(|group| group.filter.clone()) else { return };
        let Some(route) = self.router.find(&filter) else { return };
        let (now, mut expired, mut has_qos2) = (self.cx.clock.now(), 0, false);
        let rewind = self.groups.get(queue).and_then(|group| group.reader.rewind_at_checkpoint());
        let is_rewinding = rewind.is_some() && page.scanned_to.is_some();
        let is_finished = page.messages().all(|(offset, logged)| {
            if page.scanned_to.is_some()
                && self.groups.get(queue).is_some_and(|group| group.has_deferred())
            {
                self.groups.pass_below(queue, offset);
                self.release_deferred(queue);
            }
            let group = self.groups.get(queue);
            let is_owed = group.is_some_and(|group| {
                !group.was_handed_over(offset)
                    && !group.reader.has_skipped(offset)
                    && (page.scanned_to.is_some() || group.is_unsettled(offset))
            });
            let history = group.and_then(|group| group.replayed_through(offset));
            let logged = logged
                .map(|logged| if history.is_some() { logged.for_replay(now) } else { logged });
            let read_through = history.unwrap_or(queue);
            // A queue id is only a hash, so the topic must be matched too.
            let matches = |topic| filter.as_filter().matches(topic);
            let keeper = logged.filter(|_| is_rewinding);
            let keeper = keeper.and_then(|logged| self.keeper_for_rewind(queue, logged));
            let is_waiting = |logged: &LoggedMessage<'_>| {
                !is_rewinding || logged.record.queues().any(|named| named == queue)
            };
            if let Some((logged, keeper)) = logged.zip(keeper)
                && !self.offer_past(buffers, route, logged, keeper, &mut has_qos2)
            {
                return false;
            }
            let logged = logged.filter(is_waiting);
            let is_owed = is_owed && keeper.is_none();
            match logged.filter(|logged| is_owed && matches(logged.stored.message.topic)) {
                Some(logged) if logged.stored.message.has_expired(now) => expired += 1,
                Some(logged) => {
                    let piece_bytes = self.connections.piece_bytes(&self.cx.settings);
                    let outgoing =
                        &mut Outgoing::from_log(logged, read_through, piece_bytes, buffers, now);
                    outgoing.set_stamp(history.and_then(|_| self.stamp(logged)));
                    if !self.offer(route, outgoing, (read_through, offset), Gate::OPEN) {
                        return false;
                    }
                }
                None => {}
            }
            if let (Some(logged), Some(group), Some(_)) =
                (logged, self.groups.get_mut(queue), page.scanned_to)
            {
                group.reader.count_out(offset, logged.record_bytes());
            }
            self.groups.pass(queue, offset);
            true
        });
        if let Some(end) = page.scanned_to.filter(|_| is_finished) {
            self.groups.pass_below(queue, end);
        }
        if is_rewinding {
            self.report_gap(queue);
            self.groups.get_mut(queue).into_iter().for_each(|group| group.reader.advance_rewind());
            self.record_replayed(queue, has_qos2);
        }
        if expired > 0 {
            self.cx.report_expired(Subject::named(filter.as_str()), expired);
        }
    }

    /// Ends a group that no session subscribes to any more, with whatever waits for it.
    pub(crate) fn end(&mut self, filter: &FilterBuf) {
        let queue = QueueId::named(filter.as_str());
        self.cx.journal.append(&Record::GroupEnded(queue));
        let Some(group) = self.groups.apply_end(queue) else { return };
        if !group.is_caught_up() {
            tracing::warn!(filter = ?filter.as_str(), "dropping the backlog of a group with no member left");
            self.cx.stats.groups_abandoned += 1;
            self.cx.note_dropped(Offset::ZERO);
        }
    }

    /// Gives a stored message to the next member with room. Returns false if it has to wait for one.
    pub(super) fn offer(
        &mut self,
        route: RouteId,
        outgoing: &mut Outgoing<'_>,
        (read_through, offset): (QueueId, Offset),
        mut gate: Gate,
    ) -> bool {
        let queue = self.router[route].queue;
        let topic = outgoing.message.topic;
        let (mut too_small, mut is_restricted) = (None::<Subscriber>, false);
        self.router.members.set_restricted(queue, None);
        for _ in 0..self.router[route].online().len() {
            let member = self.router[route].next_member();
            let client = Client::from(&member);
            if !self.may_read(&member, topic) {
                is_restricted = true;
                continue;
            }
            if self.room(client) == 0 {
                continue;
            }
            let options = DeliveryOptions::new(&outgoing.message, [member.wanted]);
            if !self.connections[client.connection].prepare(outgoing, &options) {
                let candidates = too_small.into_iter().chain([member]);
                too_small = candidates.max_by_key(|member| self.max_packet_bytes(member));
                continue;
            }
            self.set_too_small_bytes(queue, 0);
            match options.qos {
                QoS::AtMostOnce => self.groups.note_progress(queue),
                QoS::AtLeastOnce => self.groups.lend(queue, offset),
                QoS::ExactlyOnce => {
                    self.groups.hand_over(&mut self.cx.journal, queue, offset);
                    gate = self.cx.journal.gate();
                }
            }
            let source = match options.qos {
                QoS::ExactlyOnce if read_through != queue => Source::Replayed(read_through, offset),
                _ => Source::Group(queue, offset),
            };
            self.recipient(client).send_prepared(outgoing, options, source, gate);
            return true;
        }
        if is_restricted {
            if !self.has_reader(route, topic) {
                self.cx.stats.deliveries_forbidden += 1;
                self.groups.note_progress(queue);
                return true;
            }
            self.router.members.set_restricted(queue, Some((offset, topic.to_buf())));
        }
        let Some(member) = too_small else { return false };
        let too_small_bytes = self.max_packet_bytes(&member);
        let must_wait = self.has_larger_member(route, Some(topic), too_small_bytes);
        self.set_too_small_bytes(queue, if must_wait { too_small_bytes } else { 0 });
        if !must_wait {
            self.recipient(Client::from(&member)).drop_too_large(outgoing);
        }
        !must_wait
    }

    /// Gives a QoS 0 message to the next member that can queue it, or drops it if none can.
    fn offer_droppable(&mut self, route: RouteId, outgoing: &mut Outgoing<'_>, gate: Gate) {
        let mut chosen = None;
        for _ in 0..self.router[route].online().len() {
            let member = self.router[route].next_member();
            if !self.may_read(&member, outgoing.message.topic) {
                continue;
            }
            let options = DeliveryOptions::new(&outgoing.message, [member.wanted]);
            let has_room =
                self.connections.has_droppable_room(member.connection, &self.cx.settings)
                    && self.connections[member.connection].prepare_unaliased(outgoing, &options);
            chosen = Some((Client::from(&member), options));
            if has_room {
                break;
            }
        }
        // If no member had room, `send_droppable` counts the drop.
        if let Some((client, options)) = chosen {
            self.recipient(client).send_droppable(outgoing, &options, gate, false);
        }
    }

    /// Keeps a QoS 0 message until the group has been offered all that was published before it.
    #[cold]
    fn defer(&mut self, route: RouteId, outgoing: &Outgoing<'_>) {
        let (queue, message) = (self.router[route].queue, outgoing.message);
        let Some(&member) = self.readers(route, Some(message.topic)).next() else { return };
        let (connections, settings, router) = (&self.connections, &self.cx.settings, &self.router);
        let Some(group) = self.groups.get_mut(queue) else { return };
        if group.deferred_bytes() >= settings.max_pending_bytes.max(1)
            || connections.pending_bytes() > settings.max_total_pending_bytes / 2
        {
            return self.recipient(Client::from(&member)).drop_for_slowness(message.topic);
        }
        let mut record = Vec::new();
        Record::Message(StoredMessage::plain(message)).encode(&mut record);
        let record = connections.keep_pending(&record);
        group.defer(DeferredMessage { mark: router[route].end, record });
        self.release_deferred(queue);
    }

    /// Sends deferred QoS 0 messages with no stored one ahead, or drops all if no member is online.
    #[inline]
    fn release_deferred(&mut self, queue: QueueId) {
        let Some(group) = self.groups.get(queue).filter(|group| group.has_deferred()) else {
            return;
        };
        let Some(route) = self.router.find(&group.filter) else { return };
        let is_deserted = self.router[route].online().is_empty();
        let reached = match group.returned().next() {
            _ if is_deserted => Offset::MAX,
            Some(_) => return,
            None => group.reader.checkpoint(&self.cx.journal),
        };
        let (mut buffers, now) = (EncodeBuffers::default(), self.cx.clock.now());
        while let Some(group) = self.groups.get_mut(queue)
            && let Some(due) = group.pop_deferred(reached)
        {
            if let Some(Record::Message(stored)) = Record::decode(&due.record.bytes) {
                let outgoing = &mut Outgoing::new(stored.message, &mut buffers, now);
                self.offer_droppable(route, outgoing, Gate::OPEN);
            }
        }
    }

    fn may_read(&self, member: &Subscriber, topic: Topic<'_>) -> bool {
        self.connections[member.connection].rights.may_read(topic)
    }

    /// The online members that may read `topic`, or all online members if no topic is given.
    fn readers<'a>(
        &'a self,
        route: RouteId,
        topic: Option<Topic<'a>>,
    ) -> impl Iterator<Item = &'a Subscriber> {
        let online = self.router[route].online().iter();
        online.filter(move |member| topic.is_none_or(|topic| self.may_read(member, topic)))
    }

    /// Whether any member may read `topic`, be it online, away, or yet to return after a restart.
    fn has_reader(&self, route: RouteId, topic: Topic<'_>) -> bool {
        let (members, queue) = (&self.router.members, self.router[route].queue);
        members.count(queue) < self.router[route].subscription_count()
            || members.any_may_read(queue, topic)
    }

    fn has_larger_member(&self, route: RouteId, topic: Option<Topic<'_>>, bytes: u32) -> bool {
        self.readers(route, topic).any(|member| self.max_packet_bytes(member) > bytes)
    }

    fn max_packet_bytes(&self, member: &Subscriber) -> u32 {
        self.connections[member.connection].negotiated.max_packet_bytes
    }

    fn set_too_small_bytes(&mut self, queue: QueueId, bytes: u32) {
        if let Some(group) = self.groups.get_mut(queue) {
            group.too_small_bytes = bytes;
        }
    }
}
