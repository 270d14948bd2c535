//! Finding the rules that overlap a filter, which say what part of it a client may read.

use mqtt_codec::{Filter, FilterBuf};

use super::{Names, Rights, Rules};

impl Rules {
    /// For each rule that matches some topics of `filter`: those topics as a filter, and its rights.
    pub(in crate::auth::acl) fn overlapping(
        &self,
        filter: Filter<'_>,
        names: Option<&Names>,
    ) -> Vec<(FilterBuf, Rights)> {
        let mut search = Search {
            filter,
            wanted: filter.as_str().split('/').collect(),
            names,
            found: Vec::new(),
        };
        search.visit(self, &mut Vec::new());
        search.found
    }
}

/// A walk of the rules that leaves out the branches which cannot match a filter.
struct Search<'a> {
    filter: Filter<'a>,
    wanted: Vec<&'a str>,
    names: Option<&'a Names>,
    found: Vec<(FilterBuf, Rights)>,
}

impl Search<'_> {
    /// `path` is the levels that lead to `rules`.
    fn visit(&mut self, rules: &Rules, path: &mut Vec<String>) {
        self.note(path, None, rules.exact);
        self.note(path, Some("#"), rules.rest);
        for (level, child) in &rules.compared {
            let text = level.text(self.names);
            // `%u` and `%c` never match the `$` at the start of a topic.
            let reaches = |text: &String| {
                !path.is_empty() || level.starts_with_text() || !text.starts_with('$')
            };
            if let Some(text) = text.filter(reaches) {
                self.enter(&text, child, path);
            }
        }
        let Some(hashed) = &rules.hashed else { return };
        match self.wanted_at(path.len()) {
            Some("+" | "#") => {
                hashed.iter().for_each(|(level, child)| self.enter(level, child, path))
            }
            Some(level) => {
                let entry = hashed.get_key_value(level);
                entry.into_iter().for_each(|(level, child)| self.enter(level, child, path));
            }
            None => {}
        }
    }

    /// `text` may be several levels.
    fn enter(&mut self, text: &str, child: &Rules, path: &mut Vec<String>) {
        let depth = path.len();
        let may_match = text.split('/').zip(depth..).all(|(level, index)| {
            self.wanted_at(index).is_some_and(|wanted| {
                matches!(wanted, "+" | "#") || level == "+" || level == wanted
            })
        });
        if may_match {
            path.extend(text.split('/').map(String::from));
            self.visit(child, path);
            path.truncate(depth);
        }
    }

    fn wanted_at(&self, depth: usize) -> Option<&str> {
        self.wanted.get(depth).or(self.wanted.last().filter(|last| **last == "#")).copied()
    }

    fn note(&mut self, path: &[String], last: Option<&str>, rights: Rights) {
        if rights == Rights::default() {
            return;
        }
        let rule = Vec::from_iter(path.iter().map(String::as_str).chain(last)).join("/");
        let overlap = match Filter::new(&rule) {
            Ok(rule) if rule.shared().is_none() => rule.intersection(self.filter),
            // The rule is too long for any topic, or starts with `$share/`. The only filter that can
            // overlap such a rule is `$share` itself.
            _ => (rule == "$share/#" && self.filter.as_str() == "$share")
                .then(|| self.filter.to_buf()),
        };
        self.found.extend(overlap.map(|overlap| (overlap, rights)));
    }
}
