//! Finds the dispatchers that match a topic, without trying each one.
//!
//! MQTT filters are kept in a trie. An Ant-style pattern may start with a wildcard, so it is
//! indexed by a run of its literal text instead, and tried only on topics that contain that text.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use itertools::Itertools;
use mqtt_codec::{Filter, FilterBuf, Topic};
use smallvec::SmallVec;

use super::trie::Trie;
use crate::event::may_match_events;
use crate::ids::DispatcherId;
use crate::log::Definition;
use crate::pattern::Pattern;

/// The most literal text that is searched for with a DFA, which is fastest but takes up to 1 KiB a byte.
const MAX_DFA_BYTES: usize = 8 << 10;

#[derive(Debug, Default)]
pub(crate) struct DispatcherIndex {
    filters: Trie<DispatcherId>,
    patterns: BTreeMap<Pattern, Vec<DispatcherId>>,
    /// The index of `patterns`, built when it is first needed after a change.
    search: Option<PatternSearch>,
    /// The dispatchers that may match events.
    of_events: Vec<DispatcherId>,
}

#[derive(Debug)]
struct PatternSearch {
    literals: AhoCorasick,
    /// For each of `literals`, the patterns that are indexed by it.
    candidates: Vec<Vec<Pattern>>,
    /// Patterns with no literal text, such as `**`, which are tried on every topic.
    only_wildcards: Vec<Pattern>,
}

impl DispatcherIndex {
    pub(crate) fn insert(&mut self, dispatcher: &Definition) {
        for filter in &dispatcher.filters {
            self.filters.insert(unshared(filter), dispatcher.id);
        }
        for pattern in &dispatcher.patterns {
            self.patterns.entry(pattern.clone()).or_default().push(dispatcher.id);
        }
        if dispatcher.filters.iter().any(may_match_events)
            || dispatcher.patterns.iter().any(Pattern::may_match_events)
        {
            self.of_events.push(dispatcher.id);
        }
        self.search = None;
    }

    pub(crate) fn remove(&mut self, dispatcher: &Definition) {
        for filter in &dispatcher.filters {
            self.filters.remove(unshared(filter), dispatcher.id);
        }
        self.patterns.retain(|_, ids| {
            ids.retain(|id| *id != dispatcher.id);
            !ids.is_empty()
        });
        self.of_events.retain(|id| *id != dispatcher.id);
        self.search = None;
    }

    pub(crate) fn may_want_events(&self) -> bool {
        !self.of_events.is_empty()
    }

    /// Replaces `matching` with the dispatchers that match `topic`, oldest first.
    #[inline]
    pub(crate) fn collect(&mut self, topic: Topic<'_>, matching: &mut Vec<DispatcherId>) {
        matching.clear();
        self.filters.collect(topic, matching);
        if !self.patterns.is_empty() {
            self.collect_by_pattern(topic.as_str(), matching);
        }
        if matching.len() > 1 {
            matching.sort_unstable();
            matching.dedup();
        }
    }

    #[inline(never)]
    fn collect_by_pattern(&mut self, topic: &str, matching: &mut Vec<DispatcherId>) {
        let search = self.search.get_or_insert_with(|| PatternSearch::new(&self.patterns));
        if search.only_wildcards.is_empty() && !search.literals.is_match(topic) {
            return;
        }
        let patterns = search.candidates(topic).filter(|pattern| pattern.matches(topic));
        matching.extend(patterns.flat_map(|pattern| &self.patterns[pattern]));
    }
}

impl PatternSearch {
    /// Each pattern is indexed by the literal that the fewest others have.
    fn new(patterns: &BTreeMap<Pattern, Vec<DispatcherId>>) -> Self {
        let uses = patterns.keys().flat_map(Pattern::literals).counts();
        let (mut by_literal, mut only_wildcards) =
            (BTreeMap::<&str, Vec<Pattern>>::new(), Vec::new());
        for pattern in patterns.keys() {
            match pattern.literals().min_by_key(|literal| (uses[literal], Reverse(literal.len()))) {
                Some(rarest) => by_literal.entry(rarest).or_default().push(pattern.clone()),
                None => only_wildcards.push(pattern.clone()),
            }
        }
        let is_small =
            by_literal.keys().map(|literal| literal.len()).sum::<usize>() <= MAX_DFA_BYTES;
        let kind = is_small.then_some(AhoCorasickKind::DFA);
        let literals = AhoCorasick::builder().kind(kind).build(by_literal.keys());
        let literals = literals.expect("the patterns come to less than 2 GiB");
        Self { literals, candidates: by_literal.into_values().collect(), only_wildcards }
    }

    fn candidates(&self, topic: &str) -> impl Iterator<Item = &Pattern> {
        let hits = self.literals.find_overlapping_iter(topic).map(|hit| hit.pattern().as_usize());
        let mut hits = SmallVec::<[usize; 8]>::from_iter(hits);
        hits.sort_unstable();
        hits.dedup();
        hits.into_iter().flat_map(|hit| &self.candidates[hit]).chain(&self.only_wildcards)
    }
}

fn unshared(filter: &FilterBuf) -> Filter<'_> {
    let filter = filter.as_filter();
    filter.shared().map_or(filter, |(_, inner)| inner)
}

#[cfg(test)]
mod tests {
    use segment_store::Offset;

    use super::*;
    use crate::routing::retained::tests::{random_filter, random_topic};

    fn dispatcher(number: u64, pattern: &str, filters: Vec<FilterBuf>) -> Definition {
        let (id, patterns) = (DispatcherId(Offset::new(number)), vec![Pattern::new(pattern)]);
        Definition { id, name: String::new(), seed: 0, patterns, filters }
    }

    #[test]
    fn finds_what_asking_each_dispatcher_finds() {
        let mut rng = fastrand::Rng::with_seed(5);
        let parts = ["a", "b", "é", "/", ".", "*", "?", ".**", "**."];
        let mut all = Vec::from_iter((0..100).map(|number| {
            let pattern =
                String::from_iter((0..rng.usize(1..5)).map(|_| parts[rng.usize(..parts.len())]));
            dispatcher(number, &pattern, vec![random_filter(&mut rng)])
        }));
        let (mut index, mut matching) = (DispatcherIndex::default(), Vec::new());
        all.iter().for_each(|dispatcher| index.insert(dispatcher));
        while !all.is_empty() {
            for separator in ["/", "."].repeat(20) {
                let name = random_topic(&mut rng).as_str().replace('/', separator);
                let topic = Topic::new(&name).unwrap();
                index.collect(topic, &mut matching);
                let expected = all.iter().filter(|dispatcher| dispatcher.matches(topic));
                assert_eq!(
                    matching,
                    Vec::from_iter(expected.map(|dispatcher| dispatcher.id)),
                    "{topic}"
                );
            }
            index.remove(&all.remove(rng.usize(..all.len())));
        }
    }

    #[test]
    fn no_pattern_is_tried_on_a_topic_that_lacks_its_distinctive_text() {
        let shapes = (0..500)
            .flat_map(|n| [format!("order.site{n}.*"), format!("**.unit{n}"), format!("*-{n}x*")]);
        let patterns = BTreeMap::from_iter(shapes.map(|text| (Pattern::new(&text), Vec::new())));
        let search = PatternSearch::new(&patterns);
        assert_eq!(search.candidates("order.elsewhere.17").count(), 0);
        assert_eq!(search.candidates("order.site7.new").count(), 1);
    }
}
