//! The most recent events, which are kept in memory whether or not anything subscribes to them.

use super::{Admin, Listing, MAX_ITEMS};
use crate::event::ClientEvent;

impl Admin<'_> {
    /// Of the broker's last 4,096 events, those of `client_id` or else all, newest first. `from` is
    /// the previous page's `next`.
    pub fn events(
        &self,
        client_id: Option<&str>,
        from: Option<u64>,
        limit: usize,
    ) -> Listing<ClientEvent, u64> {
        let mut events = self.state.cx.events.recent().filter(|(number, event)| {
            from.is_none_or(|from| *number <= from)
                && client_id.is_none_or(|id| *event.subject.client_id == *id)
        });
        let page = events.by_ref().take(limit.clamp(1, MAX_ITEMS));
        let items = page.map(|(_, event)| event.clone()).collect();
        Listing { items, next: events.next().map(|(number, _)| number) }
    }
}
