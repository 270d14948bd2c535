//! Where a request comes from, by its headers: the defence against CSRF and DNS rebinding.
//!
//! A browser can be made to send a request by any site that it shows. It then names that site in
//! `Origin` or `Sec-Fetch-Site`. A site can also point its own name at this broker, and so seem to be
//! the broker's own page: DNS rebinding. Only `Host` gives that away, so a browser must use a name
//! that nobody else controls: an address, `localhost`, or one that the operator has listed.

use std::net::IpAddr;

use broker_runtime::network::{is_loopback_name, is_proxy_header, parse_ip, split_port};
use http::{HeaderMap, HeaderValue};

/// Why a request is refused, whatever credentials it has.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(super) enum Denial {
    #[error("the request comes from another site's web page")]
    OtherSite,
    #[error("the request is addressed to a name that is not among the hosts in [http]")]
    UnknownName,
    #[error("the request comes from another machine")]
    OtherMachine,
    #[error("the request came through a proxy")]
    Forwarded,
    #[error("the request is not addressed to localhost or a loopback address")]
    OtherName,
}

/// The host names under which this port serves its pages.
#[derive(Debug)]
pub(super) struct Site {
    pub(super) hosts: Vec<String>,
    pub(super) is_tls: bool,
    /// The port listens on loopback alone, so even programs must use a known name.
    pub(super) is_loopback: bool,
}

/// The headers that show a request's source. One that is repeated or is not text reads as empty,
/// which passes no check.
#[derive(Debug, Default)]
pub(super) struct Source<'a> {
    host: Option<&'a str>,
    origin: Option<&'a str>,
    fetch_site: Option<&'a str>,
    fetch_destination: Option<&'a str>,
    is_forwarded: bool,
}

impl<'a> Source<'a> {
    pub(super) fn of(headers: &'a HeaderMap) -> Self {
        let note = |field: &mut Option<&'a str>, value: &'a HeaderValue| {
            *field = Some(value.to_str().ok().filter(|_| field.is_none()).unwrap_or(""));
        };
        let mut source = Self::default();
        for (name, value) in headers {
            match name.as_str() {
                "host" => note(&mut source.host, value),
                "origin" => note(&mut source.origin, value),
                "sec-fetch-site" => note(&mut source.fetch_site, value),
                "sec-fetch-dest" => note(&mut source.fetch_destination, value),
                name => source.is_forwarded |= is_proxy_header(name),
            }
        }
        source
    }

    /// Checks that the client is on this machine. A loopback peer is not enough: it may be a proxy.
    pub(super) fn check_local(&self, peer: IpAddr) -> Result<(), Denial> {
        if !peer.to_canonical().is_loopback() {
            Err(Denial::OtherMachine)
        } else if self.is_forwarded {
            Err(Denial::Forwarded)
        } else if !self.host.is_none_or(|host| is_loopback_name(split_port(host).0)) {
            Err(Denial::OtherName)
        } else {
            Ok(())
        }
    }

    /// Allows following a link from another site, which cannot read the page that opens.
    pub(super) fn allowing_links(mut self) -> Self {
        if self.fetch_destination == Some("document") {
            self.fetch_site = None;
        }
        self
    }

    /// The port that the client asked for, which a tunnel or a proxy may have changed.
    pub(super) fn port(&self) -> Option<u16> {
        split_port(self.host?).1
    }

    /// Whether the browser loaded the page over HTTPS, perhaps through a proxy.
    pub(super) fn is_from_secure_page(&self) -> bool {
        self.origin.is_some_and(|origin| origin.starts_with("https://"))
    }
}

impl Site {
    pub(super) fn check_origin(&self, source: &Source<'_>) -> Result<(), Denial> {
        let is_own_page = |origin: &str| {
            let plain = origin.strip_prefix("http://").filter(|_| !self.is_tls);
            let site = plain.or(origin.strip_prefix("https://"));
            site.is_some_and(|site| source.host == Some(site) && self.knows(site))
        };
        let is_own = source.origin.is_none_or(is_own_page)
            && source.fetch_site.is_none_or(|site| matches!(site, "same-origin" | "none"));
        if is_own { Ok(()) } else { Err(Denial::OtherSite) }
    }

