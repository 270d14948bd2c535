//! Filters by level, so that matching time depends on a topic's depth and its matches.

use foldhash::HashMap;
use mqtt_codec::{Filter, Topic};
use slab::Slab;
use smallvec::SmallVec;

type NodeId = usize;

const ROOT: NodeId = 0;

#[derive(Debug)]
struct Node<T> {
    literals: Literals,
    /// The child for `+`.
    any_level: Option<NodeId>,
    /// The child for `#`.
    any_rest: Option<NodeId>,
    /// The routes, dispatchers or histories whose filter ends here.
    routes: SmallVec<[T; 2]>,
}

/// A node's children by their level. Most nodes have one, which is quicker to compare than to hash.
#[derive(Debug, Default)]
enum Literals {
    #[default]
    None,
    One(Box<str>, NodeId),
    Many(HashMap<Box<str>, NodeId>),
}

impl Literals {
    #[inline]
    fn get(&self, level: &str) -> Option<NodeId> {
        match self {
            Self::None => None,
            Self::One(only, child) => (**only == *level).then_some(*child),
            Self::Many(children) => children.get(level).copied(),
        }
    }

    /// Adds a child. The level must not have one yet.
    fn insert(&mut self, level: &str, child: NodeId) {
        let mut children = match std::mem::take(self) {
            Self::None => return *self = Self::One(level.into(), child),
            Self::One(only, first) => HashMap::from_iter([(only, first)]),
            Self::Many(children) => children,
        };
        children.insert(level.into(), child);
        *self = Self::Many(children);
    }

    /// Removes a child. The level must have one.
    fn remove(&mut self, level: &str) {
        match self {
            Self::Many(children) if children.len() > 1 => drop(children.remove(level)),
            _ => *self = Self::None,
        }
    }
}

impl<T> Node<T> {
    fn new() -> Self {
        Self { literals: Literals::None, any_level: None, any_rest: None, routes: SmallVec::new() }
    }

    fn child(&self, level: &str) -> Option<NodeId> {
        match level {
            "+" => self.any_level,
            "#" => self.any_rest,
            literal => self.literals.get(literal),
        }
    }

    fn set_child(&mut self, level: &str, child: Option<NodeId>) {
        match (level, child) {
            ("+", _) => self.any_level = child,
            ("#", _) => self.any_rest = child,
            (literal, Some(child)) => self.literals.insert(literal, child),
            (literal, None) => self.literals.remove(literal),
        }
    }

    fn is_empty(&self) -> bool {
        self.routes.is_empty()
            && matches!(self.literals, Literals::None)
            && self.any_level.or(self.any_rest).is_none()
    }
}

#[derive(Debug)]
pub(super) struct Trie<T> {
    nodes: Slab<Node<T>>,
    /// Nodes still to visit, each with where the rest of the topic starts.
    stack: Vec<(NodeId, usize)>,
}

impl<T> Default for Trie<T> {
    fn default() -> Self {
        Self { nodes: Slab::from_iter([(ROOT, Node::new())]), stack: Vec::new() }
    }
}

impl<T: Copy + PartialEq> Trie<T> {
    pub(super) fn insert(&mut self, filter: Filter<'_>, route: T) {
        let mut node = ROOT;
        for level in filter.as_str().split('/') {
            node = self.nodes[node].child(level).unwrap_or_else(|| {
                let child = self.nodes.insert(Node::new());
                self.nodes[node].set_child(level, Some(child));
                child
            });
        }
        self.nodes[node].routes.push(route);
    }

    pub(super) fn remove(&mut self, filter: Filter<'_>, route: T) {
        let (mut node, mut path) = (ROOT, Vec::new());
        for level in filter.as_str().split('/') {
            let Some(child) = self.nodes[node].child(level) else { return };
            path.push((node, level));
            node = child;
        }
        self.nodes[node].routes.retain(|other| *other != route);
        while let Some((parent, level)) = path.pop().filter(|_| self.nodes[node].is_empty()) {
            self.nodes.remove(node);
            self.nodes[parent].set_child(level, None);
            node = parent;
        }
    }

    #[inline]
    pub(super) fn collect(&mut self, topic: Topic<'_>, matching: &mut Vec<T>) {
        if self.nodes.len() == 1 {
            return;
        }
        let topic = topic.as_str();
        let mut next = Some((ROOT, 0));
        while let Some((id, start)) = next.take().or_else(|| self.stack.pop()) {
            let node = &self.nodes[id];
            // A leading wildcard does not match a topic that starts with `$` [MQTT-4.7.2-1].
            let wildcards_apply = id != ROOT || !topic.starts_with('$');
            if let Some(rest) = node.any_rest.filter(|_| wildcards_apply) {
                matching.extend(self.nodes[rest].routes.iter().copied());
            }
            let Some(rest) = topic.get(start..) else {
                matching.extend(node.routes.iter().copied());
                continue;
            };
            let any_level = node.any_level.filter(|_| wildcards_apply);
            if any_level.is_none() && matches!(node.literals, Literals::None) {
                continue;
            }
            let level = &rest[..rest.bytes().position(|byte| byte == b'/').unwrap_or(rest.len())];
            let mut children = any_level.into_iter().chain(node.literals.get(level));
            let after = start + level.len() + 1;
            next = children.next().map(|child| (child, after));
            self.stack.extend(children.map(|child| (child, after)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::routing::retained::tests::{random_filter, random_topic};
    use crate::routing::router::RouteId;

    #[test]
    fn finds_what_matching_each_filter_finds_and_empties_again() {
        let mut rng = fastrand::Rng::with_seed(7);
        let mut filters: Vec<_> =
            (0..300).map(|id| (RouteId(id), random_filter(&mut rng))).collect();
        let mut trie = Trie::default();
        filters.iter().for_each(|(route, filter)| trie.insert(filter.as_filter(), *route));
        while !filters.is_empty() {
            for _ in 0..20 {
                let topic = random_topic(&mut rng);
                let mut matching = Vec::new();
                trie.collect(topic.as_topic(), &mut matching);
                matching.sort_by_key(|route| route.0);
                let expected = filters
                    .iter()
                    .filter(|(_, filter)| filter.as_filter().matches(topic.as_topic()));
                assert_eq!(
                    matching,
                    expected.map(|(route, _)| *route).collect::<Vec<_>>(),
                    "{topic}"
                );
            }
            let (route, filter) = filters.remove(rng.usize(..filters.len()));
            trie.remove(filter.as_filter(), route);
        }
        assert_eq!(trie.nodes.len(), 1);
    }
}
