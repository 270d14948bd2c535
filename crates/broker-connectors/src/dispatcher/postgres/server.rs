//! Where the database is, and how to log in. Files are read again for each connection, so a new
//! password or certificate needs no reload.

use std::env;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use tokio_postgres::Config;
use tokio_postgres::config::{Host, TargetSessionAttrs};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::fault::describe;
use super::tls::{Mode, Tls};
use crate::dispatcher::Dispatcher;
use crate::dispatcher::login::{Url, decode, read_password};

const DEFAULT_PORT: u16 = 5432;

#[derive(Clone)]
pub(super) struct Server {
    config: Config,
    tls: Tls,
    password_file: Option<PathBuf>,
    /// A file in the format of libpq's `.pgpass`.
    passfile: Option<PathBuf>,
}

impl Server {
    pub(super) fn new(dispatcher: &Dispatcher) -> Result<Self, String> {
        let url = Url::new(&dispatcher.url)?;
        let Dispatcher { ca, cert, key, password_file, .. } = dispatcher;
        let (mut ca, mut cert, mut key) = (ca.clone(), cert.clone(), key.clone());
        let (mut mode, mut passfile, mut others) = (None, None, Vec::new());
        let mut trusts_system = false;
        for parameter in url.query.into_iter().flat_map(|query| query.split('&')) {
            let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
            let file = match name {
                "sslrootcert" if value == "system" => {
                    trusts_system = true;
                    continue;
                }
                "sslrootcert" => &mut ca,
                "sslcert" => &mut cert,
                "sslkey" => &mut key,
                "passfile" => &mut passfile,
                "sslmode" => {
                    mode = Some(value.parse()?);
                    continue;
                }
                _ => {
                    others.push(parameter);
                    continue;
                }
            };
            if file.replace(decode(value)?.into()).is_some() {
                return Err(format!("the URL's {name} names a file that is given already"));
            }
        }
        let login = url.login.map(|login| format!("{login}@")).unwrap_or_default();
        let mut config: Config = format!("postgres://{login}{}?{}", url.place, others.join("&"))
            .parse()
            .map_err(|cause| format!("cannot use the URL: {}", describe(&cause)))?;

        let hosts = config.get_hosts().len().max(config.get_hostaddrs().len()) as u32;
        if hosts == 0 {
            return Err("the URL has no host; for a socket, add ?host=/run/postgresql".into());
        }
        if password_file.is_some() && config.get_password().is_some() {
            return Err("it has both a password in its URL and a password_file".into());
        }
        if hosts > 1 && config.get_target_session_attrs() == TargetSessionAttrs::Any {
            config.target_session_attrs(TargetSessionAttrs::ReadWrite);
        }
        if config.get_connect_timeout().is_none() {
            // A dead host must leave time to try the others.
            config.connect_timeout(dispatcher.timeout / (hosts + 1));
        }
        if config.get_application_name().is_none() {
            config.application_name(format!("holdfast {}", dispatcher.name));
        }
        let is_plain_safe = ca.is_none() && !trusts_system && is_this_machine(&config);
        let mode = mode.unwrap_or(if is_plain_safe { Mode::Prefer } else { Mode::VerifyFull });
        if trusts_system && (mode != Mode::VerifyFull || ca.is_some()) {
            return Err("sslrootcert=system needs sslmode=verify-full, and no ca file".into());
        }
        config.ssl_mode(mode.negotiation());
        let tls = Tls { mode, ca, cert, key };
        Ok(Self { config, tls, password_file: password_file.clone(), passfile })
    }

    /// Reads the password and the certificates.
    pub(super) fn read_files(&self) -> Result<(Config, MakeRustlsConnect), String> {
        let mut config = self.config.clone();
        let password = match &self.password_file {
            Some(path) => Some(read_password(path)?),
            None if config.get_password().is_some() => None,
            None => self.read_passfile()?,
        };
        if let Some(password) = password {
            config.password(password);
        }
        Ok((config, MakeRustlsConnect::new(self.tls.client_config()?)))
    }

