//! Who may post, and who may administer. Each is opened by itself, and neither's credentials are of
//! any use for the other. No other site's page gets into either.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use broker_runtime::auth::{Auth, Verdict};
use broker_runtime::throttle::ThrottleByAddress;
use http::header::{AUTHORIZATION, COOKIE};
use http::{HeaderMap, StatusCode};
use mqtt_codec::Topic;
use tracing::warn;

use super::reply::{Challenge, Refusal};
use super::site::{Denial, Site, Visit};
use super::token::Token;

pub(super) struct Access {
    pub(super) site: Site,
    pub(super) token: Option<Token>,
    pub(super) auth: Auth,
    pub(super) allows_anonymous_posts: bool,
    pub(super) refusals: Refusals,
}

#[derive(Default)]
pub(super) struct Refusals {
    pub(super) wrong_credentials: AtomicU64,
    pub(super) forbidden_posts: AtomicU64,
    lines: ThrottleByAddress,
}

/// Whom a route answers.
#[derive(Debug, Clone, Copy)]
pub(super) enum Audience {
    /// Health checks.
    Anybody,
    /// Whoever could administer, given the token: what it takes to find out how.
    Visitors,
    /// The same, in a browser: the dashboard's files and the sign-in.
    Browsers,
    Administrators,
}

/// Whoever has been let in to post: a user, or nobody in particular.
pub(super) struct Poster(pub(super) Option<String>);

impl Access {
    pub(super) fn admit(
        &self,
        audience: Audience,
        peer: SocketAddr,
        headers: &HeaderMap,
    ) -> Result<(), Refusal> {
        let visit = match audience {
            Audience::Browsers => Visit::of(headers).allowing_links(),
            _ => Visit::of(headers),
        };
        self.site.check_origin(&visit)?;
        match (audience, &self.token) {
            (Audience::Anybody, _) => Ok(()),
            (_, None) => visit.check_local(peer.ip()).map_err(|denial| {
                let advice =
                    "without an admin_token_file in [http], this answers on loopback alone";
                Refusal::new(StatusCode::FORBIDDEN, format!("{denial}; {advice}"))
            }),
            (Audience::Visitors, Some(_)) => Ok(self.site.check_name_of_program(&visit)?),
            (Audience::Browsers, Some(_)) => Ok(self.site.check_name(&visit)?),
            (Audience::Administrators, Some(token)) => {
                self.site.check_name_of_program(&visit)?;
                match credentials(headers, "Bearer") {
                    Some(offered) if token.is(offered) => Ok(()),
                    Some(_) => Err(self.wrong_token(peer)),
                    None if cookies(headers).any(|cookie| token.is_signed_in(cookie)) => {
                        Ok(self.site.check_name(&visit)?)
                    }
                    None => Err(Refusal::unauthorized(
                        Challenge::Bearer,
                        "this takes the admin token, as Authorization: Bearer TOKEN, or a sign-in",
                    )),
                }
            }
        }
    }

    /// Decided before the body is read, so that a stranger's costs no memory.
    pub(super) async fn admit_poster(
        &self,
        peer: SocketAddr,
        headers: &HeaderMap,
    ) -> Result<Poster, Refusal> {
        let visit = Visit::of(headers);
        self.site.check_origin(&visit)?;
        // With no passwords, credentials are meant for some proxy on the way, and prove nothing.
        if let Some(login) = credentials(headers, "Basic").filter(|_| self.auth.has_passwords()) {
            self.site.check_name_of_program(&visit)?;
            return Box::pin(self.log_in(login, peer)).await;
        }
        if self.allows_anonymous_posts {
            self.site.check_name_of_program(&visit)?;
            return Ok(Poster(None));
        }
        match visit.check_local(peer.ip()) {
            Ok(()) if self.auth.allows_anonymous() => Ok(Poster(None)),
            Err(denial) if !self.auth.has_passwords() => {
                let advice = "allow_anonymous = true in [http] opens posting to it";
                Err(Refusal::new(StatusCode::FORBIDDEN, format!("{denial}; {advice}")))
            }
            _ => Err(Refusal::unauthorized(
                Challenge::Basic,
                "posting takes a user and a password, by Basic authentication",
            )),
        }
    }

    async fn log_in(&self, login: &[u8], peer: SocketAddr) -> Result<Poster, Refusal> {
        let login = BASE64_STANDARD.decode(login).unwrap_or_default();
        let mut parts = login.splitn(2, |byte| *byte == b':');
        let (Some(Ok(user)), Some(password)) = (parts.next().map(str::from_utf8), parts.next())
        else {
            return Err(self.wrong(
                Challenge::Basic,
                "the credentials are not USER:PASSWORD in base64",
                peer,
            ));
        };
        match self.auth.verify(user, password, peer).await {
            Verdict::Accepted => Ok(Poster(Some(user.into()))),
            Verdict::Refused => {
                Err(self.wrong(Challenge::Basic, "the user or the password is wrong", peer))
            }
            _ => Err(Refusal::busy("the password cannot be checked just now")),
        }
    }

    pub(super) fn admit_topic(&self, poster: &Poster, topic: Topic<'_>) -> Result<(), Refusal> {
        if self.auth.may_publish(poster.0.as_deref(), topic) {
            Ok(())
        } else {
            Err(self.forbid_post("the ACL does not allow this post's topic"))
        }
    }

    pub(super) fn forbid_post(&self, cause: impl ToString) -> Refusal {
        self.refusals.forbidden_posts.fetch_add(1, Ordering::Relaxed);
        Refusal::new(StatusCode::FORBIDDEN, cause)
    }

    pub(super) fn wrong_token(&self, peer: SocketAddr) -> Refusal {
        self.wrong(Challenge::Bearer, "the admin token is wrong", peer)
    }

    /// The log gets no part of what was offered: even a user name may be a misplaced password.
    fn wrong(&self, challenge: Challenge, cause: &str, peer: SocketAddr) -> Refusal {
        self.refusals.wrong_credentials.fetch_add(1, Ordering::Relaxed);
        if let Some(times) = self.refusals.lines.due(peer.ip()) {
            warn!(%peer, times, "refused an HTTP request: {cause}");
        }
        Refusal::unauthorized(challenge, cause)
    }
}

impl From<Denial> for Refusal {
    fn from(denial: Denial) -> Self {
        Self::new(StatusCode::FORBIDDEN, denial)
    }
}

fn credentials<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a [u8]> {
    let (named, rest) = headers.get(AUTHORIZATION)?.as_bytes().split_at_checked(scheme.len())?;
    (named.eq_ignore_ascii_case(scheme.as_bytes()) && rest.starts_with(b" "))
        .then(|| rest.trim_ascii())
}

/// Browsers share cookies between a host's ports, so two brokers there need two names.
pub(super) fn cookie_name(headers: &HeaderMap) -> String {
    Visit::of(headers).port().map_or("holdfast".into(), |port| format!("holdfast_{port}"))
}

/// The values that claim to be a sign-in. A neighbouring site can add one, but not take one's place.
pub(super) fn cookies(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let start = cookie_name(headers) + "=";
    let lines = headers.get_all(COOKIE).iter();
    lines
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b';'))
        .filter_map(move |pair| pair.trim_ascii().strip_prefix(start.as_bytes()))
}
