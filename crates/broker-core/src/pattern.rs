//! Ant-style topic patterns, compatible with those of the mmmq message queue.

use std::fmt;

use crate::event::is_event_topic;

/// A pattern over topics whose segments are separated by `.`.
///
/// `?` is one character and `*` any number of them, within a segment. A segment that is `**` stands
/// for any number of segments, or none. Case matters. A topic with empty segments also matches
/// if it would without them. Only a pattern that starts with `$SYS/` matches the broker's events.
///
/// ```
/// use broker_core::dispatch::Pattern;
///
/// assert!(Pattern::new("order.*").matches("order.new"));
/// assert!(!Pattern::new("order.*").matches("order.new.eu"));
/// assert!(Pattern::new("order.*").matches("order..new"));
/// assert!(Pattern::new("news.**").matches("news"));
/// ```
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern(Box<str>);

impl Pattern {
    /// Makes a pattern from any text.
    pub fn new(text: &str) -> Self {
        Self(text.into())
    }

    /// The text, as it was given.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The runs of text that every matching topic contains.
    pub(crate) fn literals(&self) -> impl Iterator<Item = &str> {
        self.0.split(['.', '*', '?']).filter(|literal| !literal.is_empty())
    }

    pub(crate) fn may_match_events(&self) -> bool {
        self.0.starts_with("$SYS/")
    }

    /// Whether the pattern covers all of `topic`.
    pub fn matches(&self, topic: &str) -> bool {
        if is_event_topic(topic) && !self.may_match_events() {
            return false;
        }
        let (wanted, actual) = (self.0.split('.'), topic.split('.'));
        let is_named = |segment: &&str| !segment.is_empty();
        glob(wanted.clone(), actual.clone(), "**", matches_segment)
            || (actual.clone().any(str::is_empty)
                && glob(wanted.filter(is_named), actual.filter(is_named), "**", matches_segment))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

fn matches_segment(wanted: &str, segment: &str) -> bool {
    glob(wanted.chars(), segment.chars(), '*', |wanted, actual| wanted == '?' || wanted == actual)
}

/// Matches `text` against a `pattern` in which `star` stands for any run of items. Only the latest
/// star is ever retried, so the time is at most the product of the two lengths.
fn glob<T: PartialEq>(
    mut pattern: impl Iterator<Item = T> + Clone,
    mut text: impl Iterator<Item = T> + Clone,
    star: T,
    matches: impl Fn(T, T) -> bool,
) -> bool {
    let mut after_star = None;
    loop {
        let wanted = pattern.next();
        if wanted.as_ref() == Some(&star) {
            after_star = Some((pattern.clone(), text.clone()));
            continue;
        }
        let is_match = match (wanted, text.next()) {
            (None, None) => return true,
            (wanted, actual) => {
                wanted.zip(actual).is_some_and(|(wanted, actual)| matches(wanted, actual))
            }
        };
        if !is_match {
            let Some((pattern_rest, text_rest)) = &mut after_star else { return false };
            if text_rest.next().is_none() {
                return false;
            }
            (pattern, text) = (pattern_rest.clone(), text_rest.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn naive<T: PartialEq + Copy>(
        pattern: &[T],
        text: &[T],
        star: T,
        one: &dyn Fn(T, T) -> bool,
    ) -> bool {
        match pattern.split_first() {
            None => text.is_empty(),
            Some((first, rest)) if *first == star => {
                (0..=text.len()).any(|skipped| naive(rest, &text[skipped..], star, one))
            }
            Some((first, rest)) => {
                !text.is_empty() && one(*first, text[0]) && naive(rest, &text[1..], star, one)
            }
        }
    }

    #[test]
    fn a_pattern_matches_what_trying_every_split_matches() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut random = |parts: &[&str]| -> String {
            (0..rng.usize(..8)).map(|_| parts[rng.usize(..parts.len())]).collect()
        };
        let chars = |text: &str| text.chars().collect::<Vec<_>>();
        let in_segment = |wanted: &str, segment: &str| {
            naive(&chars(wanted), &chars(segment), '*', &|wanted, actual| {
                wanted == '?' || wanted == actual
            })
        };
        let mut matched = 0;
        for _ in 0..50_000 {
            let pattern = random(&["a", "é", ".", "*", "?", ".**", "**."]);
            let topic = random(&["a", "é", "A", "."]);
            let segments = [&pattern, &topic].map(|text| text.split('.').collect::<Vec<_>>());
            let named = segments
                .clone()
                .map(|all| Vec::from_iter(all.into_iter().filter(|segment| !segment.is_empty())));
            let expected = naive(&segments[0], &segments[1], "**", &in_segment)
                || (segments[1].contains(&"") && naive(&named[0], &named[1], "**", &in_segment));
            assert_eq!(
                Pattern::new(&pattern).matches(&topic),
                expected,
                "{pattern:?} on {topic:?}"
            );
            matched += usize::from(expected);
        }
        assert!(matched > 1000, "only {matched} matches were tried");
    }
}
