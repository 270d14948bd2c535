//! Where a listener listens, and what it speaks there.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::{fmt, io};

use super::ListenError;

/// A listener's URL: `tcp://` or `tls://HOST[:PORT]`, `ws://` or `wss://HOST[:PORT][/PATH]`.
///
/// The ports default to 1883, 8883, 80 and 443, and 0 picks a free one. A WebSocket listener with
/// no path accepts every path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListenUrl {
    transport: Transport,
    is_tls: bool,
    address: Address,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Transport {
    Tcp,
    WebSocket { path: Option<String> },
}

impl ListenUrl {
    /// The host and port.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Whether it is `tls://` or `wss://`.
    pub fn is_tls(&self) -> bool {
        self.is_tls
    }

    /// Whether it is `ws://` or `wss://`.
    pub fn is_websocket(&self) -> bool {
        matches!(self.transport, Transport::WebSocket { .. })
    }

    /// Reads `0.0.0.0` as every IPv4 and IPv6 interface, as Go programs such as Hrotti do.
    pub fn into_dual_stack(mut self) -> Self {
        if self.address.host == Host::Ip(Ipv4Addr::UNSPECIFIED.into()) {
            self.address.host = Host::Ip(Ipv6Addr::UNSPECIFIED.into());
        }
        self
    }

    /// The one path that a WebSocket listener accepts, if it does not accept all.
    pub(super) fn path(&self) -> Option<&str> {
        match &self.transport {
            Transport::Tcp => None,
            Transport::WebSocket { path } => path.as_deref(),
        }
    }

    pub(super) fn bound_to(&self, address: SocketAddr) -> Self {
        Self { address: address.into(), ..self.clone() }
    }
}

impl Default for ListenUrl {
    /// Port 1883, on every IPv4 interface.
    fn default() -> Self {
        let address = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 1883)).into();
        Self { transport: Transport::Tcp, is_tls: false, address }
    }
}

impl FromStr for ListenUrl {
    type Err = ListenError;

    fn from_str(url: &str) -> Result<Self, ListenError> {
        let invalid = |reason| ListenError::Invalid { url: url.to_owned(), reason };
        let (scheme, rest) = url.trim().split_once("://").unwrap_or_default();
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let path = (path.len() > 1).then(|| path.to_owned());
        let (transport, is_tls, default_port) = match scheme.to_ascii_lowercase().as_str() {
            "tcp" | "tls" if path.is_some() => {
                return Err(invalid("only a ws:// or wss:// URL has a path"));
            }
            "tcp" => (Transport::Tcp, false, 1883),
            "tls" => (Transport::Tcp, true, 8883),
            "ws" => (Transport::WebSocket { path }, false, 80),
            "wss" => (Transport::WebSocket { path }, true, 443),
            _ => return Err(invalid("the URL must start with tcp://, tls://, ws:// or wss://")),
        };
        if rest.contains(['?', '#']) {
            return Err(invalid("a listener's URL has no query or fragment"));
        }
        let address = Address::parse(authority, Some(default_port)).map_err(invalid)?;
        if !rest.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(invalid("spaces and non-ASCII letters in a path must be percent-encoded"));
        }
        Ok(Self { transport, is_tls, address })
    }
}

impl fmt::Display for ListenUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (stream, websocket) = if self.is_tls { ("tls", "wss") } else { ("tcp", "ws") };
        match &self.transport {
            Transport::Tcp => write!(f, "{stream}://{}", self.address),
            Transport::WebSocket { path } => {
                write!(f, "{websocket}://{}{}", self.address, path.as_deref().unwrap_or_default())
            }
        }
    }
}

/// A host and port to bind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    host: Host,
    port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Host {
    Ip(IpAddr),
    Name(String),
}

