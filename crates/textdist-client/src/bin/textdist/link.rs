//! The options that `serve` and `listen` share.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use textdist_client::mqtt_client::{BrokerUrl, Credentials, Tls};
use textdist_client::{Prefix, Settings};

use crate::envelope::Format;
use crate::input;

#[derive(clap::Args)]
pub(crate) struct Link {
    /// tcp://, tls://, ws:// or wss://, then `[USER[:PASSWORD]@]HOST[:PORT]`
    // Parsed later, since clap would repeat a bad value, password and all.
    #[arg(long, value_name = "URL")]
    broker: String,
    /// The user name to give the broker, in place of the URL's
    #[arg(long, value_name = "NAME")]
    broker_user: Option<String>,
    /// A file with the broker's password, which keeps it out of the process list
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// The PEM certificates to trust for TLS [default: the system's]
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// How long the link may be quiet before a ping
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = clap::value_parser!(u16).range(1..))]
    keep_alive: u16,
    /// What every topic starts with
    #[arg(long, default_value_t)]
    prefix: Prefix,
    #[command(flatten)]
    format: Format,
}

impl Link {
    pub(crate) fn settings(self) -> Result<Settings> {
        let url: BrokerUrl = self.broker.parse().context("cannot use --broker")?;
        ensure!(
            url.is_tls() || self.ca_file.is_none(),
            "--ca-file needs a tls:// or wss:// broker, not {url}"
        );
        let mut settings = Settings::new(url);
        settings.prefix = self.prefix;
        settings.profile = self.format.profile;
        settings.dictionary = self.format.dictionary()?;

        let mqtt = &mut settings.mqtt;
        mqtt.keep_alive_secs = self.keep_alive;
        if mqtt.url.is_tls() {
            mqtt.tls = Some(Tls::new(self.ca_file.as_deref(), None)?);
        }
        if let Some(username) = self.broker_user {
            let password = mqtt.credentials.take().and_then(|credentials| credentials.password);
            mqtt.credentials = Some(Credentials::new(username, password));
        }
        if let Some(path) = &self.password_file {
            let credentials =
                mqtt.credentials.as_mut().context("--password-file needs --broker-user")?;
            credentials.password = Some(input::secret(path)?.into_bytes());
        }
        Ok(settings)
    }
}
