//! Which retained messages a subscription may get, and which it must.
//!
//! Each topic is a register with several writers. A write hides another only if it is acknowledged,
//! and was sent after the other had settled.

use mqtt_codec::{QoS, RetainHandling};

use super::message::{Message, Messages};
use super::session::{Change, Session};
use super::{Arrival, Context, MessageId, Moment, Verdict};
use crate::report::Count;

pub(super) fn check_arrival(
    session: &mut Session,
    id: MessageId,
    arrival: &Arrival<'_>,
    messages: &Messages,
    now: Moment,
) -> Verdict {
    let (message, topic) = (&messages[id], &messages[id].content.topic);
    if !message.content.retain {
        return Err(format!("{id} arrives as retained, and was not published so"));
    }
    let explains = |change: &&Change| {
        change.options.is_some_and(|options| options.retain_handling != RetainHandling::Never)
            && message.sent < change.answered
            && message.settled > hidden_before(&messages.retained[topic], messages, change.sent)
    };
    let requests = session.covering(topic).flat_map(|history| &history.0).filter(explains).count();
    let seen = &mut session.retained;
    seen.topics.insert(topic.clone(), now);
    let times = seen.times.entry(id).or_default();
    *times += usize::from(arrival.qos != QoS::AtLeastOnce);

    if requests == 0 {
        Err(format!("{id} arrives as retained, and was not that at any of its SUBSCRIBEs"))
    } else if *times > requests {
        Err(format!("retained {id} arrives more often than it was asked for"))
    } else if !arrival.dup && seen.live.get(topic).is_some_and(|newer| *newer > message.settled) {
        Err(format!("retained {id} arrives after a newer value"))
    } else {
        Ok(())
    }
}

pub(super) fn check_nothing_owed(session: &Session, cx: &mut Context) -> Verdict {
    let client = session.client;
    for (topic, writes) in &cx.messages.retained {
        let values = Vec::from_iter(possible_values(writes, cx.messages));
        let can_arrive =
            |value: &&Message| value.content.padding.is_some() && session.has_room_for(value);
        // With no room for one at QoS 0, the topic may be left with none [MQTT-3.3.1-7].
        let lacked_room = |value: &&Message| {
            value.content.qos == QoS::AtMostOnce && cx.space.was_short_since(value.sent)
        };
        let has_value = values.iter().any(|value| value.is_acknowledged)
            && values.iter().all(can_arrive)
            && !values.iter().any(lacked_room);
        let is_own = values.iter().any(|value| value.is_from(client));
        let lowest = values.iter().map(|value| value.content.qos).min();
        let settled = writes.iter().map(|id| cx.messages[*id].settled).max().unwrap_or_default();
        for history in session.covering(topic).filter(|_| has_value) {
            // A delivery at QoS 0 may have been lost with a link.
            let is_owed = |change: &&Change| {
                let handling = change.options.map(|options| options.retain_handling);
                handling == Some(RetainHandling::Always)
                    && settled < change.sent
                    && change.answered < Moment::MAX
                    && (history.lowest_qos(change.answered, is_own).min(lowest))
                        .is_some_and(|qos| qos > QoS::AtMostOnce || !session.has_resumed)
            };
            let Some(request) = history.0.iter().rfind(is_owed) else { continue };
            cx.report.count(Count::OwedRetained);
            if session.retained.topics.get(topic).is_none_or(|came| *came < request.sent) {
                return Err(format!("{client} never got the retained message of {topic}"));
            }
        }
    }
    Ok(())
}

pub(super) fn most_bytes(messages: &Messages, overhead_bytes: u64) -> u64 {
    let topics = messages.retained.values();
    let largest = topics.filter_map(|writes| {
        possible_values(writes, messages).filter_map(|value| value.content.padding).max()
    });
    largest.map(|padding| padding as u64 + overhead_bytes).sum()
}

/// The writes that may be a topic's current retained value.
fn possible_values<'a>(
    writes: &'a [MessageId],
    messages: &'a Messages,
) -> impl Iterator<Item = &'a Message> {
    let hidden = hidden_before(writes, messages, Moment::MAX);
    writes.iter().map(|id| &messages[*id]).filter(move |write| write.settled > hidden)
}

/// A write that settled before the returned moment was certainly overwritten by `then`.
fn hidden_before(writes: &[MessageId], messages: &Messages, then: Moment) -> Moment {
    let writes = writes.iter().map(|id| &messages[*id]);
    let sure = writes.filter(|write| write.is_acknowledged && write.settled < then);
    sure.map(|write| write.sent).max().unwrap_or(0)
}
