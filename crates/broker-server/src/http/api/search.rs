//! Searching a list by name. A search looks at every item, so it can sort and count its matches.

use std::collections::BinaryHeap;

use mqtt_codec::{Filter, FilterBuf, Topic};

use super::page::Limit;
use crate::http::reply::Refusal;

/// What somebody has typed into a search box.
pub(super) struct Search {
    text: String,
    lowercase: String,
    /// The text as a topic filter, if it is one and has a wildcard.
    filter: Option<FilterBuf>,
}

/// How well a name matches. The best sorts first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    Exact,
    Start,
    Part,
    /// It is not the name that matches, but something that belongs to it.
    Related,
}

impl Search {
    pub(super) fn new(text: String) -> Self {
        let filter = text.parse().ok().filter(|_| text.contains(['+', '#']));
        Self { lowercase: text.to_lowercase(), filter, text }
    }

    pub(super) fn text(&self) -> &str {
        &self.text
    }

    pub(super) fn filter(&self) -> Option<Filter<'_>> {
        self.filter.as_ref().map(FilterBuf::as_filter)
    }

    /// A name matches if it contains the text in any case, or if the text is a filter for it.
    pub(super) fn rank(&self, name: &str) -> Option<Rank> {
        if name == self.text {
            return Some(Rank::Exact);
        }
        if name.starts_with(&self.text) {
            return Some(Rank::Start);
        }
        let is_filtered = |filter: Filter<'_>| Topic::new(name).is_ok_and(|it| filter.matches(it));
        match name.to_lowercase().find(&self.lowercase) {
            Some(0) => Some(Rank::Start),
            Some(_) => Some(Rank::Part),
            None => self.filter().is_some_and(is_filtered).then_some(Rank::Part),
        }
    }
}

/// Counts the matches of a search, and keeps only as many as it takes to reach one page of them.
pub(super) struct Ranking<Name> {
    best: BinaryHeap<(Rank, Name)>,
    from: usize,
    end: usize,
    total: usize,
}

/// One page of the matches, by rank and then by name.
pub(super) struct Ranked<Name> {
    pub(super) names: Vec<Name>,
    from: usize,
    pub(super) total: usize,
}

impl<Name: Ord> Ranking<Name> {
    /// For the page that starts after `from` matches.
    pub(super) fn new(from: u64, limit: Limit) -> Self {
        let from = usize::try_from(from).unwrap_or(usize::MAX);
        Self { best: BinaryHeap::new(), from, end: from.saturating_add(limit.get()), total: 0 }
    }

    pub(super) fn add(&mut self, rank: Rank, name: Name) {
        self.total += 1;
        self.best.push((rank, name));
        if self.best.len() > self.end {
            self.best.pop();
        }
    }

    pub(super) fn finish(self) -> Ranked<Name> {
        let page = self.best.into_sorted_vec().into_iter().skip(self.from);
        Ranked { names: page.map(|(_, name)| name).collect(), from: self.from, total: self.total }
    }
}

impl<Name> Ranked<Name> {
    /// The next page's `from`, if this page ends after `taken` of `names`.
    pub(super) fn next_after(&self, taken: usize) -> Option<String> {
        let next = self.from.saturating_add(taken);
        (next < self.total).then(|| next.to_string())
    }
}

/// The search in a query, if it has one. `is_narrowed` says that the query selects in another way.
pub(super) fn from_query(
    search: Option<String>,
    is_narrowed: bool,
) -> Result<Option<Search>, Refusal> {
    if search.is_some() && is_narrowed {
        return Err(Refusal::bad_request("a search cannot be combined with a prefix or an id"));
    }
    Ok(search.map(Search::new))
}
