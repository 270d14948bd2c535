//! How a lane that keeps only the [newest messages](super::super::latest) fills and empties its table.

use mqtt_codec::TopicBuf;

use super::SessionReader;
use crate::connection::{EncodeBuffers, Outgoing};
use crate::log::{
    Gate, LatestMessage, LoggedMessage, MAX_PAGE_MESSAGES, Page, Query, SessionChange, Source,
};
use crate::message::DeliveryOptions;
use crate::reader::Need;

impl SessionReader<'_> {
    /// Nothing is sent until the lane has read what was in the log when it was opened, since any of
    /// that may replace a message.
    pub(super) fn next_latest_read(&mut self) -> Option<(Need, Query)> {
        let (session, room) = (self.session(), self.room());
        let opened_at = session.lane.as_ref()?.opened_at;
        let may_send = room == 0 || session.reader.checkpoint(&self.cx.journal) >= opened_at;
        if may_send && let Some(read) = self.sending_read() {
            return Some(read);
        }
        let filling = (room > 0).then(|| self.pull_read(room));
        filling.flatten().or_else(|| self.sending_read())
    }

    fn sending_read(&mut self) -> Option<(Need, Query)> {
        if self.session().inflight.has_resends() {
            return self.resend_read();
        }
        let (room, now) = (self.client_room(), self.cx.clock.now());
        let session = &mut self.sessions[self.client.session];
        let (latest, inflight) = (&mut session.lane.as_mut()?.latest, &session.inflight);
        latest.wake(now, |sequence| inflight.get(sequence).is_some());
        let ready = latest.ready().take(room.min(MAX_PAGE_MESSAGES));
        let ready = Vec::from_iter(ready.map(|(topic, message)| (topic.clone(), message.clone())));
        let locations = ready.iter().filter_map(|(_, message)| message.source.location()).collect();
        (!ready.is_empty()).then_some((Need::Latest(ready), Query::Each(locations)))
    }

    /// Puts a message from the log in the session's table, and returns whether it has one.
    #[inline]
    pub(in super::super) fn keep_latest(
        &mut self,
        logged: LoggedMessage<'_>,
        source: Source,
        options: &DeliveryOptions,
    ) -> bool {
        let session = &mut self.sessions[self.client.session];
        let has_table = session.latest().is_some();
        if has_table {
            let new =
                LatestMessage { source, options: options.clone(), bytes: logged.record_bytes() };
            session.keep_latest(self.cx, logged.stored.message.topic, new);
        }
        has_table
    }

    /// Whether a newer message waits on the topic of one that is to be resent. If so, counts it.
    pub(super) fn is_replaced(&mut self, logged: LoggedMessage<'_>) -> bool {
        let Some(lane) = &mut self.sessions[self.client.session].lane else { return false };
        let is_replaced = lane.latest.min_interval.is_some()
            && lane.latest.get(logged.stored.message.topic.as_str()).is_some();
        lane.latest.replaced += u64::from(is_replaced);
        is_replaced
    }

    pub(super) fn send_latest(
        &mut self,
        buffers: &mut EncodeBuffers,
        ready: Vec<(TopicBuf, LatestMessage)>,
        page: &Page,
    ) {
        let (now, mut expired) = (self.cx.clock.now(), 0);
        for ((topic, message), (_, logged)) in ready.into_iter().zip(page.messages()) {
            let (has_room, session) =
                (self.client_room() > 0, &mut self.sessions[self.client.session]);
            let (Some(lane), Some((queue, _)), true) =
                (&mut session.lane, message.source.location(), has_room)
            else {
                break;
            };
            if lane.latest.get(topic.as_str()).is_none() {
                // It was skipped during the read.
                continue;
            }
            let logged = logged.filter(|logged| {
                let has_expired = logged.stored.message.has_expired(now);
                expired += u64::from(has_expired);
                !has_expired
            });
            let is_current = lane.latest.get(topic.as_str()) == Some(&message);
            if logged.is_some() {
                // One that was replaced during the read goes all the same, or a topic that changes
                // faster than the disk syncs would never be sent.
                lane.latest.replaced = lane.latest.replaced.saturating_sub(u64::from(!is_current));
                lane.latest.rest(topic.clone(), session.inflight.next_sequence(), now);
            }
            if is_current {
                session.change(&mut self.cx.journal, SessionChange::LatestTaken(topic));
            }
            let Some(logged) = logged else {
                self.cx.note_delivered(message.source);
                continue;
            };
            let piece_bytes = self.connections.piece_bytes(&self.cx.settings);
            let outgoing = &mut Outgoing::from_log(logged, queue, piece_bytes, buffers, now);
            self.recipient().send(outgoing, message.options, message.source, Gate::OPEN);
        }
        // In the same batch, so that a crash leaves each message in the table or in flight.
        let session = &mut self.sessions[self.client.session];
        session.record_progress(&mut self.cx.journal);
        if expired > 0 {
            self.cx.report_expired(self.subject(), expired);
        }
    }
}
