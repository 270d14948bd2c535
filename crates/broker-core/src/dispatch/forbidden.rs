//! Replaying the MQTT 3 publishes that an ACL forbade.

use super::queues::QueueError;
use crate::access::Owner;
use crate::delivery::LettersPage;
use crate::log::{ForbiddenChange, ForbiddenLetter, Record, StoredLetter};
use crate::message::Message;
use crate::mqtt::{self, Publisher, Scratch, State};

/// Publishes the letters of `page` that the ACL now allows, and removes them from the list. The
/// others stay. Returns how many were published.
pub(super) fn replay(
    state: &mut State,
    scratch: &mut Scratch,
    page: &LettersPage,
) -> Result<usize, QueueError> {
    let mut count = 0;
    for raw in page.page.records() {
        let offset = raw.offset();
        let Some(Record::Forbidden(ForbiddenChange::Letter(forbidden))) =
            Record::decode(raw.body())
        else {
            continue;
        };
        let ForbiddenLetter { letter: StoredLetter { topic, payload, .. }, sender, qos, retain } =
            forbidden;
        let owner = sender.named_user().map_or(Owner::Anybody, |user| Owner::User(user.into()));
        if !state.dispatching.forbidden.has(offset)
            || !state.rules.rights(&owner, sender.client_id).may_publish(topic)
        {
            continue;
        }
        // A replay must not undo a later change to the topic's retained message.
        let changed_at = state.retained.last_change(topic);
        let replayed = state.dispatching.forbidden.replayed_as_retained.get(topic.as_str());
        let published_at = match replayed {
            Some(&(replayed, letter)) if replayed == changed_at => letter,
            _ => changed_at,
        };
        let retain = retain && published_at < offset;
        let message = Message { qos, retain, ..Message::plain(topic, payload) };
        if mqtt::route(state, &mut scratch.route, message, Publisher::Replay(sender)).is_err() {
            return if count > 0 { Ok(count) } else { Err(QueueError::Full) };
        }
        let State { cx, dispatching, retained, .. } = state;
        if retain {
            let replayed = retained.last_change(topic);
            dispatching.forbidden.replayed_as_retained.insert(topic.to_buf(), (replayed, offset));
        }
        count += dispatching.forbidden.remove(&mut cx.journal, [offset].into_iter());
        cx.note_released(offset);
    }
    Ok(count)
}
