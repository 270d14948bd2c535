//! Handing the past to a shared group that has been rewound.

use mqtt_codec::QoS;
use segment_store::{Offset, QueueId};

use super::reader::GroupReader;
use crate::connection::{EncodeBuffers, Outgoing, Stamp};
use crate::event::Subject;
use crate::ids::ReaderId;
use crate::log::{Gate, LoggedMessage, Page, Query, Selection, Topics, readable};
use crate::reader::Need;
use crate::routing::RouteId;

impl GroupReader<'_> {
    /// Starts the read of the replay's next `room` messages, or ends the replay if it has none.
    pub(super) fn read_replay(&mut self, queue: QueueId, room: usize) {
        self.report_gap(queue);
        let Some(group) = self.groups.get_mut(queue) else { return };
        let [replay] = group.reader.replays() else { return };
        let (range, topics) = (replay.range.clone(), Topics::of([group.filter.clone()]));
        let (journal, histories) = (&self.cx.journal, &self.cx.histories);
        let (checkpoint, end) = (group.reader.checkpoint(journal), group.reader.replay_barrier());
        let (need, query) = if group.reader.rewind_at_checkpoint().is_some() {
            let selection = histories.select_with(Some(topics), vec![queue]);
            (
                Need::Backlog,
                Query::Select { selection, range: readable(range, journal), limit: room },
            )
        } else if group.reader.rewind_ahead().is_some() {
            (Need::Backlog, Query::scan(vec![queue], checkpoint..range.start, room, journal))
        } else if range.start < end.min(histories.end(Some(&topics))) {
            let selection = histories.select(Some(topics), replay.since..Selection::ALL_TIMES.end);
            let range = readable(range.start..end, journal);
            (Need::Replay, Query::Select { selection, range, limit: room })
        } else {
            group.reader.advance_replays(end);
            self.groups.note_progress(queue);
            return self.pump(queue);
        };
        group.reader.start_read(self.cx.start_read(ReaderId::Group(queue), need, query));
    }

    /// Hands out a page of the past from below the checkpoint.
    pub(crate) fn handle_replay(
        &mut self,
        buffers: &mut EncodeBuffers,
        queue: QueueId,
        page: &Page,
    ) {
        self.report_gap(queue);
        let route = self.groups.get(queue).and_then(|group| self.router.find(&group.filter));
        let Some(route) = route else { return };
        let mut has_qos2 = false;
        let is_finished = page.messages().all(|(offset, logged)| {
            if let Some(logged) = logged
                && let Some(keeper) = self.keeper_for_rewind(queue, logged)
                && !self.offer_past(buffers, route, logged, keeper, &mut has_qos2)
            {
                return false;
            }
            let Some(group) = self.groups.get_mut(queue) else { return false };
            group.reader.advance_replays(offset.next());
            true
        });
        let Some(group) = self.groups.get_mut(queue) else { return };
        group
            .reader
            .advance_replays(page.scanned_to.filter(|_| is_finished).unwrap_or(Offset::ZERO));
        self.record_replayed(queue, has_qos2);
    }

    /// The history that still keeps the message, if the rewind has yet to offer it.
    pub(super) fn keeper_for_rewind(
        &self,
        queue: QueueId,
        LoggedMessage { record, stored, .. }: LoggedMessage<'_>,
    ) -> Option<QueueId> {
        let (group, offset) = (self.groups.get(queue)?, record.offset());
        let is_owed = group.reader.replays().first()?.awaits(offset, stored.time)
            && !group.reader.has_skipped(offset)
            && !group.is_unsettled(offset)
            && group.filter.as_filter().matches(stored.message.topic);
        self.cx.histories.keeper_of(record).filter(|_| is_owed)
    }

    /// Offers a message of the history `keeper`. Returns false if it has to wait for a member.
    pub(super) fn offer_past(
        &mut self,
        buffers: &mut EncodeBuffers,
        route: RouteId,
        logged: LoggedMessage<'_>,
        keeper: QueueId,
        has_qos2: &mut bool,
    ) -> bool {
        let (now, offset) = (self.cx.clock.now(), logged.record.offset());
        let (logged, piece_bytes) =
            (logged.for_replay(now), self.connections.piece_bytes(&self.cx.settings));
        let outgoing = &mut Outgoing::from_log(logged, keeper, piece_bytes, buffers, now);
        outgoing.set_stamp(self.stamp(logged));
        if !self.offer(route, outgoing, (keeper, offset), Gate::OPEN) {
            return false;
        }
        *has_qos2 |= logged.stored.message.qos == QoS::ExactlyOnce;
        self.cx.stats.messages_replayed += 1;
        if let Some(group) = self.groups.get_mut(self.router[route].queue) {
            group.reader.detour_mut().replayed.insert(offset, keeper);
        }
        true
    }

    pub(super) fn record_replayed(&mut self, queue: QueueId, has_qos2: bool) {
        let Some(group) = self.groups.get_mut(queue) else { return };
        group.forget_settled_replays();
        // A QoS 2 message that a member now has must not be offered again after a crash.
        if has_qos2 {
            group.record(&mut self.cx.journal);
        }
        self.groups.note_progress(queue);
    }

    pub(super) fn stamp(&self, logged: LoggedMessage<'_>) -> Option<Stamp> {
        let time = self.cx.calendar.date_of(logged.stored.time?);
        Some(Stamp { offset: logged.record.offset(), time, follows_gap: false })
    }

    pub(super) fn report_gap(&mut self, queue: QueueId) {
        let Some(group) = self.groups.get_mut(queue) else { return };
        let topics = Topics::of([group.filter.clone()]);
        if let [replay] = &mut group.reader.detour_mut().replays[..]
            && let Some(left) = self.cx.histories.find_gap(Some(&topics), replay, &self.cx.calendar)
        {
            self.cx.report_history_gap(Subject::named(group.filter.as_str()), left);
        }
    }
}