impl Address {
    fn parse(text: &str, default_port: Option<u16>) -> Result<Self, &'static str> {
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !text.ends_with(']') => (host, Some(port)),
            _ => (text, None),
        };
        let in_name = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let host = if let Some(Ok(ip)) = bracketed.map(str::parse::<Ipv6Addr>) {
            Host::Ip(ip.into())
        } else if let Ok(ip) = host.parse::<Ipv4Addr>() {
            Host::Ip(ip.into())
        } else if host.is_empty() && port.is_some() {
            // `:1883` is how Go programs, Hrotti among them, say "every interface".
            Host::Ip(Ipv4Addr::UNSPECIFIED.into())
        } else if host.bytes().all(in_name) && host.bytes().any(|byte| byte.is_ascii_alphabetic()) {
            Host::Name(host.to_ascii_lowercase())
        } else {
            return Err("expected HOST:PORT, where HOST is a name, an IPv4 address or [IPv6]");
        };
        let port = match port {
            Some(port) => port.parse().map_err(|_| "the port must be a number from 0 to 65535")?,
            None => default_port.ok_or("the port is missing")?,
        };
        Ok(Self { host, port })
    }

    /// Whether only this machine can connect, as far as can be told without a look-up.
    pub fn is_loopback(&self) -> bool {
        match &self.host {
            Host::Ip(ip) => ip.to_canonical().is_loopback(),
            Host::Name(name) => name == "localhost",
        }
    }

    /// The one address to bind. A name's IPv4 address is preferred, since all clients can reach it.
    pub(super) fn resolve(&self) -> io::Result<SocketAddr> {
        match &self.host {
            Host::Ip(ip) => Ok(SocketAddr::new(*ip, self.port)),
            Host::Name(name) => (name.as_str(), self.port)
                .to_socket_addrs()?
                .min_by_key(SocketAddr::is_ipv6)
                .ok_or_else(|| io::Error::other("the host has no address")),
        }
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { host: Host::Ip(address.ip()), port: address.port() }
    }
}

impl FromStr for Address {
    type Err = ListenError;

    fn from_str(text: &str) -> Result<Self, ListenError> {
        Self::parse(text.trim(), None)
            .map_err(|reason| ListenError::Invalid { url: text.to_owned(), reason })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Ip(ip) => SocketAddr::new(*ip, self.port).fmt(f),
            Host::Name(name) => write!(f, "{name}:{}", self.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_written_back_in_full() {
        for (typed, full) in [
            ("tcp://127.0.0.1:0", "tcp://127.0.0.1:0"),
            ("tcp://localhost", "tcp://localhost:1883"),
            (" TCP://Broker-1.example:1884/ ", "tcp://broker-1.example:1884"),
            ("tls://localhost", "tls://localhost:8883"),
            ("wss://localhost/mqtt", "wss://localhost:443/mqtt"),
            ("tcp://:1884", "tcp://0.0.0.0:1884"),
            ("tcp://[::]", "tcp://[::]:1883"),
            ("ws://[::1]:2000/Mqtt/v1", "ws://[::1]:2000/Mqtt/v1"),
            ("ws://10.0.0.1/", "ws://10.0.0.1:80"),
        ] {
            let url: ListenUrl = typed.parse().unwrap();
            assert_eq!(url.to_string(), full);
            assert_eq!(full.parse::<ListenUrl>().unwrap(), url);
        }
    }

    #[test]
    fn a_bad_url_is_refused_with_its_cause() {
        for (typed, cause) in [
            ("", "must start with"),
            ("localhost:1883", "must start with"),
            ("mqtt://localhost", "must start with"),
            ("tls://localhost/mqtt", "has a path"),
            ("tcp://", "HOST:PORT"),
            ("tcp://1883", "HOST:PORT"),
            ("tcp://127.0.0.256:1883", "HOST:PORT"),
            ("tcp://::1:1883", "[IPv6]"),
            ("tcp://user@localhost", "HOST:PORT"),
            ("tcp://localhost:", "0 to 65535"),
            ("tcp://localhost:65536", "0 to 65535"),
            ("tcp://localhost/mqtt", "only a ws:// or wss:// URL has a path"),
            ("ws://localhost/mqtt?v=1", "no query"),
            ("ws://localhost/my path", "percent-encoded"),
        ] {
            let error = typed.parse::<ListenUrl>().unwrap_err().to_string();
            assert!(error.contains(cause) && error.contains(typed), "{typed}: {error}");
        }
    }

    #[test]
    fn only_loopback_hosts_count_as_loopback() {
        let is_loopback = |text: &str| text.parse::<Address>().unwrap().is_loopback();
        assert!(["127.0.0.2:1", "[::1]:1", "LocalHost:1"].into_iter().all(is_loopback));
        assert!(!["0.0.0.0:1", ":1", "[::]:1", "ship:1"].into_iter().any(is_loopback));
    }
}
