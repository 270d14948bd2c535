//! One list of ACL rules, as a trie of levels.
//!
//! A match allocates nothing, and its cost follows the topic's depth, not the number of rules.

mod overlap;

use std::mem;
use std::ops::BitOr;

use foldhash::HashMap;
use mqtt_codec::Topic;

/// Up to this many children, a linear search beats splitting off the topic's level and hashing it.
const MAX_COMPARED: usize = 4;

/// The union of the rights of the rules that match a topic.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Rights(u8);

impl Rights {
    pub(super) const READ: Self = Self(1);
    pub(super) const WRITE: Self = Self(2);
    pub(super) const DENY: Self = Self(4);

    pub(super) fn has(self, right: Self) -> bool {
        self.0 & right.0 != 0
    }

    /// Whether `wanted` is allowed, or `None` if these rights neither grant nor deny it.
    #[inline]
    pub(super) fn decide(self, wanted: Self) -> Option<bool> {
        (self.0 & (wanted.0 | Self::DENY.0) != 0).then_some(self.0 & Self::DENY.0 == 0)
    }
}

impl BitOr for Rights {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// What `%u` and `%c` stand for. An empty one matches nothing.
pub(super) struct Names {
    pub(super) user: Box<str>,
    pub(super) client_id: Box<str>,
}

/// A node of the trie: the rules whose filters start with the levels that lead here.
#[derive(Default)]
pub(super) struct Rules {
    /// The rights of the rules that end at this node.
    exact: Rights,
    /// The rights of the rules that end in a `#` right after this node.
    rest: Rights,
    compared: Vec<(Level, Rules)>,
    /// The literal children that did not fit in `compared`. Boxed, since most nodes have none.
    hashed: Option<Box<HashMap<Box<str>, Rules>>>,
}

#[derive(PartialEq)]
enum Level {
    Literal(Box<str>),
    Any,
    /// A level with `%u` or `%c` in it.
    Template(Box<[Piece]>),
}

#[derive(Clone, PartialEq)]
enum Piece {
    Text(Box<str>),
    User,
    ClientId,
}

impl Rules {
    pub(super) fn add_topic(&mut self, filter: &str, rights: Rights) {
        self.add(filter, rights, |text| Level::Literal(text.into()));
    }

    pub(super) fn add_pattern(&mut self, filter: &str, rights: Rights) {
        self.add(filter, rights, Level::of_pattern);
    }

    fn add(&mut self, filter: &str, rights: Rights, parse: fn(&str) -> Level) {
        let mut node = self;
        for text in filter.split('/') {
            node = match text {
                "#" => return node.rest = node.rest | rights,
                "+" => node.child(Level::Any),
                _ => node.child(parse(text)),
            };
        }
        node.exact = node.exact | rights;
    }

    fn child(&mut self, level: Level) -> &mut Self {
        let place = match (self.compared.iter().position(|(known, _)| *known == level), level) {
            (Some(place), _) => place,
            (None, Level::Literal(text)) if self.compared.len() >= MAX_COMPARED => {
                return self.hashed.get_or_insert_default().entry(text).or_default();
            }
            (None, level) => {
                self.compared.reserve_exact(1);
                self.compared.push((level, Self::default()));
                self.compared.len() - 1
            }
        };
        &mut self.compared[place].1
    }

    /// Path compression: merges a node with its only child, so that one comparison covers both. No
    /// rule may be added afterwards.
    pub(super) fn compact(&mut self) {
        for (level, child) in &mut self.compared {
            child.compact();
            if (child.exact | child.rest) == Rights::default()
                && let [(next, grandchild)] = &mut child.compared[..]
                && let Some(joined) = level.join(next)
            {
                (*level, *child) = (joined, mem::take(grandchild));
            }
        }
        self.hashed.iter_mut().flat_map(|all| all.values_mut()).for_each(Self::compact);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.compared.is_empty() && self.rest == Rights::default()
    }

    /// The rights on `topic`. A topic that starts with `$` matches only a rule that spells the `$` out,
    /// and neither a wildcard [MQTT-4.7.2-1] nor `%u` or `%c`.
    #[inline]
    pub(super) fn rights(&self, topic: Topic<'_>, names: Option<&Names>) -> Rights {
        let topic = topic.as_str();
        if topic.starts_with('$') {
            self.descend::<true>(topic, names)
        } else {
            self.rest | self.descend::<false>(topic, names)
        }
    }

