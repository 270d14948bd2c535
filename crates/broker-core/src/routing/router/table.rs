//! All routes, by their filters.

use std::hash::BuildHasher;
use std::hint::black_box;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use slab::Slab;

use super::{Route, RouteId};

/// About as many routes as fit in one CPU core's cache.
const CACHED_ROUTES: usize = 8192;

#[derive(Debug, Default)]
pub(super) struct Routes {
    pub(super) slots: Slab<Route>,
    /// Holds only ids, so that the table for a million routes still fits in a cache.
    ids: HashTable<RouteId>,
    hasher: RandomState,
    hashes: Vec<u64>,
    likely: Vec<RouteId>,
}

impl Routes {
    #[inline]
    pub(super) fn hash(&self, name: &str) -> u64 {
        self.hasher.hash_one(name)
    }

    #[inline]
    pub(super) fn find(&self, filter: &str) -> Option<RouteId> {
        self.find_hashed(self.hash(filter), filter)
    }

    #[inline]
    pub(super) fn find_hashed(&self, hash: u64, filter: &str) -> Option<RouteId> {
        let is_it = |id: &RouteId| self.slots[id.0 as usize].filter.as_str() == filter;
        self.ids.find(hash, is_it).copied()
    }

    /// Adds a route, whose filter must not have one yet.
    pub(super) fn insert(&mut self, route: Route) -> RouteId {
        let id = self.insert_unlisted(route);
        let hash = |id: &RouteId| self.hasher.hash_one(self.slots[id.0 as usize].filter.as_str());
        self.ids.insert_unique(hash(&id), id, hash);
        id
    }

    /// Adds a route that [`Self::find`] does not find.
    pub(super) fn insert_unlisted(&mut self, route: Route) -> RouteId {
        RouteId(self.slots.insert(route).try_into().expect("fewer than 2^32 filters"))
    }

    pub(super) fn remove(&mut self, id: RouteId) {
        let hash = self.hasher.hash_one(self.slots.remove(id.0 as usize).filter.as_str());
        if let Ok(entry) = self.ids.find_entry(hash, |other| *other == id) {
            entry.remove();
        }
    }

    /// Brings into the cache what finding each of `filters` will touch.
    ///
    /// In a large table a look-up misses the cache three times in a row: for the id, the route and
    /// its text. Taking each step for all filters before the next makes those misses overlap.
    #[inline]
    pub(super) fn prefetch<'a>(&mut self, filters: impl Iterator<Item = &'a str>) {
        if self.slots.len() <= CACHED_ROUTES {
            return;
        }
        self.hashes.extend(filters.map(|filter| self.hasher.hash_one(filter)));
        let ids = self.hashes.drain(..).filter_map(|hash| self.ids.iter_hash(hash).next());
        self.likely.extend(ids);
        let routes = self.likely.iter().map(|id| &self.slots[id.0 as usize]);
        for route in routes.clone() {
            black_box((route.filter.as_str().len(), route.online().len(), route.is_shared));
        }
        for text in routes.map(|route| route.filter.as_str().as_bytes()) {
            black_box((text.first().copied(), text.last().copied()));
        }
        self.likely.clear();
    }
}
