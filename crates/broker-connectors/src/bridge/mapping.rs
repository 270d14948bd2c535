//! Which topics one of a bridge's lanes forwards, and how it renames them.
//!
//! Forwarding swaps the local prefix for the remote prefix, or the reverse. The filters in the
//! settings match the part of the topic after the prefix.

use mqtt_codec::{Filter, FilterBuf, Topic};

use super::Bridge;

#[derive(Debug, Clone)]
pub(super) struct Mapping {
    local_prefix: String,
    remote_prefix: String,
    pub(super) local_filters: Vec<FilterBuf>,
    pub(super) remote_filters: Vec<FilterBuf>,
    inbound: Vec<FilterBuf>,
}

impl Mapping {
    pub(super) fn new(bridge: &Bridge) -> Result<Self, String> {
        let Bridge { local_prefix, remote_prefix, outbound, inbound, .. } = bridge;
        check_prefix(local_prefix).and(check_prefix(remote_prefix))?;
        Ok(Self {
            local_prefix: local_prefix.clone(),
            remote_prefix: remote_prefix.clone(),
            local_filters: prefixed(local_prefix, outbound)?,
            remote_filters: prefixed(remote_prefix, inbound)?,
            inbound: prefixed("", inbound)?,
        })
    }

    /// The remote name of a local topic. One that no filter matches was queued under earlier
    /// settings, so its prefix is looked up in `earlier`.
    pub(super) fn to_remote(&self, topic: Topic<'_>, earlier: &[String]) -> String {
        let is_current = earlier.len() <= 1
            || self.local_filters.iter().any(|filter| filter.as_filter().matches(topic));
        let prefix = if is_current { None } else { longest_prefix(topic.as_str(), earlier) };
        let rest = topic.as_str().strip_prefix(prefix.unwrap_or(&self.local_prefix));
        [&self.remote_prefix, rest.unwrap_or(topic.as_str())].concat()
    }

    /// The local name of a remote topic. None if no `in` filter matches it, so that the remote
    /// broker cannot publish to arbitrary local topics.
    pub(super) fn to_local(&self, topic: Topic<'_>) -> Option<String> {
        let rest = Topic::new(topic.as_str().strip_prefix(&self.remote_prefix)?).ok()?;
        let is_wanted = self.inbound.iter().any(|filter| filter.as_filter().matches(rest));
        is_wanted.then(|| [&self.local_prefix, rest.as_str()].concat())
    }

    /// The local name of a remote topic that matches a filter since removed from the settings.
    /// `filters` and `prefixes` are the remote ones that earlier runs stored.
    pub(super) fn to_local_as_before(
        &self,
        topic: Topic<'_>,
        filters: &[FilterBuf],
        prefixes: &[String],
    ) -> Option<String> {
        let mut removed = filters.iter().filter(|filter| !self.remote_filters.contains(filter));
        let filter = removed.find(|filter| filter.as_filter().matches(topic))?;
        let rest = topic.as_str().strip_prefix(longest_prefix(filter.as_str(), prefixes)?)?;
        Some([&self.local_prefix, Topic::new(rest).ok()?.as_str()].concat())
    }
}

/// Whether some topic matches both filters.
pub(super) fn overlap(one: &FilterBuf, other: &FilterBuf) -> bool {
    let (mut one, mut other) = (one.as_str().split('/'), other.as_str().split('/'));
    loop {
        match (one.next(), other.next()) {
            (None, None) | (Some("#"), _) | (_, Some("#")) => return true,
            (Some(a), Some(b)) if a == b || a == "+" || b == "+" => {}
            _ => return false,
        }
    }
}

/// Whether every topic that matches `narrow` matches `wide`.
pub(super) fn covers(wide: &FilterBuf, narrow: &FilterBuf) -> bool {
    // A wildcard at the start matches no `$` topic [MQTT-4.7.2-1].
    if narrow.as_str().starts_with('$') && !wide.as_str().starts_with('$') {
        return false;
    }
    let (mut wide, mut narrow) = (wide.as_str().split('/'), narrow.as_str().split('/'));
    loop {
        match (wide.next(), narrow.next()) {
            (None, None) | (Some("#"), _) => return true,
            (Some(a), Some(b)) if a == b || (a == "+" && b != "#") => {}
            _ => return false,
        }
    }
}

