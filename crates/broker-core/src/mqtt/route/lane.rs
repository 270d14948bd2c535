//! Routing to one of a bridge's lanes, where that differs from routing to any session.

use super::{Publisher, RoutedMessage};
use crate::delivery::Client;
use crate::log::LatestMessage;
use crate::message::DeliveryOptions;
use crate::mqtt::State;
use crate::routing::Subscriber;

impl RoutedMessage<'_> {
    /// Returns whether that is all: the message is not for this lane, or it is in the lane's table
    /// of newest messages, or waits behind that.
    #[inline(never)]
    pub(super) fn offer_to_lane<'s>(
        &mut self,
        state: &mut State,
        client: Client,
        subscribers: impl Iterator<Item = &'s Subscriber> + Clone,
    ) -> bool {
        let (session, message) = (&state.sessions[client.session], self.message);
        let Some(lane) = session.lane.as_ref().filter(|lane| !lane.scopes.is_empty()) else {
            return false;
        };
        let has_come_in = matches!(self.publisher, Publisher::Client(from, _)
            if session.is_same_bridge(&state.sessions[from].client_id));
        if has_come_in || !lane.takes(message.topic) {
            return true;
        }
        let wanted = subscribers.map(|subscriber| subscriber.wanted);
        let may_wait = self.may_wait && wanted.clone().any(|wanted| wanted.waits_at(message.qos));
        let Some(latest) = session.latest().filter(|_| may_wait) else { return false };
        let is_direct =
            latest.room() > 0 && session.reader.is_live() && !session.subscriptions().has_cursor();
        let (offset, session) = (self.store(state), &mut state.sessions[client.session]);
        if is_direct {
            let (source, options) = (self.source(), DeliveryOptions::new(&message, wanted));
            let new = LatestMessage { source, options, bytes: message.len_bytes() };
            session.keep_latest(&mut state.cx, message.topic, new);
        } else {
            let (reader, subscriptions) = session.reader_and_subscriptions();
            reader.leave_in_log(subscriptions, self.queues, offset);
        }
        state.session_reader(client).advance();
        true
    }
}
