//! Who may use the page.
//!
//! Without a token, only this machine may. Any site open in a local browser could send requests
//! too, so a request must name a loopback host (which stops DNS rebinding) and must not be
//! cross-origin. With a token, everyone must give it. The token is never a cookie, so no other site
//! can make a browser send it.

use std::net::{IpAddr, SocketAddr};

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN, WWW_AUTHENTICATE};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};

const HEADERS: [(&str, &str); 6] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'",
    ),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
    ("cache-control", "no-store"),
];

#[derive(Clone, Copy)]
pub(super) struct Access {
    /// Hashes are compared, so that timing reveals nothing about the token.
    token_hash: Option<[u8; 32]>,
}

#[derive(Debug, PartialEq, Eq)]
enum Denial {
    OtherMachine,
    OtherName,
    OtherSite,
    NoToken,
}

pub(super) async fn guard(
    State(access): State<Access>,
    Extension(peer): Extension<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    let forbidden = |why: &'static str| (StatusCode::FORBIDDEN, why).into_response();
    let locked = |body: Response| {
        (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], body).into_response()
    };
    let response = match (access.check(peer.ip(), request.headers()), request.uri().path()) {
        (Ok(()), _) | (Err(Denial::NoToken), "/page.css" | "/page.js") => next.run(request).await,
        // The page holds no data, and asks for the token.
        (Err(Denial::NoToken), "/") => locked(super::INDEX.into_response()),
        (Err(Denial::NoToken), _) => locked("the token is missing or wrong".into_response()),
        (Err(Denial::OtherMachine), _) => forbidden("other machines need `serve --token-file`"),
        (Err(Denial::OtherName), _) => {
            forbidden("use localhost or 127.0.0.1, or `serve --token-file`")
        }
        (Err(Denial::OtherSite), _) => {
            forbidden("other sites may not use this page: type its address")
        }
    };
    (HEADERS, response).into_response()
}

impl Access {
    pub(super) fn new(token: Option<&str>) -> Self {
        Self { token_hash: token.map(|token| Sha256::digest(token).into()) }
    }

    fn check(self, peer: IpAddr, headers: &HeaderMap) -> Result<(), Denial> {
        let header = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let host = header(HOST.as_str()).unwrap_or_default();
        let is_own = |origin: &str| origin.split_once("://").is_some_and(|(_, name)| name == host);
        if !header(ORIGIN.as_str()).is_none_or(is_own)
            || !matches!(header("sec-fetch-site"), None | Some("same-origin" | "none"))
        {
            return Err(Denial::OtherSite);
        }
        let given = header(AUTHORIZATION.as_str()).and_then(|value| value.strip_prefix("Bearer "));
        match self.token_hash {
            Some(hash) if given.is_some_and(|given| Sha256::digest(given)[..] == hash) => Ok(()),
            Some(_) => Err(Denial::NoToken),
            None if !peer.to_canonical().is_loopback() => Err(Denial::OtherMachine),
            None if !names_this_machine(host) => Err(Denial::OtherName),
            None => Ok(()),
        }
    }
}

fn names_this_machine(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const HERE: (&str, &str) = ("host", "127.0.0.1:8090");
    const TOKEN: &str = "0123456789abcdef";

    fn check(
        token: Option<&str>,
        peer: &str,
        headers: &[(&'static str, &str)],
    ) -> Result<(), Denial> {
        let headers =
            headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        Access::new(token).check(peer.parse().unwrap(), &headers.collect())
    }

    #[test]
    fn without_a_token_only_this_machine_by_its_own_name_gets_in() {
        for (peer, host, outcome) in [
            ("127.0.0.1", "127.0.0.1:8090", Ok(())),
            ("::ffff:127.0.0.1", "LOCALHOST", Ok(())),
            ("::1", "[::1]:8090", Ok(())),
            ("192.0.2.7", "localhost", Err(Denial::OtherMachine)),
            ("127.0.0.1", "rebound.example:8090", Err(Denial::OtherName)),
            ("127.0.0.1", "localhost.example", Err(Denial::OtherName)),
            ("127.0.0.1", "", Err(Denial::OtherName)),
        ] {
            assert_eq!(check(None, peer, &[("host", host)]), outcome, "{peer} {host}");
        }
    }

    #[test]
    fn another_site_is_refused_even_on_this_machine() {
        for header in [
            ("origin", "http://other.example"),
            ("origin", "http://127.0.0.1:3000"),
            ("origin", "null"),
            ("sec-fetch-site", "cross-site"),
            ("sec-fetch-site", "same-site"),
        ] {
            assert_eq!(check(None, "127.0.0.1", &[HERE, header]), Err(Denial::OtherSite));
        }
        assert_eq!(check(None, "127.0.0.1", &[HERE, ("origin", "http://127.0.0.1:8090")]), Ok(()));
    }

    #[test]
    fn with_a_token_everyone_needs_it_and_it_is_enough() {
        let given =
            |peer, value| check(Some(TOKEN), peer, &[("host", "shore"), ("authorization", value)]);
        assert_eq!(given("192.0.2.7", "Bearer 0123456789abcdef"), Ok(()));
        assert_eq!(given("192.0.2.7", "Bearer 0123456789abcde"), Err(Denial::NoToken));
        assert_eq!(check(Some(TOKEN), "127.0.0.1", &[HERE]), Err(Denial::NoToken));
    }
}
