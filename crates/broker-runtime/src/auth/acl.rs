//! Mosquitto's ACL file.
//!
//! A client's own `topic` lines decide first, and then the `pattern` lines. Within each list a
//! `deny` beats any grant. What neither list grants is refused.

mod rules;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;

use broker_core::access::{Authorizer, Identity, Permissions, Scope};
use foldhash::HashMap;
use mqtt_codec::{Filter, Topic};

use self::rules::{Names, Rights, Rules};
use super::ListedUser;
use super::lines::{self, BadLine};
use crate::Error;

/// The most levels in a rule. It bounds the stack, since matching recurses once for each level.
const MAX_LEVELS: usize = 256;

#[derive(Default)]
pub(super) struct Acl {
    anonymous: Arc<Rules>,
    users: HashMap<Box<str>, Arc<Rules>>,
    patterns: Arc<Rules>,
}

impl Acl {
    pub(super) fn read(path: &Path) -> Result<Self, Error> {
        lines::read(path, "acl_file", Self::parse)
    }

    fn parse(text: &[u8]) -> Result<Self, BadLine> {
        let (mut acl, mut user) = (Self::default(), None::<String>);
        lines::each(text, |line| {
            match split_word(line) {
                ("user", "") => return Err("the user's name is missing".into()),
                ("user", name) => user = Some(name.to_owned()),
                ("topic", rule) => {
                    let (rights, filter) = parse_rule(rule)?;
                    acl.rules_of(user.as_deref()).add_topic(filter, rights);
                }
                ("pattern", rule) => {
                    let (rights, filter) = parse_rule(rule)?;
                    unshared(&mut acl.patterns).add_pattern(filter, rights);
                }
                // The line is not quoted, since the file may be a password file that was named by mistake.
                _ => return Err("a line starts with user, topic, pattern or #".into()),
            }
            Ok(())
        })?;
        Ok(acl.compacted())
    }

    /// The filters must have passed [`check_rule`].
    pub(super) fn of_listed(users: &[ListedUser]) -> Self {
        let mut acl = Self::default();
        for user in users {
            let rules = acl.rules_of(Some(&user.name));
            user.publishes.iter().for_each(|filter| rules.add_topic(filter, Rights::WRITE));
            user.reads.iter().for_each(|filter| rules.add_topic(filter, Rights::READ));
        }
        acl.compacted()
    }

    fn compacted(mut self) -> Self {
        let lists = self.users.values_mut().chain([&mut self.anonymous, &mut self.patterns]);
        lists.for_each(|rules| unshared(rules).compact());
        self
    }

    fn rules_of(&mut self, user: Option<&str>) -> &mut Rules {
        unshared(match user {
            Some(user) => self.users.entry(user.into()).or_default(),
            None => &mut self.anonymous,
        })
    }
}

fn unshared(rules: &mut Arc<Rules>) -> &mut Rules {
    Arc::get_mut(rules).expect("no client holds rules that are still being read")
}

fn split_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim()))
}

fn parse_rule(rule: &str) -> Result<(Rights, &str), String> {
    let (rights, filter) = match split_word(rule) {
        (filter, "") => (Rights::READ | Rights::WRITE, filter),
        ("read", filter) => (Rights::READ, filter),
        ("write", filter) => (Rights::WRITE, filter),
        ("readwrite", filter) => (Rights::READ | Rights::WRITE, filter),
        ("deny", filter) => (Rights::DENY, filter),
        (word, _) => return Err(format!("{word:?} is not read, write, readwrite or deny")),
    };
    check_rule(filter).map(|()| (rights, filter))
}

/// Checks the filter of an ACL rule.
pub fn check_rule(filter: &str) -> Result<(), String> {
    if filter.split('/').nth(MAX_LEVELS).is_some() {
        return Err(format!("a filter has {MAX_LEVELS} levels at most"));
    }
    // Rules are matched against topics, so `$share` is a level like any other.
    Filter::new(&filter.replacen("$share/", "_share/", 1)).map(drop).map_err(|cause| {
        let hint = if filter.contains(" #") { "; a comment needs a line of its own" } else { "" };
        format!("cannot use the filter {filter:?}: {cause}{hint}")
    })
}

impl Authorizer for Acl {
    fn permissions(&self, client: &Identity<'_>) -> Box<dyn Permissions> {
        let Identity { user, client_id, .. } = *client;
        let topics = user.map_or(Some(&self.anonymous), |user| self.users.get(user));
        let is_plain = |name: &str| !name.contains(['+', '#']);
        let has_patterns =
            !self.patterns.is_empty() && user.is_none_or(is_plain) && is_plain(client_id);
        Box::new(Client {
            topics: topics.filter(|rules| !rules.is_empty()).cloned(),
            patterns: has_patterns.then(|| {
                let user = user.unwrap_or_default().into();
                (self.patterns.clone(), Names { user, client_id: client_id.into() })
            }),
        })
    }
}

/// One client's rules. The tries are shared, so it stores only its user name and client id.
struct Client {
    topics: Option<Arc<Rules>>,
    patterns: Option<(Arc<Rules>, Names)>,
}

impl Client {
    #[inline]
    fn may(&self, wanted: Rights, topic: Topic<'_>) -> bool {
        let by_topics =
            self.topics.as_ref().and_then(|rules| rules.rights(topic, None).decide(wanted));
        let by_patterns = || {
            let (patterns, names) = self.patterns.as_ref()?;
            patterns.rights(topic, Some(names)).decide(wanted)
        };
        by_topics.or_else(by_patterns).unwrap_or(false)
    }
}

impl Permissions for Client {
    fn may_publish(&self, topic: Topic<'_>) -> bool {
        self.may(Rights::WRITE, topic)
    }

    fn may_read(&self, topic: Topic<'_>) -> bool {
        self.may(Rights::READ, topic)
    }

    fn readable(&self, filter: Filter<'_>) -> Vec<Scope> {
        let topics = self.topics.iter().map(|rules| rules.overlapping(filter, None));
        let patterns =
            self.patterns.iter().map(|(rules, names)| rules.overlapping(filter, Some(names)));
        let (mut scopes, mut denied) = (Vec::new(), Vec::new());
        // A `deny` overrides the grants of its own list, and a `topic` deny those of the patterns too.
        for list in topics.chain(patterns) {
            denied.extend(
                list.iter()
                    .filter(|(_, rights)| rights.has(Rights::DENY))
                    .map(|(part, _)| part.clone()),
            );
            for (granted, _) in list.into_iter().filter(|(_, rights)| rights.has(Rights::READ)) {
                let overlaps = denied
                    .iter()
                    .filter_map(|part| part.as_filter().intersection(granted.as_filter()));
                let mut except = Vec::from_iter(overlaps);
                except.sort_unstable();
                scopes.extend((!except.contains(&granted)).then(|| Scope::new(granted, except)));
            }
        }
        scopes
    }
}