fn longest_prefix<'a>(name: &str, prefixes: &'a [String]) -> Option<&'a str> {
    let matching = prefixes.iter().map(String::as_str).filter(|prefix| name.starts_with(prefix));
    matching.max_by_key(|prefix| prefix.len())
}

/// Parses one of a bridge's filters.
pub fn filter(text: &str) -> Result<FilterBuf, String> {
    mqtt_codec::check_text(text).map_err(|cause| format!("{text:?} is not a filter: {cause}"))?;
    match Filter::new(text) {
        Ok(filter) if filter.shared().is_some() => {
            Err(format!("{text:?} is a shared subscription, which a bridge cannot use"))
        }
        Ok(filter) => Ok(filter.to_buf()),
        Err(cause) => Err(format!("{text:?} is not a filter: {cause}")),
    }
}

/// Checks a bridge's topic prefix.
pub fn check_prefix(text: &str) -> Result<(), String> {
    mqtt_codec::check_text(text)
        .map_err(|cause| format!("{text:?} cannot start a topic: {cause}"))?;
    match Topic::new(text) {
        _ if text.is_empty() => Ok(()),
        Err(cause) => Err(format!("{text:?} cannot start a topic: {cause}")),
        Ok(_) if text.ends_with('/') => Ok(()),
        Ok(_) => Err(format!("a prefix is whole levels; write {:?}", format!("{text}/"))),
    }
}

fn prefixed(prefix: &str, filters: &[String]) -> Result<Vec<FilterBuf>, String> {
    let filters =
        filters.iter().map(|rest| filter(rest).and_then(|_| filter(&[prefix, rest].concat())));
    let mut filters = filters.collect::<Result<Vec<_>, _>>()?;
    filters.sort_by(|a, b| a.as_str().cmp(b.as_str()));
    filters.dedup();
    Ok(filters)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filters_overlap_if_a_topic_matches_both() {
        let overlaps = |one, other| overlap(&filter(one).unwrap(), &filter(other).unwrap());
        assert!(overlaps("a/#", "a") && overlaps("a/+/c", "+/b/c") && overlaps("a/b", "#"));
        assert!(!overlaps("a/+", "a") && !overlaps("a/b/#", "a/c/#") && !overlaps("+", "a/b"));
    }

    #[test]
    fn a_filter_covers_another_if_it_matches_all_its_topics() {
        let has = |wide, narrow| covers(&filter(wide).unwrap(), &filter(narrow).unwrap());
        assert!(has("a/#", "a") && has("a/#", "a/+/#") && has("+/b", "a/b") && has("a/+", "a/+"));
        assert!(
            !has("a/+", "a/#") && !has("a/b", "a/+") && !has("a", "a/b") && !has("#", "$SYS/a")
        );
    }

    #[test]
    fn prefixes_are_swapped_and_only_what_was_asked_for_comes_in() {
        let mut bridge = Bridge::new("shore", "");
        (bridge.local_prefix, bridge.remote_prefix) = ("here/".into(), "fleet/7/".into());
        (bridge.outbound, bridge.inbound) = (vec!["ship/#".into()], vec!["#".into(), "#".into()]);
        let (mapping, topic) = (Mapping::new(&bridge).unwrap(), |name| Topic::new(name).unwrap());
        assert_eq!(mapping.local_filters, [filter("here/ship/#").unwrap()]);
        assert_eq!(mapping.remote_filters, [filter("fleet/7/#").unwrap()]);
        assert_eq!(mapping.to_remote(topic("here/ship/a"), &[]), "fleet/7/ship/a");
        assert_eq!(mapping.to_local(topic("fleet/7/a")).unwrap(), "here/a");
        for stray in ["fleet/7", "fleet/7/", "fleet/8/a", "fleet/7/$SYS/a"] {
            assert_eq!(mapping.to_local(topic(stray)), None, "{stray}");
        }
    }
}
