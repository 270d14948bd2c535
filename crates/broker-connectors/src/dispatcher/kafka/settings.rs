//! A dispatcher's settings for Kafka, checked and put into librdkafka's words.

use std::path::{Path, PathBuf};
use std::time::Duration;

use broker_runtime::tls::pem;

use crate::dispatcher::login::{Url, decode, read_password};
use crate::dispatcher::{Dispatcher, Sasl};

const MAX_TOPIC_BYTES: usize = 249;
/// Just under what a Kafka server takes unless it is told otherwise.
const DEFAULT_RECORD_BYTES: usize = 1 << 20;
/// A server hangs up on a request over 100 MiB, which could not be told from an outage.
const MAX_RECORD_BYTES: usize = 96 << 20;

#[derive(Clone)]
pub(in crate::dispatcher) struct Settings {
    pub(super) topic: String,
    pub(super) max_record_bytes: usize,
    pub(super) timeout: Duration,
    pub(super) has_transform: bool,
    properties: Vec<(&'static str, String)>,
    password_file: Option<PathBuf>,
}

impl Settings {
    pub(in crate::dispatcher) fn new(dispatcher: &Dispatcher) -> Result<Self, String> {
        let url = Url::new(&dispatcher.url)?;
        let (servers, topic) = servers_and_topic(&url)?;
        let max_record_bytes = dispatcher.max_record_bytes.unwrap_or(DEFAULT_RECORD_BYTES);
        if !(1 << 10..=MAX_RECORD_BYTES).contains(&max_record_bytes) {
            return Err("max_record_bytes must be from 1 KiB to 96 MiB".into());
        }
        let timeout = dispatcher.timeout;
        let ms = |time: Duration| time.as_millis().clamp(10, 900_000).to_string();
        let is_tls = url.scheme.eq_ignore_ascii_case("kafkas");
        let protocol = match (is_tls, dispatcher.sasl.is_some()) {
            (false, false) => "plaintext",
            (true, false) => "ssl",
            (false, true) => "sasl_plaintext",
            (true, true) => "sasl_ssl",
        };
        let mut properties = vec![
            ("bootstrap.servers", servers.into()),
            ("client.id", format!("holdfast-{}", dispatcher.name)),
            ("enable.idempotence", "true".into()),
            ("acks", "all".into()),
            // Java's, so that other producers put a key in the same partition.
            ("partitioner", "murmur2_random".into()),
            ("linger.ms", "2".into()),
            ("message.max.bytes", (max_record_bytes + (1 << 10)).to_string()),
            // A server's limit is on a batch, so only one record that is alone should reach it.
            ("batch.size", (max_record_bytes / 4).min(256 << 10).to_string()),
            // The dispatcher bounds what is under way.
            ("queue.buffering.max.messages", "10000000".into()),
            ("message.timeout.ms", ms(timeout)),
            // Sooner than the timeout, so that a missing topic is named.
            ("topic.metadata.propagation.max.ms", ms(timeout / 4)),
            ("security.protocol", protocol.into()),
        ];
        properties.extend(tls(dispatcher, is_tls)?);
        properties.extend(sasl(dispatcher, url.login)?);
        let settings = Self {
            topic: topic.into(),
            max_record_bytes,
            timeout,
            has_transform: dispatcher.transform.is_some(),
            properties,
            password_file: dispatcher.password_file.clone(),
        };
        settings.read_properties().map(|_| settings)
    }

