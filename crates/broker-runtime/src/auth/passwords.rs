//! Mosquitto's password file: a line of `user:hash` for each user.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::{Arc, LazyLock, OnceLock};

use foldhash::HashMap;
use ring::hmac;
use subtle::ConstantTimeEq;

use super::ListedUser;
use super::hash::{self, Hash};
use super::lines::{self, BadLine};
use crate::Error;

/// Random keys that last as long as the process, so that they outlast a reload.
static PROOF_KEY: LazyLock<hmac::Key> =
    LazyLock::new(|| hmac::Key::new(hmac::HMAC_SHA256, &hash::random::<32>()));
static DECOY_KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// The users of a password file.
#[derive(Default)]
pub struct Passwords {
    places: HashMap<Box<str>, usize>,
    entries: Vec<Arc<Entry>>,
}

struct Entry {
    hash: Hash,
    /// An HMAC of the password, cached at the first successful login, so that a fleet can reconnect
    /// without the slow hash.
    proof: OnceLock<hmac::Tag>,
}

/// One login, and the entry that its password is checked against.
pub(super) struct Attempt {
    entry: Arc<Entry>,
    /// Whether the user exists. If not, `entry` is another user's, checked only to equalise timing.
    is_known: bool,
    proof: hmac::Tag,
}

impl Passwords {
    pub(super) fn read(path: &Path) -> Result<Self, Error> {
        lines::read(path, "password_file", Self::parse)
    }

    /// Reads a password file's text.
    pub fn parse(text: &[u8]) -> Result<Self, BadLine> {
        let mut passwords = Self::default();
        lines::each(text, |line| {
            let (user, hash) = split(line).ok_or("expected USER:HASH")?;
            if passwords.places.contains_key(user) {
                return Err(format!("the user {user:?} has an earlier line too"));
            }
            passwords.add(user, hash.parse()?);
            Ok(())
        })?;
        Ok(passwords)
    }

    pub(super) fn of_listed(users: &[ListedUser]) -> Self {
        let mut passwords = Self::default();
        for user in users {
            passwords.add(&user.name, Hash::unsalted(user.password.as_bytes()));
        }
        passwords
    }

    fn add(&mut self, user: &str, hash: Hash) {
        self.places.insert(user.into(), self.entries.len());
        self.entries.push(Arc::new(Entry { hash, proof: OnceLock::new() }));
    }

    /// Carries over the cached passwords of `old`, for the users whose hashes are unchanged.
    pub(super) fn inherit(&mut self, old: &Self) {
        for (user, place) in &self.places {
            let new = &mut self.entries[*place];
            if let Some(same) = old.entry(user).filter(|entry| entry.hash == new.hash) {
                *new = same.clone();
            }
        }
    }

    pub(super) fn hash(&self, user: &str) -> Option<&Hash> {
        self.entry(user).map(|entry| &entry.hash)
    }

    fn entry(&self, user: &str) -> Option<&Arc<Entry>> {
        self.places.get(user).map(|place| &self.entries[*place])
    }

    /// None if there are no users. An unknown name is always checked against the same user's hash, so
    /// that timing does not tell it from a known name, even over many tries and hashes of unequal cost.
    pub(super) fn attempt(&self, user: &str, password: &[u8]) -> Option<Attempt> {
        let decoy = (DECOY_KEY.hash_one(user) as usize).checked_rem(self.entries.len())?;
        let place = self.places.get(user);
        let mut proof = hmac::Context::with_key(&PROOF_KEY);
        // The name is included so that users with the same password get different digests.
        [user.as_bytes(), b"\0", password].into_iter().for_each(|part| proof.update(part));
        let entry = self.entries[*place.unwrap_or(&decoy)].clone();
        Some(Attempt { entry, is_known: place.is_some(), proof: proof.sign() })
    }
}

impl Attempt {
    pub(super) fn is_cached(&self) -> bool {
        let is_same = |known: &hmac::Tag| known.as_ref().ct_eq(self.proof.as_ref()).into();
        self.entry.proof.get().is_some_and(is_same) && self.is_known
    }

    /// Hashes the password, unless another login has verified the same one meanwhile.
    pub(super) fn verify(self, password: &[u8]) -> bool {
        let is_right = self.is_cached() || (self.entry.hash.verify(password) & self.is_known);
        if is_right {
            self.entry.proof.get_or_init(|| self.proof);
        }
        is_right
    }
}

fn split(line: &str) -> Option<(&str, &str)> {
    let (user, hash) = line.split_once(':').filter(|(user, _)| !user.is_empty())?;
    Some((user.trim_end(), hash.trim_start()))
}

/// Refuses a user name that would be read back differently from a password file.
pub fn check_user(user: &str) -> Result<(), &'static str> {
    match user {
        "" => Err("it is empty"),
        _ if user.len() > u16::MAX.into() => Err("it is longer than 65535 bytes"),
        _ if user.contains(':') => Err("it has a colon"),
        _ if user.contains(char::is_control) => Err("it has a control character"),
        _ if user.starts_with(['#', '\u{feff}']) => Err("it starts as a comment does"),
        _ if user.trim() != user => Err("it starts or ends with a space"),
        _ => Ok(()),
    }
}

/// Sets the `hash` of `user` in a password file's text, or with `None` removes the user. Returns the
/// new text, and whether the user was there. Every other line stays as it is.
pub fn edit(text: &[u8], user: &str, hash: Option<&Hash>) -> (Vec<u8>, bool) {
    let mut line = hash.map(|hash| format!("{user}:{hash}\n"));
    let (mut edited, mut was_there) = (Vec::new(), false);
    // A text file is written back as plain UTF-8. One with comments in another encoding keeps them.
    let decoded = crate::text::decode(text);
    let text = decoded.as_deref().map_or(text, str::as_bytes);
    let end = lines::line_end(text);
    for whole in text.split_inclusive(|byte| *byte == end) {
        let entry = str::from_utf8(whole).ok().and_then(lines::entry);
        if entry.and_then(split).is_some_and(|(name, _)| name == user) {
            was_there = true;
            edited.extend(line.take().unwrap_or_default().bytes());
        } else {
            edited.extend(whole);
            edited.extend((!whole.ends_with(b"\n")).then_some(b'\n'));
        }
    }
    edited.extend(line.unwrap_or_default().bytes());
    (edited, was_there)
}

#[cfg(test)]
mod tests;
