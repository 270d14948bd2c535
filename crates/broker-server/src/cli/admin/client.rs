//! Finding the broker and its token, and making requests of it. No proxy is used, and no redirect
//! followed, so the token goes nowhere else.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use broker_connectors::dispatcher::tls;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderValue, Method, Request, StatusCode, Uri};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{Connector, TcpConnector};
use ureq::{Agent, BodyReader};

use super::https::TlsConnector;
use super::pinned;
use crate::config::Config;
use crate::http::read_token;

/// No reply of the API comes near this, though a dead letter holds a whole message.
const MAX_REPLY_BYTES: u64 = 2 << 30;

#[derive(clap::Args)]
#[command(next_help_heading = "Finding the broker")]
pub(super) struct Target {
    /// Take the address, token and certificate from the broker's own TOML file
    #[arg(short, long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,

    /// The broker's HTTP port, as a URL or HOST:PORT [default: http://127.0.0.1:8080]
    #[arg(long, visible_alias = "http", value_name = "URL", global = true)]
    server: Option<String>,

    /// Read the admin token from this file
    #[arg(long, value_name = "FILE", global = true)]
    token_file: Option<PathBuf>,

    /// Over HTTPS, trust the authorities in this PEM file beside the system's
    #[arg(long, value_name = "FILE", global = true)]
    ca: Option<PathBuf>,

    /// Give up once the broker has been silent for this long
    #[arg(long, value_name = "TIME", global = true, default_value = "60s")]
    timeout: humantime::Duration,
}

pub(super) struct Client {
    /// The URL up to `/api`.
    base: String,
    authorization: Option<HeaderValue>,
    timeout: Duration,
    agent: Agent,
}

impl Client {
    pub(super) fn new(target: Target) -> Result<Self> {
        let mut config = Config::default();
        if let Some(path) = &target.config {
            config.read_toml(path)?;
        }
        let cert = config.http_settings.cert.as_deref();
        let scheme = if cert.or(target.ca.as_deref()).is_some() { "https" } else { "http" };
        let server = match target.server {
            Some(server) => server,
            None => local_address(&config)?,
        };
        let base = base_url(&server, scheme)?;
        let is_tls = base.starts_with("https:");
        let trusts_system = is_tls && cert.is_none() || target.ca.is_some();
        let mut tls = tls::client_config(trusts_system, target.ca.as_deref())
            .map_err(|cause| anyhow!(cause))?;
        if let Some(cert) = cert.filter(|_| target.ca.is_none()) {
            pinned::trust_only(&mut tls, cert)?;
        }
        ensure!(is_tls || target.ca.is_none(), "--ca is for an https:// server");

        let token_file = target.token_file.or(config.http_settings.admin_token_file);
        let token = token_file.as_deref().map(read_token).transpose()?;
        let timeout = target.timeout.into();
        let agent = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            // While a pager holds up the output, the broker may close an idle connection.
            .max_idle_connections(0)
            // There is no limit on a whole request, since a backup may take hours.
            .timeout_resolve(Some(timeout))
            .timeout_connect(Some(timeout))
            .timeout_per_write(Some(timeout))
            .timeout_per_read(Some(timeout))
            .build();
        let connector = ().chain(TcpConnector::default()).chain(TlsConnector(tls.into()));
        Ok(Self {
            base,
            authorization: token.map(|token| format!("Bearer {token}").try_into()).transpose()?,
            timeout,
            agent: Agent::with_parts(agent, connector, DefaultResolver::default()),
        })
    }

    pub(super) fn get(&self, route: &str, query: &[(&str, &str)]) -> Result<Box<RawValue>> {
        self.call(Method::GET, route, query, None)
    }

    pub(super) fn post(&self, route: &str, body: Value) -> Result<Box<RawValue>> {
        self.call(Method::POST, route, &[], Some(body))
    }

