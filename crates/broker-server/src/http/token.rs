//! The administration token, and the sign-ins that browsers have traded it for.
//!
//! Only digests are kept. Comparing them takes the same time whatever was offered, and tells
//! nothing of the token's length.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use parking_lot::Mutex;
use ring::digest::{SHA256, SHA256_OUTPUT_LEN, digest};
use subtle::ConstantTimeEq;
use tokio::time::Instant;
use tracing::warn;

use crate::Error;

/// Long enough for a work shift.
pub(super) const SIGN_IN_LIFETIME: Duration = Duration::from_hours(12);
/// Beyond this many, a new sign-in evicts the oldest.
const MAX_SIGN_INS: usize = 256;
const MAX_FILE_BYTES: usize = 4096;
/// A shorter token gets a warning, since guesses are not rate-limited.
const SAFE_TOKEN_BYTES: usize = 16;

pub(super) struct Token {
    path: PathBuf,
    state: Mutex<State>,
}

struct State {
    token: Digest,
    /// Each cookie's digest and expiry, oldest first.
    sign_ins: VecDeque<(Digest, Instant)>,
}

struct Digest([u8; SHA256_OUTPUT_LEN]);

impl Digest {
    fn of(secret: &[u8]) -> Self {
        Self(digest(&SHA256, secret).as_ref().try_into().expect("that is its length"))
    }

    fn matches(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl Token {
    pub(super) fn load(path: &Path) -> Result<Self, Error> {
        let state = State { token: load_digest(path)?, sign_ins: VecDeque::new() };
        Ok(Self { path: path.into(), state: state.into() })
    }

    /// A new token ends every sign-in. After an error the old one stays in force.
    pub(super) fn reload(&self) -> Result<(), Error> {
        let (token, mut state) = (load_digest(&self.path)?, self.state.lock());
        if !state.token.matches(&token) {
            *state = State { token, sign_ins: VecDeque::new() };
        }
        Ok(())
    }

    pub(super) fn is(&self, offered: &[u8]) -> bool {
        Digest::of(offered).matches(&self.state.lock().token)
    }

    /// Returns a new cookie's value, if `offered` is the token.
    pub(super) fn sign_in(&self, offered: &[u8]) -> Option<String> {
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).expect("the system has randomness");
        let (offered, cookie) = (Digest::of(offered), BASE64_URL_SAFE_NO_PAD.encode(secret));
        let mut state = self.state.lock();
        if !state.token.matches(&offered) {
            return None;
        }
        if state.sign_ins.len() == MAX_SIGN_INS {
            state.sign_ins.pop_front();
        }
        let expiry = Instant::now() + SIGN_IN_LIFETIME;
        state.sign_ins.push_back((Digest::of(cookie.as_bytes()), expiry));
        Some(cookie)
    }

    pub(super) fn is_signed_in(&self, cookie: &[u8]) -> bool {
        let (cookie, now, state) = (Digest::of(cookie), Instant::now(), self.state.lock());
        state.sign_ins.iter().any(|(known, expiry)| known.matches(&cookie) && now < *expiry)
    }

    pub(super) fn sign_out(&self, cookie: &[u8]) {
        let cookie = Digest::of(cookie);
        self.state.lock().sign_ins.retain(|(known, _)| !known.matches(&cookie));
    }
}

fn load_digest(path: &Path) -> Result<Digest, Error> {
    let token = read_token(path)?;
    if token.len() < SAFE_TOKEN_BYTES {
        warn!(?path, "the admin token could be guessed; `openssl rand -hex 32` makes a good one");
    }
    Ok(Digest::of(token.as_bytes()))
}

/// The one line of a token file, without the space around it. No error quotes the file.
pub(crate) fn read_token(path: &Path) -> Result<String, Error> {
    let unusable = |reason: String| Error::file(path, reason);
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| unusable(cause.to_string()))?;
    let text = broker_runtime::text::decode(&bytes);
    Err(unusable(match text.as_deref().map(str::trim) {
        _ if bytes.len() > MAX_FILE_BYTES => format!("it is longer than {MAX_FILE_BYTES} bytes"),
        Err(cause) => cause.to_string(),
        Ok("") => "it is empty".into(),
        Ok(token) if token.contains(char::is_control) => "it must hold one line of text".into(),
        Ok(token) => return Ok(token.into()),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_sign_in_ends_with_its_lifetime_or_when_too_many_follow_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "word").unwrap();
        let token = Token::load(file.path()).unwrap();
        let cookies: Vec<_> = (0..=MAX_SIGN_INS).map(|_| token.sign_in(b"word").unwrap()).collect();
        let valid =
            || cookies.iter().filter(|cookie| token.is_signed_in(cookie.as_bytes())).count();

        tokio::time::advance(SIGN_IN_LIFETIME - Duration::from_secs(1)).await;
        assert!(valid() == MAX_SIGN_INS && !token.is_signed_in(cookies[0].as_bytes()));
        tokio::time::advance(Duration::from_secs(1)).await;
        assert_eq!(valid(), 0);
    }
}