    /// Requires a known host name, for the routes that only browsers use.
    pub(super) fn check_name(&self, source: &Source<'_>) -> Result<(), Denial> {
        if source.host.is_none_or(|host| self.knows(host)) {
            Ok(())
        } else {
            Err(Denial::UnknownName)
        }
    }

    /// Lets a non-browser client on another machine use any `Host`. A page that uses DNS rebinding
    /// gains nothing: its posts carry `Origin`, and it has no token to read with.
    pub(super) fn check_name_of_program(&self, source: &Source<'_>) -> Result<(), Denial> {
        if self.is_loopback || source.fetch_site.is_some() {
            self.check_name(source)
        } else {
            Ok(())
        }
    }

    fn knows(&self, host: &str) -> bool {
        let name = split_port(host).0;
        parse_ip(name).is_some()
            || is_loopback_name(name)
            || self.hosts.iter().any(|known| known.eq_ignore_ascii_case(name))
    }
}

#[cfg(test)]
mod tests {
    use super::Denial::*;
    use super::*;

    fn headers(lines: &str) -> HeaderMap {
        let pairs = lines.split_whitespace().filter_map(|line| line.split_once('='));
        pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn this_machine_is_a_loopback_peer_that_uses_a_loopback_name_and_is_no_proxy() {
        for (peer, lines, denial) in [
            ("127.0.0.1", "host=127.0.0.1:8080", None),
            ("::ffff:127.0.0.1", "host=LocalHost", None),
            ("::1", "host=[::1]:8080", None),
            ("::1", "host=[::1]", None),
            ("127.0.0.1", "", None),
            ("192.0.2.7", "host=localhost", Some(OtherMachine)),
            ("::ffff:192.0.2.7", "host=broker.example", Some(OtherMachine)),
            ("127.0.0.1", "host=localhost x-forwarded-for=192.0.2.7", Some(Forwarded)),
            ("127.0.0.1", "host=localhost x-forwarded-proto=https", Some(Forwarded)),
            ("127.0.0.1", "host=broker.example", Some(OtherName)),
            ("127.0.0.1", "host=localhost.example", Some(OtherName)),
            ("127.0.0.1", "host=localhost:80@site.example", Some(OtherName)),
            ("127.0.0.1", "host=localhost host=broker.example", Some(OtherName)),
            ("127.0.0.1", "host=broker.example host=localhost", Some(OtherName)),
        ] {
            let found = Source::of(&headers(lines)).check_local(peer.parse().unwrap());
            assert_eq!(found.err(), denial, "{peer} {lines}");
        }
    }

    #[test]
    fn a_page_is_the_brokers_own_only_under_a_name_that_nobody_else_controls() {
        let site =
            |is_tls| Site { hosts: vec!["Broker.example".into()], is_tls, is_loopback: false };
        for (lines, over_http, over_tls) in [
            ("host=any.example", true, true),
            ("host=[::1]:8080 origin=http://[::1]:8080 sec-fetch-site=same-origin", true, false),
            ("host=192.0.2.1:8080 origin=https://192.0.2.1:8080", true, true),
            ("host=broker.example origin=https://broker.example", true, true),
            ("host=localhost:8080 origin=http://localhost:3000", false, false),
            ("host=localhost origin=null", false, false),
            ("host=localhost sec-fetch-site=cross-site", false, false),
            ("host=broker.example sec-fetch-site=same-site", false, false),
            ("host=rebound.example origin=https://rebound.example", false, false),
            ("host=127.0.0.1.example origin=https://127.0.0.1.example", false, false),
            ("origin=https://localhost", false, false),
        ] {
            let is_own = |is_tls| site(is_tls).check_origin(&Source::of(&headers(lines))).is_ok();
            assert_eq!((is_own(false), is_own(true)), (over_http, over_tls), "{lines}");
        }
    }
}
