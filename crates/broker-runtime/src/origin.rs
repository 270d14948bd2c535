//! Tells other sites' web pages from programs, by the `Origin` of a WebSocket handshake.
//!
//! A browser lets any page open a WebSocket to any address, from the user's machine and with the
//! user's client certificate. It does name the page's site in `Origin`, which a page cannot change.

use std::sync::Arc;

use http::header::{HOST, ORIGIN, USER_AGENT};
use http::{HeaderMap, HeaderName};
use parking_lot::RwLock;

use crate::network::{is_loopback_name, is_proxy_header, split_port};

/// A listener's `origins`, if it has them. Clones share one list, which a reload replaces.
#[derive(Clone, Default)]
pub(crate) struct Origins(Arc<RwLock<Option<Vec<String>>>>);

/// Another site's web page.
pub(crate) struct Page {
    /// As the browser sent it. Empty if the header was repeated or was not text.
    origin: String,
    origins: Origins,
}

/// What a listener's `origins` say of a [`Page`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Listing {
    /// The page is treated like any non-browser client.
    Listed,
    /// The page may not connect at all.
    Excluded,
    /// The listener has no `origins`.
    NoList,
}

struct Origin<'a> {
    scheme: &'a str,
    name: &'a str,
    /// `None` for the scheme's default port.
    port: Option<u16>,
}

impl Origins {
    pub(crate) fn set(&self, origins: Option<Vec<String>>) {
        *self.0.write() = origins;
    }

    pub(crate) fn is_set(&self) -> bool {
        self.0.read().is_some()
    }

    /// The web page that sent a handshake. `None` for a program, and for a page that counts as the
    /// broker's own: one from localhost in a browser on this machine, or one from the TLS host itself.
    pub(crate) fn page(&self, headers: &HeaderMap, is_local: bool, is_tls: bool) -> Option<Page> {
        let text = header(headers, ORIGIN)?;
        let is_own = Origin::parse(text).is_some_and(|origin| {
            let (host, port) = split_port(header(headers, HOST).unwrap_or_default());
            let is_same_host = !host.is_empty() && origin.name.eq_ignore_ascii_case(host);
            // Many client libraries repeat the broker's address as their origin. So does a page
            // that uses DNS rebinding, but a page cannot hide its browser's User-Agent.
            let is_usual = |port: Option<u16>| port.is_none_or(|port| matches!(port, 80 | 443));
            let is_same_port = origin.port == port || (is_usual(origin.port) && is_usual(port));
            let is_browser = header(headers, USER_AGENT).is_some_and(|ua| ua.contains("Mozilla/"));
            (is_local && is_loopback_name(origin.name))
                || (is_same_host && is_tls && origin.scheme == "https")
                || (is_same_host && is_same_port && !is_browser)
        });
        (!is_own).then(|| Page { origin: text.into(), origins: self.clone() })
    }
}

impl Page {
    pub(crate) fn exclusion(&self) -> String {
        format!("the web page's site, {:?}, is not among the listener's origins", self.origin)
    }

    pub(crate) fn listing(&self) -> Listing {
        let Some(listed) = &*self.origins.0.read() else { return Listing::NoList };
        let mut listed = listed.iter().filter_map(|text| Origin::parse(text));
        match Origin::parse(&self.origin) {
            Some(origin) if listed.any(|other| other.is(&origin)) => Listing::Listed,
            _ => Listing::Excluded,
        }
    }
}

/// Whether a handshake is addressed to this machine by a loopback name, with no proxy on the way.
pub(crate) fn is_direct(headers: &HeaderMap) -> bool {
    !headers.keys().any(|name| is_proxy_header(name.as_str()))
        && header(headers, HOST).is_none_or(|host| is_loopback_name(split_port(host).0))
}

/// Checks an entry of `origins`.
pub fn check_origin(text: &str) -> Result<(), &'static str> {
    Origin::parse(text).map(drop).ok_or(match text {
        "null" => "origins cannot hold \"null\", since any site's page can have that origin",
        _ => "each of origins is SCHEME://HOST[:PORT], as in \"https://app.example\", with no path or *",
    })
}