    /// Only a file that the URL names has to exist.
    fn read_passfile(&self) -> Result<Option<String>, String> {
        let usual = || {
            let in_home = || Some(env::home_dir()?.join(".pgpass"));
            env::var_os("PGPASSFILE").map(PathBuf::from).or_else(in_home).filter(|p| p.exists())
        };
        let Some(path) = self.passfile.clone().or_else(usual) else { return Ok(None) };
        let text = match read_private(&path) {
            Ok(text) => text,
            Err(cause) if self.passfile.is_some() => return Err(cause),
            Err(cause) => {
                tracing::warn!("ignoring a password file: {cause}");
                return Ok(None);
            }
        };
        let host = match self.config.get_hosts().first() {
            Some(Host::Tcp(host)) => host,
            _ => "localhost",
        };
        let port = self.config.get_ports().first().unwrap_or(&DEFAULT_PORT).to_string();
        let user = self.config.get_user().unwrap_or_default();
        Ok(find_password(&text, [host, &port, self.config.get_dbname().unwrap_or(user), user]))
    }
}

fn is_this_machine(config: &Config) -> bool {
    let is_local = |host: &Host| match host {
        Host::Tcp(name) => {
            name == "localhost" || name.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
        }
        #[cfg(unix)]
        Host::Unix(_) => true,
    };
    config.get_hosts().iter().all(is_local)
        && config.get_hostaddrs().iter().all(IpAddr::is_loopback)
}

fn read_private(path: &Path) -> Result<String, String> {
    #[cfg(unix)]
    if path.metadata().is_ok_and(|file| std::os::unix::fs::MetadataExt::mode(&file) & 0o77 != 0) {
        return Err(format!("others can open {}; run chmod 600 on it", path.display()));
    }
    broker_runtime::text::read(path)
        .map_err(|cause| format!("cannot read {}: {cause}", path.display()))
}

/// The password of the first line `host:port:database:user:password` that fits `wanted`.
fn find_password(text: &str, wanted: [&str; 4]) -> Option<String> {
    text.lines().filter(|line| !line.starts_with('#')).find_map(|line| {
        let (mut fields, mut characters) = (vec![String::new()], line.chars());
        while let Some(character) = characters.next() {
            match character {
                ':' => fields.push(String::new()),
                '\\' => fields.last_mut()?.push(characters.next().unwrap_or('\\')),
                _ => fields.last_mut()?.push(character),
            }
        }
        let fits = fields.iter().zip(wanted).all(|(field, value)| field == "*" || field == value);
        fields.into_iter().nth(wanted.len()).filter(|_| fits)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_server_is_verified_unless_it_is_on_this_machine_or_the_url_says_otherwise() {
        for (url, mode) in [
            ("postgres://db.example/fleet", Mode::VerifyFull),
            ("postgres://localhost,db.example/fleet", Mode::VerifyFull),
            ("postgres://localhost/fleet?hostaddr=192.0.2.1", Mode::VerifyFull),
            ("postgres://localhost/fleet?sslrootcert=ca.pem", Mode::VerifyFull),
            ("postgres://localhost/fleet?sslrootcert=system", Mode::VerifyFull),
            ("postgresql://me@[::1]:5433/fleet", Mode::Prefer),
            ("postgres://db.example/fleet?sslmode=disable", Mode::Disable),
        ] {
            assert_eq!(Server::new(&Dispatcher::new("d", url)).unwrap().tls.mode, mode, "{url}");
        }
    }

    #[test]
    fn the_first_line_of_a_passfile_that_fits_gives_the_password() {
        let text = "#*:*:*:*:no\ndb:5432:other:me:no\nshort\n*:5432:*:me:a\\:b\\\\\n*:*:*:*:any";
        assert_eq!(find_password(text, ["db", "5432", "fleet", "me"]).unwrap(), "a:b\\");
        assert_eq!(find_password(text, ["db", "5433", "fleet", "me"]).unwrap(), "any");
    }
}
