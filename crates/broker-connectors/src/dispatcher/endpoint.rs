//! A consumer's URL and extra headers.
//!
//! A webhook's secret may be in its password, path, query or any header. So errors here never quote
//! their input, and `Display` hides those parts of the URL.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use broker_runtime::listener::Address;
use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING, UPGRADE};
use http::uri::Scheme;
use http::{HeaderName, HeaderValue, Uri};
use percent_encoding::percent_decode_str;

use crate::envelope::POST_PATHS;

/// Shown in place of a secret, and refused as a setting so that it is never sent as one.
pub const HIDDEN: &str = "<hidden>";
const WAS_HIDDEN: &str = "`check` has hidden a part of this; write the real value";

pub(super) const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

/// A consumer's URL.
pub struct Endpoint {
    /// The URL without its user and password.
    pub(super) uri: Uri,
    /// For a URL with no path, `uri` gets `/messages`, and this gets newer mmmq's `/mmmq/messages`.
    pub(super) later_uri: Option<Uri>,
    pub(super) authorization: Option<HeaderValue>,
}

impl Endpoint {
    pub(super) fn is_tls(&self) -> bool {
        self.uri.scheme() == Some(&Scheme::HTTPS)
    }

    /// Gives a URL that had no path the path `/`, in place of mmmq's.
    pub(super) fn default_to_root(&mut self) {
        if self.later_uri.take().is_some() {
            let target = self.uri.query().map_or("/".into(), |query| format!("/?{query}"));
            let mut parts = self.uri.clone().into_parts();
            parts.path_and_query = target.parse().ok();
            self.uri = Uri::from_parts(parts).expect("only its path has changed");
        }
    }

