//! Routes for scopes: the parts of a filter that a subscriber's ACL lets it read.
//!
//! These routes are in the trie like any other, but are looked up by queue instead of by filter.

use mqtt_codec::{FilterBuf, Topic};
use segment_store::Offset;

use super::{Route, RouteId, Router};
use crate::subscription::{Feed, Keeps, scope_memory_bytes};

#[derive(Debug)]
pub(super) struct ScopeRoute {
    pub(super) id: RouteId,
    except: Box<[FilterBuf]>,
}

impl Router {
    /// Whether a route whose filter matches `topic` belongs to a scope that excludes the topic.
    #[inline]
    pub(super) fn is_excepted(&self, id: RouteId, topic: Topic<'_>) -> bool {
        let matches = |filter: &FilterBuf| filter.as_filter().matches(topic);
        self[id].has_exceptions && self.scopes[&self[id].queue].except.iter().any(matches)
    }

    pub(super) fn add_feed(&mut self, filter: &FilterBuf, feed: &Feed, keeps: Keeps, end: Offset) {
        let Some(scope) = &feed.scope else { return };
        let Self { scopes, routes, patterns, .. } = self;
        let scope_route = scopes.entry(feed.queue).or_insert_with(|| {
            let has_exceptions = !scope.except.is_empty();
            let is_for_replay = feed.is_for_replay(filter);
            let route = Route {
                end,
                has_exceptions,
                is_for_replay,
                ..Route::new(&scope.filter, feed.queue)
            };
            let id = routes.insert_unlisted(route);
            patterns.insert(scope.filter.as_filter(), id);
            ScopeRoute { id, except: scope.except.as_slice().into() }
        });
        let id = scope_route.id;
        self.memory_bytes += scope_memory_bytes(scope);
        self[id].count_in(keeps_in(feed, keeps));
    }

    pub(super) fn remove_feed(&mut self, feed: &Feed, keeps: Keeps) {
        let (Some(scope), Some(scope_route)) = (&feed.scope, self.scopes.get(&feed.queue)) else {
            return;
        };
        let id = scope_route.id;
        self.memory_bytes -= scope_memory_bytes(scope);
        if self[id].count_out(keeps_in(feed, keeps)) {
            self.scopes.remove(&feed.queue);
            self.patterns.remove(scope.filter.as_filter(), id);
            self.routes.remove(id);
        }
    }
}

/// Which messages a subscription with these `feeds` needs stored in its filter's queue.
pub(super) fn keeps_in_own_queue(feeds: Option<&[Feed]>, keeps: Keeps) -> Keeps {
    let Some(feeds) = feeds else { return keeps };
    let unscoped = feeds.iter().find(|feed| feed.scope.is_none());
    unscoped.map_or(Keeps::Nothing, |feed| keeps_in(feed, keeps))
}

fn keeps_in(feed: &Feed, keeps: Keeps) -> Keeps {
    if feed.is_open() { keeps } else { Keeps::Nothing }
}