    pub(super) fn call(
        &self,
        method: Method,
        route: &str,
        query: &[(&str, &str)],
        body: Option<Value>,
    ) -> Result<Box<RawValue>> {
        let reply = self.open(method, route, query, body)?.into_bytes()?;
        serde_json::from_slice(&reply)
            .with_context(|| format!("{} does not answer in JSON", self.base))
    }

    /// Sends a request, and returns the body of its reply. A refusal becomes an error.
    pub(super) fn open(
        &self,
        method: Method,
        route: &str,
        query: &[(&str, &str)],
        body: Option<Value>,
    ) -> Result<Download<'_>> {
        #[derive(Deserialize)]
        struct Refusal {
            error: String,
        }

        let (base, query) = (&self.base, serde_urlencoded::to_string(query)?);
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{base}/api/v1/{route}?{query}"))
            .header(CONTENT_TYPE, "application/json");
        if let Some(authorization) = &self.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        let reply = match body {
            Some(body) => self.agent.run(request.body(body.to_string())?),
            None => self.agent.run(request.body(())?),
        };
        let reply = reply.map_err(|cause| {
            anyhow!("no answer from a broker at {base}: {}", self.explain(cause))
        })?;
        let status = reply.status();
        let download = Download { client: self, body: reply.into_body().into_reader() };
        if status.is_success() {
            return Ok(download);
        }
        match serde_json::from_slice(&download.into_bytes()?) {
            Ok(_) if status == StatusCode::UNAUTHORIZED && self.authorization.is_none() => {
                bail!("{base} wants its admin token; give --token-file or --config")
            }
            Ok(Refusal { error }) => bail!("{base} answered: {error}"),
            Err(_) => bail!("{base} answered {status}, and not as a broker would"),
        }
    }

    fn explain(&self, cause: ureq::Error) -> io::Error {
        let ureq::Error::Timeout(_) = cause else { return cause.into_io() };
        let timeout = humantime::format_duration(self.timeout);
        io::Error::new(io::ErrorKind::TimedOut, format!("silence for {timeout}, the --timeout"))
    }
}

/// A reply's body, read as it arrives. Reading one that was cut short ends in an error.
pub(super) struct Download<'a> {
    client: &'a Client,
    body: BodyReader<'static>,
}

impl Download<'_> {
    fn into_bytes(self) -> Result<Vec<u8>> {
        let (base, mut bytes) = (&self.client.base, Vec::new());
        let read = self.take(MAX_REPLY_BYTES).read_to_end(&mut bytes);
        read.with_context(|| format!("the reply from {base} broke off"))?;
        Ok(bytes)
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.body.read(buffer).map_err(|cause| self.client.explain(cause.into()))
    }
}

/// Where a broker with these settings is reached from its own machine.
fn local_address(config: &Config) -> Result<String> {
    let no_port = "that broker has no HTTP port: listen is off in [http]";
    let listen = config.http.as_ref().context(no_port)?.to_string();
    ensure!(!listen.ends_with(":0"), "that broker picks its HTTP port at random; give --server");
    Ok(match listen.parse::<SocketAddr>() {
        Ok(address) if address.ip().is_unspecified() => format!("127.0.0.1:{}", address.port()),
        _ => listen,
    })
}

/// Normalises `--server`. The error does not quote it, since it might hold a password.
fn base_url(server: &str, default_scheme: &str) -> Result<String> {
    let (scheme, rest) = server.trim().split_once("://").unwrap_or((default_scheme, server.trim()));
    let base = format!("{}://{}", scheme.to_ascii_lowercase(), rest.trim_end_matches('/'));
    let is_valid = base.parse::<Uri>().is_ok_and(|url| {
        matches!(url.scheme_str(), Some("http" | "https")) && !rest.contains(['@', '?', '#'])
    });
    ensure!(
        is_valid,
        "--server takes HOST:PORT, or an http:// or https:// URL with no user or query"
    );
    Ok(base)
}