    /// The producer's properties, with the password as its file has it now.
    pub(super) fn read_properties(&self) -> Result<Vec<(&'static str, String)>, String> {
        let password = self.password_file.as_deref().map(read_password).transpose()?;
        let password = password.map(|password| ("sasl.password", password));
        Ok(self.properties.iter().cloned().chain(password).collect())
    }
}

fn servers_and_topic<'a>(url: &Url<'a>) -> Result<(&'a str, &'a str), String> {
    const FORM: &str =
        "the URL must be like kafka://HOST:PORT,HOST:PORT/TOPIC, or kafkas:// for TLS";
    let (servers, topic) = url.place.split_once('/').ok_or(FORM)?;
    let is_server = |server: &str| {
        let (host, port) = server.rsplit_once(':').unwrap_or_default();
        !host.is_empty() && port.parse::<u16>().is_ok_and(|port| port != 0)
    };
    if url.query.is_some() || !servers.split(',').all(is_server) {
        return Err(FORM.into());
    }
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if !(1..=MAX_TOPIC_BYTES).contains(&topic.len()) || !topic.bytes().all(is_allowed) {
        return Err("a Kafka topic is 1 to 249 of the characters A-Z, a-z, 0-9, ., _ and -".into());
    }
    Ok((servers, topic))
}

fn tls(dispatcher: &Dispatcher, is_tls: bool) -> Result<Vec<(&'static str, String)>, String> {
    let Dispatcher { ca, cert, key, .. } = dispatcher;
    if !is_tls {
        return match ca.as_ref().or(cert.as_ref()).or(key.as_ref()) {
            Some(_) => Err("it has a ca, cert or key file, but its URL is not kafkas://".into()),
            None => Ok(Vec::new()),
        };
    }
    if cert.is_some() != key.is_some() {
        return Err("it needs both cert and key, or neither".into());
    }
    for path in ca.iter().chain(cert) {
        pem::certificates(path).map_err(|cause| format!("cannot use the file {cause}"))?;
    }
    if let Some(path) = key {
        pem::private_key(path).map_err(|cause| format!("cannot use the key file {cause}"))?;
    }
    let text = |path: &Path| path.display().to_string();
    let files =
        [("ssl.ca.location", ca), ("ssl.certificate.location", cert), ("ssl.key.location", key)];
    let files = files.into_iter().filter_map(|(name, path)| Some((name, text(path.as_ref()?))));
    Ok(files.chain([("ssl.endpoint.identification.algorithm", "https".into())]).collect())
}

fn sasl(
    dispatcher: &Dispatcher,
    login: Option<&str>,
) -> Result<Vec<(&'static str, String)>, String> {
    let has_file = dispatcher.password_file.is_some();
    let mechanism = match dispatcher.sasl {
        None if login.is_none() && !has_file => return Ok(Vec::new()),
        None => {
            return Err(
                "a login needs sasl: \"plain\", \"scram-sha-256\" or \"scram-sha-512\"".into()
            );
        }
        Some(Sasl::Plain) => "PLAIN",
        Some(Sasl::ScramSha256) => "SCRAM-SHA-256",
        Some(Sasl::ScramSha512) => "SCRAM-SHA-512",
    };
    let login = login.ok_or("sasl needs a user in the URL, as in kafkas://USER@HOST:PORT/TOPIC")?;
    let (user, password) = login.split_once(':').map_or((login, None), |(a, b)| (a, Some(b)));
    if password.is_some() == has_file {
        return Err("sasl needs one password: in the URL, or in password_file".into());
    }
    let mut properties =
        vec![("sasl.mechanism", mechanism.into()), ("sasl.username", decode(user)?)];
    properties.extend(password.map(decode).transpose()?.map(|text| ("sasl.password", text)));
    Ok(properties)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_producer_is_idempotent_and_waits_for_all_replicas() {
        let dispatcher = Dispatcher::new("d", "kafka://a:1,[::1]:2/readings");
        let properties = Settings::new(&dispatcher).unwrap().read_properties().unwrap();
        for (name, value) in
            [("enable.idempotence", "true"), ("acks", "all"), ("bootstrap.servers", "a:1,[::1]:2")]
        {
            assert!(properties.contains(&(name, value.into())), "{name}");
        }
    }

    #[test]
    fn a_wrong_url_is_refused_without_being_quoted() {
        for url in
            ["kafka://a:1", "kafka://me:s3cret/t", "kafka://a:1/s3cret/", "kafka://me:s3cret@a:1/t"]
        {
            let cause = Settings::new(&Dispatcher::new("d", url)).err().expect(url);
            assert!(!cause.contains("s3cret"), "{cause}");
        }
    }
}
