//! One level of the topic tree, with the totals below each of its branches.
//!
//! No tree is kept. All topics under `a/` sort together, so a branch's totals are a scan of that
//! range, which is spread over as many calls as it takes.

use std::ops::Bound;

use mqtt_codec::{Topic, TopicBuf};

use super::{Known, PREVIEW_BYTES, SEEK_COST, Sum, TopicStatus, TopicTotals, find, known_from};
use crate::admin::{Admin, Listing, MAX_LOOKED_AT};
use crate::mqtt::State;

/// A page ends once its paths take this much.
const FULL_PAGE_BYTES: usize = 1 << 20;

/// A node of the topic tree.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Branch {
    /// The levels from the root down to this node, with slashes between them.
    pub path: String,
    /// The topic that `path` names, if there is one.
    pub topic: Option<TopicStatus>,
    /// That topic and all those below it.
    pub totals: TopicTotals,
}

/// A page of a node's children, which [`Admin::read_topic_level`] fills in steps.
#[derive(Debug)]
pub struct TopicLevel {
    /// The parent's path and a slash, or nothing for the root.
    prefix: String,
    limit: usize,
    branches: Vec<Branch>,
    path_bytes: usize,
    /// The first topic of the last branch that was found. Branches are in the order of these.
    after: Option<TopicBuf>,
    /// Where the count of the last branch goes on, until it is finished.
    counting_from: Option<String>,
}

impl TopicLevel {
    /// Up to `limit` children of `parent`, or of the root. `after` is the previous page's `next`.
    pub fn new(parent: Option<&str>, after: Option<Topic<'_>>, limit: usize) -> Self {
        let prefix = parent.map(|path| format!("{path}/")).unwrap_or_default();
        let after = after.filter(|topic| topic.as_str().starts_with(&prefix)).map(Topic::to_buf);
        let (limit, branches) = (limit.max(1), Vec::new());
        Self { prefix, limit, branches, path_bytes: 0, after, counting_from: None }
    }

    /// The path of the child that `topic` is, or is below.
    fn child_of<'a>(&self, topic: &'a TopicBuf) -> &'a str {
        let (name, start) = (topic.as_str(), self.prefix.len());
        name[start..].find('/').map_or(name, |end| &name[..start + end])
    }

    fn next_topic<'a>(&self, state: &'a State) -> Option<Known<'a>> {
        let first = |start: Bound<&str>| known_from(state, start, &self.prefix).next();
        let Some(after) = &self.after else { return first(Bound::Included(&self.prefix)) };
        match self.child_of(after) {
            path if path == after.as_str() => first(Bound::Excluded(path)),
            // The character after `/` is `0`.
            path => first(Bound::Included(&format!("{path}0"))),
        }
    }

    fn add_branch(&mut self, state: &State, first: Known<'_>) {
        let path = self.child_of(first.topic);
        let own = (path == first.topic.as_str()).then_some(first);
        self.after = Some(first.topic.clone());
        // A child that is a topic itself was listed at that topic: `a!` sorts between `a` and `a/b`.
        if own.is_none() && find(state, path).is_some() {
            return;
        }
        let (mut sum, mut totals) = (Sum::default(), TopicTotals::default());
        own.into_iter().for_each(|known| sum.add(state, known));
        sum.add_to(state, &mut totals);
        let topic = own.map(|known| known.status(state, PREVIEW_BYTES));
        self.branches.push(Branch { path: path.into(), topic, totals });
        self.path_bytes += path.len();
        self.counting_from = Some(format!("{path}/"));
    }

    /// Counts topics below the last branch, until they end or `cost` reaches the limit of a call.
    fn count(&mut self, state: &State, from: &str, cost: &mut usize) {
        let Some(branch) = self.branches.last_mut() else { return };
        let (below, mut sum) = (format!("{}/", branch.path), Sum::default());
        for known in known_from(state, Bound::Included(from), &below) {
            if *cost >= MAX_LOOKED_AT {
                self.counting_from = Some(known.topic.as_str().into());
                break;
            }
            *cost += known.cost();
            sum.add(state, known);
        }
        sum.add_to(state, &mut branch.totals);
    }
}

impl Admin<'_> {
    /// Does one short step towards `level`. Call it again until it returns the page.
    pub fn read_topic_level(
        &mut self,
        level: &mut TopicLevel,
    ) -> Option<Listing<Branch, TopicBuf>> {
        let (state, mut cost) = (self.watch_topics(), 0);
        while cost < MAX_LOOKED_AT {
            if let Some(from) = level.counting_from.take() {
                level.count(state, &from, &mut cost);
                continue;
            }
            let is_full =
                level.branches.len() == level.limit || level.path_bytes >= FULL_PAGE_BYTES;
            match level.next_topic(state) {
                Some(first) if !is_full => {
                    cost += 2 * SEEK_COST + first.cost();
                    level.add_branch(state, first);
                }
                more => {
                    let next = more.and(level.after.clone());
                    return Some(Listing { items: std::mem::take(&mut level.branches), next });
                }
            }
        }
        None
    }
}