    /// The rights that the children of this node give to the topic levels that are `left`.
    fn descend<const AT_DOLLAR: bool>(&self, left: &str, names: Option<&Names>) -> Rights {
        let mut rights = Rights::default();
        for (level, child) in &self.compared {
            if (!AT_DOLLAR || level.starts_with_text())
                && let Some(after) = level.strip(left, names)
            {
                rights = rights | child.arrive(after, names);
            }
        }
        if let Some(hashed) = &self.hashed {
            let (level, after) = split_level(left);
            rights = hashed.get(level).map_or(rights, |child| rights | child.arrive(after, names));
        }
        rights
    }

    /// The rights at this node and below. `after` is the rest of the topic, which matches only if it is
    /// empty or starts a new level.
    #[inline]
    fn arrive(&self, after: &str, names: Option<&Names>) -> Rights {
        match after.strip_prefix('/') {
            Some(_) if self.compared.is_empty() => self.rest,
            Some(left) => self.rest | self.descend::<false>(left, names),
            None if after.is_empty() => self.rest | self.exact,
            None => Rights::default(),
        }
    }
}

impl Level {
    /// The level as filter text. `None` if its `%u` or `%c` is empty for this client.
    fn text(&self, names: Option<&Names>) -> Option<String> {
        match self {
            Self::Literal(text) => Some(text.to_string()),
            Self::Any => Some("+".into()),
            Self::Template(pieces) => pieces.iter().map(|piece| piece.text(names)).collect(),
        }
    }

    fn of_pattern(mut text: &str) -> Self {
        let mut pieces = Vec::new();
        let is_placeholder = |pair: &[u8]| matches!(pair, b"%u" | b"%c");
        while let Some(at) = text.as_bytes().windows(2).position(is_placeholder) {
            pieces.extend((at > 0).then(|| Piece::Text(text[..at].into())));
            pieces.push(if text[at..].starts_with("%u") { Piece::User } else { Piece::ClientId });
            text = &text[at + 2..];
        }
        if pieces.is_empty() {
            return Self::Literal(text.into());
        }
        pieces.extend((!text.is_empty()).then(|| Piece::Text(text.into())));
        Self::Template(pieces.into())
    }

    fn join(&self, next: &Self) -> Option<Self> {
        match (self, next) {
            (Self::Literal(first), Self::Literal(next)) => {
                Some(Self::Literal(format!("{first}/{next}").into()))
            }
            (Self::Literal(first), Self::Template(next)) => Some(Self::Template(
                [&[Piece::Text(format!("{first}/").into())], &next[..]].concat().into(),
            )),
            _ => None,
        }
    }

    fn starts_with_text(&self) -> bool {
        match self {
            Self::Literal(_) => true,
            Self::Any => false,
            Self::Template(pieces) => matches!(pieces[0], Piece::Text(_)),
        }
    }

    /// The rest of `topic` after this level, if `topic` starts with it.
    #[inline]
    fn strip<'t>(&self, topic: &'t str, names: Option<&Names>) -> Option<&'t str> {
        match self {
            Self::Literal(text) => strip_text(topic, text),
            Self::Any => Some(split_level(topic).1),
            Self::Template(pieces) => {
                pieces.iter().try_fold(topic, |left, piece| strip_text(left, piece.text(names)?))
            }
        }
    }
}

impl Piece {
    /// `None` if the user name or client id is empty, so that it matches nothing.
    #[inline]
    fn text<'a>(&'a self, names: Option<&'a Names>) -> Option<&'a str> {
        let text = match self {
            Self::Text(text) => text,
            Self::User => &names?.user,
            Self::ClientId => &names?.client_id,
        };
        (!text.is_empty()).then_some(text)
    }
}

/// `strip_prefix` that compares the first byte inline, since most mismatches show there.
#[inline]
fn strip_text<'t>(topic: &'t str, text: &str) -> Option<&'t str> {
    let may_match = text.is_empty() || topic.as_bytes().first() == text.as_bytes().first();
    may_match.then(|| topic.strip_prefix(text))?
}

#[inline]
fn split_level(topic: &str) -> (&str, &str) {
    topic.split_at(topic.bytes().position(|byte| byte == b'/').unwrap_or(topic.len()))
}