impl<'a> Origin<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (scheme, rest) = text.trim().split_once("://")?;
        // An address bar shows a slash at the end, and people paste that.
        let (name, port) = split_port(rest.strip_suffix('/').unwrap_or(rest));
        let is_plain = |part: &str, others: &[u8]| {
            part.bytes().all(|byte| byte.is_ascii_alphanumeric() || others.contains(&byte))
        };
        let is_name = match name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) {
            Some(address) => is_plain(address, b":."),
            None => is_plain(name, b".-_") && name.is_empty() == (scheme == "file"),
        };
        let is_default = |port: &u16| match port {
            80 => scheme.eq_ignore_ascii_case("http"),
            443 => scheme.eq_ignore_ascii_case("https"),
            _ => false,
        };
        let port = port.filter(|port| !is_default(port));
        (is_name && !scheme.is_empty() && is_plain(scheme, b"+-.")).then_some(Self {
            scheme,
            name,
            port,
        })
    }

    fn is(&self, other: &Origin<'_>) -> bool {
        self.scheme.eq_ignore_ascii_case(other.scheme)
            && self.name.eq_ignore_ascii_case(other.name)
            && self.port == other.port
    }
}

/// A header that is repeated or is not text reads as empty, which matches nothing.
fn header(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    let mut values = headers.get_all(name).into_iter();
    Some(values.next()?.to_str().ok().filter(|_| values.next().is_none()).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(lines: &str) -> HeaderMap {
        let pairs = lines.split_whitespace().filter_map(|line| line.split_once('='));
        pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn programs_and_the_brokers_own_pages_are_told_from_other_sites() {
        // Whether it is another site's page: from this machine, from another, and from that over TLS.
        for (lines, expected) in [
            ("host=localhost:9", [false; 3]),
            ("host=b.example:9 origin=http://b.example:9 user-agent=paho", [false; 3]),
            ("host=b.example:443 origin=https://B.example", [false; 3]),
            ("host=b.example:9 origin=http://b.example:9 user-agent=Mozilla/5.0", [true; 3]),
            ("host=b.example:9 origin=https://b.example", [true, true, false]),
            ("host=127.0.0.1:9 origin=http://localhost:3000", [false, true, true]),
            ("host=localhost:9 origin=http://[::1]:3000", [false, true, true]),
            ("host=localhost:9 origin=http://localhost.example", [true; 3]),
            ("host=localhost:9 origin=http://localhost:9@site.example", [true; 3]),
            ("host=localhost:9 origin=null", [true; 3]),
            ("host=localhost:9 origin=file://", [true; 3]),
            ("host=localhost:9 origin=http://localhost origin=http://site.example", [true; 3]),
            ("origin=file://", [true; 3]),
        ] {
            let is_other =
                |(is_local, is_tls)| Origins::default().page(&headers(lines), is_local, is_tls);
            let found = [(true, false), (false, false), (false, true)].map(is_other);
            assert_eq!(found.map(|page| page.is_some()), expected, "{lines}");
        }
    }

    #[test]
    fn a_listed_origin_matches_in_scheme_host_and_port_however_it_is_spelled() {
        let origins = Origins::default();
        origins.set(Some(vec!["HTTPS://App.example:443/".into(), "file://".into()]));
        for (origin, expected) in [
            ("https://app.example", Listing::Listed),
            ("file://", Listing::Listed),
            ("http://app.example", Listing::Excluded),
            ("https://app.example:8443", Listing::Excluded),
            ("https://app.example.org", Listing::Excluded),
            ("null", Listing::Excluded),
        ] {
            let page = origins.page(&headers(&format!("origin={origin}")), true, true).unwrap();
            assert_eq!(page.listing(), expected, "{origin}");
        }
        for wrong in ["null", "*", "app.example", "https://*.example", "https://a/b", "https://"] {
            assert!(check_origin(wrong).is_err(), "{wrong}");
        }
    }
}
