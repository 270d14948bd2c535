//! A broker's address, with the transport to reach it by.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

use crate::Credentials;

/// `scheme://[user[:password]@]host[:port][/path]`. It never displays the password.
///
/// | Scheme | Also | Default port |
/// |---|---|---|
/// | `tcp` | `mqtt` | 1883 |
/// | `tls` | `mqtts`, `ssl` | 8883 |
/// | `ws` | | 80 |
/// | `wss` | | 443 |
///
/// Only a WebSocket has a path, which is `/mqtt` if none is given.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BrokerUrl {
    pub(crate) tls: bool,
    /// With its brackets, if it is an IPv6 address.
    host: String,
    pub(crate) port: u16,
    pub(crate) websocket_path: Option<String>,
    pub(crate) credentials: Option<Credentials>,
}

/// Why a string is not a [`BrokerUrl`]. No variant quotes the string, which may hold a password.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum UrlError {
    /// It is not a URL with a host.
    #[error("a broker's URL looks like tcp://host:1883; percent-encode any user name and password")]
    Syntax,
    /// The scheme is missing or unknown.
    #[error("a broker's URL starts with tcp://, tls://, ws:// or wss://")]
    Scheme,
    /// The port is not a number from 1 to 65535.
    #[error("the port must be a number from 1 to 65535")]
    Port,
    /// There is a path, but no WebSocket.
    #[error("only a ws:// or wss:// URL has a path")]
    Path,
}

impl BrokerUrl {
    /// Whether the connection is encrypted.
    pub fn is_tls(&self) -> bool {
        self.tls
    }

    /// The host as a resolver or a certificate names it.
    pub fn host(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }

    /// The user name and password that it holds.
    pub fn credentials(&self) -> Option<&Credentials> {
        self.credentials.as_ref()
    }

    /// The port, or the scheme's default.
    pub fn port(&self) -> u16 {
        self.port
    }
}

impl FromStr for BrokerUrl {
    type Err = UrlError;

    fn from_str(text: &str) -> Result<Self, UrlError> {
        let uri: http::Uri = text.trim().parse().map_err(|_| UrlError::Syntax)?;
        let (tls, websocket, default_port) =
            match uri.scheme_str().unwrap_or_default().to_ascii_lowercase().as_str() {
                "tcp" | "mqtt" => (false, false, 1883),
                "tls" | "mqtts" | "ssl" => (true, false, 8883),
                "ws" => (false, true, 80),
                "wss" => (true, true, 443),
                _ => return Err(UrlError::Scheme),
            };
        let host = uri.host().filter(|host| !host.is_empty()).ok_or(UrlError::Syntax)?;
        let authority = uri.authority().ok_or(UrlError::Syntax)?.as_str();
        let (user, address) = authority.rsplit_once('@').unwrap_or(("", authority));
        // A password with a slash in it would otherwise be shown as a port and a path.
        if user.is_empty() && text.contains('@') {
            return Err(UrlError::Syntax);
        }
        let port = match address.strip_prefix(host).ok_or(UrlError::Syntax)? {
            "" => default_port,
            rest => match rest.strip_prefix(':').map(str::parse) {
                Some(Ok(port @ 1..)) => port,
                _ => return Err(UrlError::Port),
            },
        };
        let websocket_path = match (websocket, uri.path_and_query().map_or("/", |p| p.as_str())) {
            (true, "/") if !text.trim().ends_with('/') => Some("/mqtt".into()),
            (true, path) => Some(format!("/{}", path.strip_prefix('/').unwrap_or(path))),
            (false, "/") => None,
            (false, _) => return Err(UrlError::Path),
        };
        let credentials = (!user.is_empty()).then(|| credentials(user)).transpose()?;
        Ok(Self { tls, host: host.into(), port, websocket_path, credentials })
    }
}

fn credentials(user: &str) -> Result<Credentials, UrlError> {
    let (name, password) = user.split_once(':').map_or((user, None), |(a, b)| (a, Some(b)));
    Ok(Credentials {
        username: percent_decode_str(name).decode_utf8().map_err(|_| UrlError::Syntax)?.into(),
        password: password.map(|password| percent_decode_str(password).collect()),
    })
}

impl fmt::Display for BrokerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, path) = match (&self.websocket_path, self.tls) {
            (None, false) => ("tcp", ""),
            (None, true) => ("tls", ""),
            (Some(path), false) => ("ws", path.as_str()),
            (Some(path), true) => ("wss", path.as_str()),
        };
        write!(f, "{scheme}://{}:{}{path}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_filled_in_with_its_defaults() {
        for (typed, meant) in [
            ("tcp://shore", "tcp://shore:1883"),
            (" MQTT://shore:1/\n", "tcp://shore:1"),
            ("mqtts://[::1]", "tls://[::1]:8883"),
            ("ws://shore", "ws://shore:80/mqtt"),
            ("ws://shore/", "ws://shore:80/"),
            ("ws://shore?fleet=7", "ws://shore:80/?fleet=7"),
            ("wss://shore/a/b?c", "wss://shore:443/a/b?c"),
        ] {
            assert_eq!(typed.parse::<BrokerUrl>().unwrap().to_string(), meant);
        }
    }

    #[test]
    fn a_password_is_decoded_and_never_shown() {
        let url: BrokerUrl = "tcp://ship%407:se%2Fcret:x@shore".parse().unwrap();
        assert!(!format!("{url} {url:?}").contains("cret"));
        let Credentials { username, password } = url.credentials.unwrap();
        assert_eq!((&*username, password.unwrap()), ("ship@7", b"se/cret:x".to_vec()));
    }

    #[test]
    fn a_bad_url_is_refused_with_its_cause() {
        for (typed, error) in [
            ("shore:1883", UrlError::Scheme),
            ("http://shore", UrlError::Scheme),
            ("tcp://", UrlError::Syntax),
            ("ws://ship:12/secret@shore", UrlError::Syntax),
            ("tcp://:1883", UrlError::Syntax),
            ("tcp://shore:99999", UrlError::Port),
            ("tcp://shore:0", UrlError::Port),
            ("tcp://shore/mqtt", UrlError::Path),
        ] {
            assert_eq!(typed.parse::<BrokerUrl>(), Err(error), "{typed}");
        }
    }
}
