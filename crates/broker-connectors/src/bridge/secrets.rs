//! Reads a bridge's password, certificates and key.

use mqtt_client::{BrokerUrl, Credentials, Tls};

use super::Bridge;

/// AWS IoT Core takes MQTT with a client certificate on port 443 only under this name.
const AWS_ALPN: &str = "x-amzn-mqtt-ca";

pub(super) struct Secrets {
    pub(super) credentials: Option<Credentials>,
    pub(super) tls: Option<Tls>,
    /// The contents of the files behind `tls`. While they stay the same, the `Tls` in use is kept,
    /// since a new one cannot resume its sessions.
    pub(super) tls_files: Vec<Vec<u8>>,
}

impl Bridge {
    pub(super) fn read_secrets(&self, url: &BrokerUrl) -> Result<Secrets, String> {
        let paths = [&self.ca, &self.cert, &self.key].into_iter().flatten();
        let tls_files = paths.map(|path| std::fs::read(path).unwrap_or_default()).collect();
        let tls = url.is_tls().then(|| self.tls(url)).transpose()?;
        Ok(Secrets { credentials: self.credentials(url)?, tls, tls_files })
    }

    fn credentials(&self, url: &BrokerUrl) -> Result<Option<Credentials>, String> {
        let (url_user, url_password) =
            url.credentials().cloned().map(|login| (login.username, login.password)).unzip();
        let from_file = self.password_file.as_ref().map(|path| {
            let text = broker_runtime::text::read(path)
                .map_err(|cause| format!("cannot read {}: {cause}", path.display()))?;
            match Vec::from_iter(text.trim_end_matches(['\r', '\n']).lines())[..] {
                [password] => Ok(password.into()),
                _ => Err(format!("{} must hold the password alone, on one line", path.display())),
            }
        });
        let given = self.password.clone().map(String::into_bytes);
        let passwords = [url_password.flatten(), given, from_file.transpose()?];
        let password = only("the password", passwords)?;
        if password.as_ref().is_some_and(|password| password.len() > u16::MAX.into()) {
            return Err("the password is longer than 65,535 bytes".into());
        }
        match only("the user name", [url_user, self.username.clone()])? {
            Some(username) => {
                check_text("username", &username)?;
                Ok(Some(Credentials::new(username, password)))
            }
            None if password.is_some() => Err("a password needs a username".into()),
            None => Ok(None),
        }
    }

    fn tls(&self, url: &BrokerUrl) -> Result<Tls, String> {
        let identity = self.cert.as_deref().zip(self.key.as_deref());
        let tls = Tls::new(self.ca.as_deref(), identity).map_err(|cause| cause.to_string())?;
        Ok(self.alpn(url).into_iter().fold(tls, Tls::with_alpn))
    }

    fn alpn(&self, url: &BrokerUrl) -> Option<&str> {
        let host = url.host().to_ascii_lowercase();
        let is_aws = [".amazonaws.com", ".amazonaws.com.cn"].iter().any(|end| host.ends_with(end))
            && url.port() == 443
            && url.to_string().starts_with("tls:")
            && self.cert.is_some();
        self.alpn.as_deref().or(is_aws.then_some(AWS_ALPN))
    }
}

/// A URL that is safe to show: no credentials, and no query, which may hold a token.
pub fn without_query(url: &BrokerUrl) -> String {
    url.to_string().split('?').next().unwrap_or_default().into()
}

fn only<T>(what: &str, given: impl IntoIterator<Item = Option<T>>) -> Result<Option<T>, String> {
    let mut given = given.into_iter().flatten();
    match (given.next(), given.next()) {
        (first, None) => Ok(first),
        _ => Err(format!("{what} is given twice")),
    }
}

/// Checks that `text` fits in an MQTT string [MQTT-1.5.3-2].
pub(super) fn check_text(key: &str, text: &str) -> Result<(), String> {
    if text.is_empty() || text.len() > u16::MAX.into() || text.contains('\0') {
        return Err(format!("{key} must be 1 to 65,535 bytes, with no null"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aws_is_named_its_protocol_only_for_a_certificate_on_port_443() {
        let mut bridge = Bridge::new("cloud", "");
        let alpn =
            |bridge: &Bridge, url: &str| bridge.alpn(&url.parse().unwrap()).map(String::from);
        assert_eq!(alpn(&bridge, "tls://a.iot.eu-west-1.amazonaws.com:443"), None);
        bridge.cert = Some("ship.pem".into());
        assert_eq!(alpn(&bridge, "tls://a.iot.eu-west-1.amazonaws.com:443").unwrap(), AWS_ALPN);
        for url in ["tls://a.amazonaws.com:8883", "wss://a.amazonaws.com/mqtt", "tls://shore:443"] {
            assert_eq!(alpn(&bridge, url), None, "{url}");
        }
    }
}
