//! The session of one of a bridge's lanes.
//!
//! A message takes the first lane that matches. So a lane's subscriptions are narrowed, as an ACL
//! would narrow them, to leave out the topics of the lanes before it. When the lanes change, the old
//! feeds are closed and new ones opened at one offset, and each message is in exactly one lane.

use mqtt_codec::{FilterBuf, Topic, TopicBuf};
use segment_store::{Offset, QueueId};

use super::Session;
use super::latest::Latest;
use crate::access::{BRIDGE_PREFIX, Scope};
use crate::context::Context;
use crate::log::{Journal, LatestMessage, SessionChange};
use crate::routing::Router;
use crate::subscription::{Feed, FeedView, Subscription};

#[derive(Debug, Default)]
pub(crate) struct Lane {
    /// The topics that it takes. They are unknown after a start, until its bridge has said.
    pub(crate) scopes: Vec<Scope>,
    /// Whether its bridge has other lanes, none of which may send back what this one brings in.
    pub(crate) has_siblings: bool,
    /// The end of the log when its bridge last connected to it.
    pub(crate) opened_at: Offset,
    pub(crate) latest: Latest,
}

impl Lane {
    pub(crate) fn takes(&self, topic: Topic<'_>) -> bool {
        let matches = |filter: &FilterBuf| filter.as_filter().matches(topic);
        self.scopes.iter().any(|scope| matches(&scope.filter) && !scope.except.iter().any(matches))
    }

    /// Whether a more urgent lane takes `topic`.
    pub(crate) fn cedes(&self, topic: Topic<'_>) -> bool {
        let mut except = self.scopes.iter().flat_map(|scope| &scope.except);
        except.any(|filter| filter.as_filter().matches(topic))
    }
}

impl Session {
    /// The lane's table of newest messages, if its messages go through that or wait behind it.
    #[inline]
    pub(crate) fn latest(&self) -> Option<&Latest> {
        self.lane.as_ref().map(|lane| &lane.latest).filter(|latest| latest.is_in_use())
    }

    /// Puts a message in the table of newest messages, in place of an older one on its topic.
    pub(crate) fn keep_latest(&mut self, cx: &mut Context, topic: Topic<'_>, new: LatestMessage) {
        let (Some(lane), Some((_, offset))) = (&mut self.lane, new.source.location()) else {
            return;
        };
        // Replayed dead letters share one topic, and none replaces another.
        let key: TopicBuf = match topic.as_str().starts_with(BRIDGE_PREFIX) {
            true => {
                format!("{}/{}", topic.as_str(), offset.get()).parse().expect("it has no wildcard")
            }
            false => topic.to_buf(),
        };
        if let Some(old) = lane.latest.get(key.as_str())
            && let Some((_, old_offset)) = old.source.location()
        {
            // After a crash the lane may read a stretch of the log again.
            if old_offset >= offset {
                return;
            }
            cx.note_released_bytes(old_offset, old.bytes as u64);
            lane.latest.replaced += 1;
        }
        self.change(&mut cx.journal, SessionChange::Latest(key, new));
    }

    /// Takes the message at `offset` out of the table of newest messages, if it is there.
    pub(crate) fn drop_latest(&mut self, journal: &mut Journal, offset: Offset) -> bool {
        let is_it =
            |message: &LatestMessage| message.source.location().is_some_and(|(_, at)| at == offset);
        let found =
            self.latest().and_then(|latest| latest.iter().find(|(_, message)| is_it(message)));
        let topic = found.map(|(topic, _)| topic.clone());
        topic.map(|topic| self.change(journal, SessionChange::LatestTaken(topic))).is_some()
    }

    /// From now on the subscription to `queue` takes the topics of `scope`, or with `None` no more
    /// messages. What waits for it stays. Returns whether it has anything left to read.
    pub(crate) fn set_scope(
        &mut self,
        queue: QueueId,
        scope: Option<&Scope>,
        router: &mut Router,
        journal: &mut Journal,
    ) -> bool {
        let Some(old) = self.subscriptions.get(queue).cloned() else { return false };
        let (now, checkpoint) = (journal.next_offset(), self.reader.checkpoint(journal));
        let current = self.subscriptions.narrowing(queue).map(Vec::from);
        let whole = vec![Feed::new(&old.filter, None, Offset::ZERO)];
        let mut feeds = current.clone().unwrap_or(whole);
        for feed in &mut feeds {
            // An earlier release closed a subscription by ending its own span.
            feed.span.end = feed.span.end.min(old.span.end);
            if !scope.is_some_and(|scope| has_topics_of(feed, scope)) {
                feed.span.end = feed.span.end.min(now);
            }
        }
        feeds.retain(|feed| {
            feed.is_open() || router.backlog(&FeedView::of(&old, feed), checkpoint).is_some()
        });
        if let Some(scope) = scope.filter(|_| !feeds.iter().any(Feed::is_open)) {
            feeds.push(new_feed(scope, &feeds, now));
        }
        let has_feeds = !feeds.is_empty();
        let is_whole = matches!(&feeds[..], [only] if only.scope.is_none() && only.span == (Offset::ZERO..Offset::MAX));
        let feeds = (!is_whole).then_some(feeds);
        if feeds != current {
            router.add_subscription(&old, feeds.as_deref(), true, Offset::ZERO);
            router.remove_subscription(&old, current.as_deref(), true);
            self.change(journal, SessionChange::Narrowed(queue, feeds));
        }
        if old.span.end != Offset::MAX {
            let new = Subscription { span: old.span.start..Offset::MAX, ..old.clone() };
            self.change(journal, SessionChange::Subscribed(new));
        }
        has_feeds || old.retained.is_some()
    }
}

fn has_topics_of(feed: &Feed, scope: &Scope) -> bool {
    let except = feed.scope.iter().flat_map(|own| &own.except);
    except.filter(|filter| !filter.as_str().starts_with(BRIDGE_PREFIX)).eq(&scope.except)
}

/// A feed for `scope`, whose queue none of the `closed` feeds has. Opening a closed feed again
/// would give the lane the messages that another took meanwhile.
fn new_feed(scope: &Scope, closed: &[Feed], now: Offset) -> Feed {
    let narrowed = (!scope.except.is_empty()).then(|| scope.clone());
    let feed = Feed::new(&scope.filter, narrowed, now);
    if closed.iter().all(|old| old.queue != feed.queue) {
        return feed;
    }
    // No message has this topic, so all that it changes is the queue's id.
    let mut scope = scope.clone();
    scope.except.push(format!("{BRIDGE_PREFIX}/{}", now.get()).parse().expect("it is a filter"));
    Feed::new(&scope.filter.clone(), Some(scope), now)
}
