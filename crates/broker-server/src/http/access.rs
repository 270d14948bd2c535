//! Who may post, and who may administer. The two are configured separately, and the credentials of
//! one are useless for the other. Requests from another site's web page are refused for both.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use broker_runtime::auth::{Auth, Verdict};
use broker_runtime::throttle::ThrottleByAddress;
use http::HeaderMap;
use http::header::{AUTHORIZATION, COOKIE};
use mqtt_codec::Topic;
use tracing::warn;

use super::reply::{Challenge, Refusal};
use super::site::{Denial, Site, Source};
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
    log_throttle: ThrottleByAddress,
}

/// Who may call a route.
#[derive(Debug, Clone, Copy)]
pub(super) enum Audience {
    /// Anybody, from any machine: the health checks.
    Anybody,
    /// As `Administrators`, but with no token or sign-in needed: the OpenAPI description.
    Programs,
    /// As `Programs`, but `Host` must be a known name: the dashboard and sign-in.
    Browsers,
    /// Clients with the token or a sign-in, or this machine if there is no token.
    Administrators,
}

/// The user who is posting, or `None` for an anonymous post.
pub(super) struct Poster(pub(super) Option<String>);

impl Access {
    pub(super) fn admit(
        &self,
        audience: Audience,
        peer: SocketAddr,
        headers: &HeaderMap,
    ) -> Result<(), Refusal> {
        let source = match audience {
            Audience::Browsers => Source::of(headers).allowing_links(),
            _ => Source::of(headers),
        };
        self.site.check_origin(&source)?;
        match (audience, &self.token) {
            (Audience::Anybody, _) => Ok(()),
            (_, None) => source.check_local(peer.ip()).map_err(|denial| {
                let advice =
                    "without an admin_token_file in [http], this answers on loopback alone";
                Refusal::forbidden(format!("{denial}; {advice}"))
            }),
            (Audience::Programs, Some(_)) => Ok(self.site.check_name_of_program(&source)?),
            (Audience::Browsers, Some(_)) => Ok(self.site.check_name(&source)?),
            (Audience::Administrators, Some(token)) => {
                self.site.check_name_of_program(&source)?;
                match credentials(headers, "Bearer") {
                    Some(offered) if token.is(offered) => Ok(()),
                    Some(_) => Err(self.wrong_token(peer)),
                    None if cookies(headers).any(|cookie| token.is_signed_in(cookie)) => {
                        Ok(self.site.check_name(&source)?)
                    }
                    None => Err(Refusal::unauthorized(
                        Challenge::Bearer,
                        "this takes the admin token, as Authorization: Bearer TOKEN, or a sign-in",
                    )),
                }
            }
        }
    }

    /// Runs before the body is read, so that a refused post takes no memory.
    pub(super) async fn admit_poster(
        &self,
        peer: SocketAddr,
        headers: &HeaderMap,
    ) -> Result<Poster, Refusal> {
        let source = Source::of(headers);
        self.site.check_origin(&source)?;
        // If the broker has no passwords, any credentials were meant for a proxy, and are ignored.
        if let Some(login) = credentials(headers, "Basic").filter(|_| self.auth.has_passwords()) {
            self.site.check_name_of_program(&source)?;
            return Box::pin(self.log_in(login, peer)).await;
        }
        if self.allows_anonymous_posts {
            self.site.check_name_of_program(&source)?;
            return Ok(Poster(None));
        }
        match source.check_local(peer.ip()) {
            Ok(()) if self.auth.allows_anonymous() => Ok(Poster(None)),
            Err(denial) if !self.auth.has_passwords() => {
                let advice = "allow_anonymous = true in [http] opens posting to it";
                Err(Refusal::forbidden(format!("{denial}; {advice}")))
            }
            _ => Err(Refusal::unauthorized(
                Challenge::Basic,
                "posting takes a user and a password, by Basic authentication",
            )),
        }
    }

    async fn log_in(&self, login: &[u8], peer: SocketAddr) -> Result<Poster, Refusal> {
        let refuse = |cause| Err(self.refuse_credentials(Challenge::Basic, cause, peer));
        let login = BASE64_STANDARD.decode(login).unwrap_or_default();
        let mut parts = login.splitn(2, |byte| *byte == b':');
        let (Some(Ok(user)), Some(password)) = (parts.next().map(str::from_utf8), parts.next())
        else {
            return refuse("the credentials are not USER:PASSWORD in base64");
        };
        match self.auth.verify(user, password, peer).await {
            Verdict::Accepted => Ok(Poster(Some(user.into()))),
            Verdict::Refused => refuse("the user or the password is wrong"),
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
        Refusal::forbidden(cause)
    }

    pub(super) fn wrong_token(&self, peer: SocketAddr) -> Refusal {
        self.refuse_credentials(Challenge::Bearer, "the admin token is wrong", peer)
    }

    /// Counts and logs a failed login. The user name is not logged: it may be a misplaced password.
    fn refuse_credentials(&self, challenge: Challenge, cause: &str, peer: SocketAddr) -> Refusal {
        self.refusals.wrong_credentials.fetch_add(1, Ordering::Relaxed);
        if let Some(times) = self.refusals.log_throttle.due(peer.ip()) {
            warn!(%peer, times, "refused an HTTP request: {cause}");
        }
        Refusal::unauthorized(challenge, cause)
    }
}

impl From<Denial> for Refusal {
    fn from(denial: Denial) -> Self {
        Self::forbidden(denial)
    }
}

fn credentials<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a [u8]> {
    let (named, rest) = headers.get(AUTHORIZATION)?.as_bytes().split_at_checked(scheme.len())?;
    (named.eq_ignore_ascii_case(scheme.as_bytes()) && rest.starts_with(b" "))
        .then(|| rest.trim_ascii())
}

/// The name includes the port, since browsers share cookies between the ports of a host.
pub(super) fn cookie_name(headers: &HeaderMap) -> String {
    Source::of(headers).port().map_or("holdfast".into(), |port| format!("holdfast_{port}"))
}

/// Every value of the sign-in cookie. All are tried, since a sibling domain can set one of its own.
pub(super) fn cookies(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let start = cookie_name(headers) + "=";
    let lines = headers.get_all(COOKIE).iter();
    lines
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b';'))
        .filter_map(move |pair| pair.trim_ascii().strip_prefix(start.as_bytes()))
}
