//! Shared subscriptions: each message goes to some member, and at QoS 2 to one member once.

use std::collections::BTreeMap;

use mqtt_codec::QoS;

use super::message::Messages;
use super::session::Session;
use super::{Context, MessageId, Moment, Verdict, covers};
use crate::plan::GROUPS;
use crate::report::Count;

#[derive(Debug, Default)]
pub(super) struct Groups(BTreeMap<&'static str, Group>);

#[derive(Debug, Default)]
struct Group {
    first_request: Moment,
    /// When the session of a QoS 2 member last ended. The QoS 2 messages that it held are lost with
    /// it [MQTT5-4.8.2-5].
    last_loss: Moment,
    /// The messages that have arrived, and whether each did so at QoS 2.
    arrived: BTreeMap<MessageId, bool>,
}

impl Groups {
    pub(super) fn note_request(&mut self, filter: &'static str, now: Moment) {
        if GROUPS.contains(&filter) {
            self.0.entry(filter).or_insert(Group { first_request: now, ..Group::default() });
        }
    }

    pub(super) fn end_session(&mut self, session: &Session, now: Moment) {
        for (filter, group) in &mut self.0 {
            let mut states =
                session.history(filter).into_iter().flat_map(|history| history.states(0, now));
            if states.any(|state| state.is_some_and(|options| options.qos == QoS::ExactlyOnce)) {
                group.last_loss = now;
            }
        }
    }

    pub(super) fn check_arrival(
        &mut self,
        filter: &'static str,
        member: &Session,
        id: MessageId,
        qos: QoS,
        messages: &Messages,
    ) -> Verdict {
        let (message, group) = (&messages[id], self.0.entry(filter).or_default());
        let history = member.history(filter).into_iter();
        let states =
            history.flat_map(|history| history.states(message.sent, Moment::MAX)).flatten();
        let was_exact = group.arrived.entry(id).or_default();
        if states.map(|options| options.qos).max() < Some(qos)
            || !covers(filter, &message.content.topic)
        {
            Err(format!("{id} arrives through {filter}, which it did not ask for"))
        } else if message.settled < group.first_request {
            Err(format!("{id} arrives through {filter}, and is older than the group"))
        } else if qos == QoS::ExactlyOnce && std::mem::replace(was_exact, true) {
            Err(format!("{id} arrives twice at QoS 2 through {filter}"))
        } else {
            Ok(())
        }
    }

    /// A group lasts as long as any member, so only the remaining members' messages are checked.
    pub(super) fn check_nothing_owed(&self, sessions: &[&Session], cx: &mut Context) -> Verdict {
        for (filter, group) in &self.0 {
            for (id, message) in cx.messages.promised(cx.report.now_ms) {
                let mut members = sessions.iter().filter_map(|session| session.history(filter));
                if covers(filter, &message.content.topic)
                    && members.any(|member| member.lowest_qos(message.sent, false).is_some())
                    && (message.content.qos < QoS::ExactlyOnce || message.sent > group.last_loss)
                {
                    cx.report.count(Count::OwedToGroups);
                    if group.arrived.contains_key(&id) {
                        continue;
                    } else if !cx.space.may_have_evicted(message) {
                        return Err(format!("no member of {filter} ever got {id}"));
                    }
                    cx.report.count(Count::CutMessages);
                }
            }
        }
        Ok(())
    }
}