    /// Whether this URL posts messages to a broker bound to `address`, judged without DNS.
    pub(super) fn is_ingest_at(&self, address: &Address) -> bool {
        let ip = |host: &str| match host {
            "localhost" => Some(IpAddr::from(Ipv4Addr::LOCALHOST)),
            _ => host.trim_matches(['[', ']']).parse().ok(),
        };
        let address = address.to_string();
        let Some((bound, port)) = address.rsplit_once(':') else { return false };
        let host = self.uri.host().unwrap_or_default().to_ascii_lowercase();
        let is_same_host = match ip(&host).zip(ip(bound)) {
            Some((ip, bound)) if bound.is_unspecified() => {
                (ip.is_loopback() || ip.is_unspecified()) && (ip.is_ipv4() || bound.is_ipv6())
            }
            Some((ip, bound)) => ip == bound,
            None => host == bound,
        };
        is_same_host
            && !self.is_tls()
            && port.parse() == Ok(self.uri.port_u16().unwrap_or(80))
            && POST_PATHS.contains(&self.uri.path())
    }
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(url: &str) -> Result<Self, String> {
        if url.contains(HIDDEN) {
            return Err(WAS_HIDDEN.into());
        }
        let (scheme, rest) = url.trim().split_once("://").unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase();
        if scheme != "http" && scheme != "https" {
            return Err("the URL must start with http:// or https://".into());
        }
        let (authority, target) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let (login, address) = authority.rsplit_once('@').unzip();
        let address = address.unwrap_or(authority);

        let invalid = |cause: &dyn fmt::Display| {
            format!("the URL is not valid ({cause}); percent-encode special characters")
        };
        let with_path = |path| {
            let uri = format!("{scheme}://{address}{path}{target}");
            uri.parse::<Uri>().map_err(|cause| invalid(&cause))
        };
        let (uri, later_uri) = if target.starts_with('/') {
            (with_path("")?, None)
        } else {
            (with_path(POST_PATHS[0])?, Some(with_path(POST_PATHS[1])?))
        };
        match uri.host() {
            _ if rest.contains('#') => Err(invalid(&"it has a #")),
            None | Some("") => Err(invalid(&"it has no host")),
            Some(host) if host != address && uri.port_u16().is_none_or(|port| port == 0) => {
                Err(invalid(&"the port is not a number from 1 to 65535"))
            }
            Some(_) => Ok(Self { uri, later_uri, authorization: login.map(basic_authorization) }),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://", self.uri.scheme_str().unwrap_or_default())?;
        if self.authorization.is_some() {
            write!(f, "{HIDDEN}@")?;
        }
        f.write_str(self.uri.authority().map_or("", |authority| authority.as_str()))?;
        match self.uri.path_and_query().map_or("/", |target| target.as_str()) {
            target if target == POST_PATHS[0] && self.later_uri.is_some() => Ok(()),
            target if target == "/" || POST_PATHS.contains(&target) => f.write_str(target),
            _ => write!(f, "/{HIDDEN}"),
        }
    }
}

fn basic_authorization(login: &str) -> HeaderValue {
    let mut pair = Vec::from_iter(percent_decode_str(login));
    pair.extend((!login.contains(':')).then_some(b':'));
    let value = format!("Basic {}", BASE64_STANDARD.encode(pair));
    let mut value = HeaderValue::try_from(value).expect("base64 is valid in a header");
    value.set_sensitive(true);
    value
}

/// Checks a header that is to be added to each request.
pub fn header(name: &str, value: &str) -> Result<(HeaderName, HeaderValue), String> {
    let name = HeaderName::try_from(name)
        .map_err(|_| "a header's name is empty, or has a space, colon or the like")?;
    if [CONNECTION, CONTENT_LENGTH, IDEMPOTENCY_KEY, TRANSFER_ENCODING, UPGRADE].contains(&name) {
        return Err(format!("the header {name} is the broker's to set"));
    }
    if value == HIDDEN {
        return Err(format!("{name}: {WAS_HIDDEN}"));
    }
    let mut value = HeaderValue::try_from(value.trim())
        .map_err(|_| format!("the header {name} has a line break or control character"))?;
    value.set_sensitive(true);
    Ok((name, value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_completed_and_shown_without_its_secrets() {
        for (url, requested, shown) in [
            ("http://a:8081", "http://a:8081/messages", "http://a:8081"),
            ("http://a/messages", "http://a/messages", "http://a/messages"),
            (" HTTP://a/ ", "http://a/", "http://a/"),
            ("https://[::1]", "https://[::1]/messages", "https://[::1]"),
            ("http://a/mmmq/messages", "http://a/mmmq/messages", "http://a/mmmq/messages"),
            ("http://a?key=s3", "http://a/messages?key=s3", "http://a/<hidden>"),
            ("https://a/hooks/s3", "https://a/hooks/s3", "https://a/<hidden>"),
            ("http://me:s@3@a:1", "http://a:1/messages", "http://<hidden>@a:1"),
        ] {
            let endpoint: Endpoint = url.parse().unwrap();
            assert_eq!([endpoint.uri.to_string(), endpoint.to_string()], [requested, shown]);
        }
    }

    #[test]
    fn a_brokers_own_posting_route_is_told_from_its_neighbours() {
        for (url, address, is_own) in [
            ("http://LocalHost:8080", "127.0.0.1:8080", true),
            ("http://127.0.0.1/mmmq/messages?a", "0.0.0.0:80", true),
            ("http://[::1]:1", "[::]:1", true),
            ("http://plant:1", "plant:1", true),
            ("http://localhost:8081", "127.0.0.1:8080", false),
            ("http://127.0.0.2:1", "127.0.0.1:1", false),
            ("http://[::1]:1", "0.0.0.0:1", false),
            ("http://shore:8080", "0.0.0.0:8080", false),
            ("http://192.0.2.7:8080", "0.0.0.0:8080", false),
        ] {
            let endpoint: Endpoint = url.parse().unwrap();
            assert_eq!(endpoint.is_ingest_at(&address.parse().unwrap()), is_own, "{url}");
        }
    }

    #[test]
    fn a_wrong_url_is_refused_without_being_quoted() {
        for url in [
            "s3cret",
            "ftp://s3cret",
            "http://",
            "http://:80/s3cret",
            "http://me:s3cret/@a",
            "http://me:s3cret#@a",
            "http://a:65536/s3cret",
            "http://a/s3cret b",
            "http://a/<hidden>",
        ] {
            let reason = url.parse::<Endpoint>().err().expect(url);
            assert!(!reason.contains("s3cret"), "{reason}");
        }
    }
}
