//! Handing the past to a shared group that has been rewound, before it goes on with its backlog.

use mqtt_codec::QoS;
use segment_store::{Offset, QueueId};

use super::reader::GroupReader;
use crate::connection::{EncodeBuffers, Outgoing, Stamp};
use crate::event::Subject;
use crate::ids::ReaderId;
use crate::log::{Gate, LoggedMessage, Page, Query, Selection, Topics, readable};
use crate::reader::Need;

impl GroupReader<'_> {
    /// Starts the read of the replay's next `room` messages, or ends the replay if it has none.
    pub(super) fn read_replay(&mut self, queue: QueueId, room: usize) {
        self.report_gap(queue);
        let Some(group) = self.groups.get_mut(queue) else { return };
        let [replay] = group.reader.replays() else { return };
        let (range, topics) = (replay.range.clone(), Topics::of([group.filter.clone()]));
        if range.start >= range.end.min(self.cx.histories.end(Some(&topics))) {
            group.reader.advance_replays(range.end);
            self.groups.note_progress(queue);
            return self.pump(queue);
        }
        let times = replay.since..Selection::ALL_TIMES.end;
        let selection = self.cx.histories.select(Some(topics), times);
        let query =
            Query::Select { selection, range: readable(range, &self.cx.journal), limit: room };
        group.reader.start_read(self.cx.start_read(ReaderId::Group(queue), Need::Replay, query));
    }

    pub(crate) fn handle_replay(
        &mut self,
        buffers: &mut EncodeBuffers,
        queue: QueueId,
        page: &Page,
    ) {
        self.report_gap(queue);
        let route = self.groups.get(queue).and_then(|group| self.router.find(&group.filter));
        let Some(route) = route else { return };
        let (now, mut has_qos2) = (self.cx.clock.now(), false);
        let is_finished = page.messages().all(|(offset, logged)| {
            let Some(group) = self.groups.get(queue) else { return false };
            let is_owed = !group.reader.has_skipped(offset) && !group.is_unsettled(offset);
            let mut history = None;
            if let Some(logged) = logged.filter(|_| is_owed)
                && let Some(keeper) = self.cx.histories.keeper_of(logged.record)
            {
                let logged = logged.for_replay(now);
                let piece_bytes = self.connections.piece_bytes(&self.cx.settings);
                let outgoing = &mut Outgoing::from_log(logged, keeper, piece_bytes, buffers, now);
                outgoing.set_stamp(self.stamp(logged));
                if !self.offer(route, outgoing, (keeper, offset), Gate::OPEN) {
                    return false;
                }
                has_qos2 |= logged.stored.message.qos == QoS::ExactlyOnce;
                self.cx.stats.messages_replayed += 1;
                history = Some((offset, keeper));
            }
            let Some(group) = self.groups.get_mut(queue) else { return false };
            group.reader.detour_mut().replayed.extend(history);
            group.reader.advance_replays(offset.next());
            true
        });
        let Some(group) = self.groups.get_mut(queue) else { return };
        group
            .reader
            .advance_replays(page.scanned_to.filter(|_| is_finished).unwrap_or(Offset::ZERO));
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

    fn report_gap(&mut self, queue: QueueId) {
        let Some(group) = self.groups.get_mut(queue) else { return };
        let topics = Topics::of([group.filter.clone()]);
        if let [replay] = &mut group.reader.detour_mut().replays[..]
            && let Some(left) = self.cx.histories.find_gap(Some(&topics), replay, &self.cx.calendar)
        {
            self.cx.report_history_gap(Subject::named(group.filter.as_str()), left);
        }
    }
}
