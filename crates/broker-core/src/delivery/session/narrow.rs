//! Narrowing subscriptions to what their clients may read, so that nothing else is stored for them.

use segment_store::{Offset, QueueId};

use super::Session;
use crate::access::{Owner, Rights, Rules, Scope};
use crate::ids::SessionId;
use crate::log::{Journal, SessionChange};
use crate::routing::Router;
use crate::subscription::{Feed, FeedView, Subscription};

impl Session {
    /// Updates the session's subscriptions, and its rights in its shared groups, to follow `rules`.
    pub(crate) fn apply_rules(
        &mut self,
        id: SessionId,
        rules: &Rules,
        router: &mut Router,
        journal: &mut Journal,
    ) {
        let rights = || rules.rights(&self.owner, &self.client_id);
        self.subscriptions.groups().for_each(|group| router.members.join(group, id, rights()));
        let queues = match rules.authorizer {
            Some(_) => Vec::from_iter(self.subscriptions.iter().map(|(queue, _)| queue)),
            None => Vec::from_iter(self.subscriptions.narrowed().map(|(queue, _)| queue)),
        };
        if !queues.is_empty() {
            self.narrow(&queues, &rights(), router, journal);
        }
    }

    /// Narrows or widens the subscriptions to `queues`, to store just what `rights` allow.
    pub(crate) fn narrow(
        &mut self,
        queues: &[QueueId],
        rights: &Rights,
        router: &mut Router,
        journal: &mut Journal,
    ) {
        // A bridge's lanes are narrowed by each other, not by rights.
        if self.owner == Owner::Bridge {
            return;
        }
        let changes = Vec::from_iter(
            queues.iter().filter_map(|queue| plan(self, *queue, rights, router, journal)),
        );
        if changes.is_empty() {
            return;
        }
        // Record progress first, or replay would apply the new feeds to delivered messages.
        self.record_progress(journal);
        let is_persistent = self.is_persistent();
        for (queue, feeds) in changes {
            let subscription = self.subscriptions.get(queue).expect("it was there for the plan");
            let is_shut = |feeds: Option<&[Feed]>| {
                feeds.is_some_and(|feeds| !feeds.iter().any(Feed::is_open))
            };
            let old = self.subscriptions.narrowing(queue);
            if is_persistent && is_shut(feeds.as_deref()) && !is_shut(old) {
                let (client_id, filter) = (&self.client_id, subscription.filter.as_str());
                tracing::warn!(
                    ?client_id,
                    ?filter,
                    "the ACL lets a session read nothing of its filter, so nothing is kept for it"
                );
            }
            router.add_subscription(subscription, feeds.as_deref(), is_persistent, Offset::ZERO);
            router.remove_subscription(subscription, old, is_persistent);
            self.change(journal, SessionChange::Narrowed(queue, feeds));
        }
    }
}

/// The feeds that the subscription to `queue` should have, or `None` if it has them already.
fn plan(
    session: &Session,
    queue: QueueId,
    rights: &Rights,
    router: &Router,
    journal: &Journal,
) -> Option<(QueueId, Option<Vec<Feed>>)> {
    let subscription =
        session.subscriptions().get(queue).filter(|subscription| !subscription.is_shared())?;
    // A subscription that reads nothing from the log needs no narrowing.
    let scopes = subscription.is_paced().then(|| rights.narrow(&subscription.filter)).flatten();
    let current = session.subscriptions().narrowing(queue);
    if scopes.is_none() && current.is_none() && !subscription.is_replay() {
        return None;
    }
    let (now, checkpoint) = (journal.next_offset(), session.reader.checkpoint(journal));
    let mut feeds = open_feeds(subscription, scopes, now);
    let open_count = feeds.len();
    let whole = [Feed::new(&subscription.filter, None, Offset::ZERO)];
    for old in current.unwrap_or(&whole) {
        let has_backlog = router.backlog(&FeedView::of(subscription, old), checkpoint).is_some();
        let same = feeds[..open_count].binary_search_by(|feed| feed.scope.cmp(&old.scope));
        match same.ok().filter(|index| feeds[*index].queue == old.queue) {
            Some(index) if old.is_open() || has_backlog => feeds[index].span.start = old.span.start,
            None if has_backlog => {
                feeds.push(Feed { span: old.span.start..old.span.end.min(now), ..old.clone() });
            }
            _ => {}
        }
    }
    let is_whole = matches!(&feeds[..], [only] if only.scope.is_none() && only.is_open());
    let feeds = (!is_whole).then_some(feeds);
    (feeds.as_deref() != current).then_some((queue, feeds))
}

/// A feed for each of `scopes`, in order, or without scopes one feed for the whole filter.
fn open_feeds(subscription: &Subscription, scopes: Option<Vec<Scope>>, start: Offset) -> Vec<Feed> {
    let open = if subscription.is_replay() { Feed::for_replay } else { Feed::new };
    let Some(scopes) = scopes else { return vec![open(&subscription.filter, None, start)] };
    scopes.into_iter().map(|scope| open(&subscription.filter, Some(scope), start)).collect()
}
