//! The `broker-server` command: its arguments, and how they combine with the environment and files.

mod admin;
mod allocator;
mod completions;
mod import;
#[cfg(feature = "cluster")]
mod node;
mod passwd;
mod reload;
mod serve;
mod store;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fmt};

use anyhow::{Context, bail, ensure};
use broker_runtime::listener::{Address, ListenUrl};
use clap::error::{ContextKind, ContextValue};
use clap::{Args, Parser, Subcommand};

use crate::config::Config;

/// Holdfast: an MQTT broker whose acknowledgement means "on disk"
#[derive(Parser)]
#[command(name = "broker-server", version, args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(flatten)]
    options: Options,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Validate the settings and the files that they name, and print them as TOML, without starting
    Check(Options),
    /// Look into a stopped broker's data folder, without changing it
    #[command(subcommand)]
    Store(store::Command),
    /// Bring in the messages and checkpoints of an mmmq data folder
    ImportMmmq(import::Options),
    /// Set or remove a user's password in a password file, in Mosquitto's format
    Passwd(passwd::Options),
    /// Look into a running broker, and act on its clients, sessions and messages
    Admin(admin::Options),
    /// Try a dispatcher's jq program on a sample, or on stored messages
    Transform(admin::transform::Options),
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
struct Options {
    /// Read settings from this TOML file
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Read Hrotti's JSON file; also written -conf
    #[arg(long, value_name = "FILE")]
    conf: Option<PathBuf>,

    /// Also run the dispatchers of mmmq's dispatchers.json
    #[arg(long, value_name = "FILE")]
    dispatchers: Option<PathBuf>,

    #[arg(
        long,
        value_name = "URL",
        help = "Serve MQTT on tcp://HOST:PORT or ws://HOST:PORT/PATH; repeat for more \
                [default: HROTTI_URL, or tcp://0.0.0.0:1883]"
    )]
    listen: Vec<ListenUrl>,

    /// Let anybody connect without a password, from any machine [default: this machine alone]
    #[arg(long)]
    allow_anonymous: bool,

    /// Keep sessions and messages in this folder [default: ./data]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,

    /// Keep everything in memory, and lose it at exit
    #[arg(long, conflicts_with = "data_dir")]
    memory: bool,

    /// Serve posting, the API and health checks on HOST:PORT [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR")]
    http: Option<Address>,

    /// Open no HTTP port
    #[arg(long, conflicts_with = "http")]
    no_http: bool,
}

/// Runs the `broker-server` command with this process's arguments.
///
/// It takes over the process's log, signals and descriptor limit. To run a broker inside another
/// program, use [`Broker`](crate::Broker).
pub fn run_command_line() -> ExitCode {
    let arguments = Arguments::try_parse_from(env::args_os().map(accept_hrotti_flag));
    match run(arguments.unwrap_or_else(|error| suggest_config_flag(error).exit())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            report("error", format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// Prints one line on standard error. Control characters are escaped, because a client may have
/// chosen part of the text: mmmq names its folders after topics.
fn report(kind: &str, text: fmt::Arguments<'_>) {
    let mut line = format!("{kind}: ");
    for character in text.to_string().chars() {
        if character.is_control() {
            line.extend(character.escape_debug())
        } else {
            line.push(character)
        }
    }
    let _ = writeln!(io::stderr(), "{line}");
}

/// Turns Hrotti's `-conf`, which has one dash as Go's flags do, into `--conf`.
fn accept_hrotti_flag(argument: OsString) -> OsString {
    if argument == "-conf" || argument.as_encoded_bytes().starts_with(b"-conf=") {
        [OsString::from("-"), argument].into_iter().collect()
    } else {
        argument
    }
}

/// Suggests `--config` if the unexpected argument is the name of a file.
fn suggest_config_flag(mut error: clap::Error) -> clap::Error {
    let stray = error.get(ContextKind::InvalidSubcommand).or(error.get(ContextKind::InvalidArg));
    if matches!(stray, Some(ContextValue::String(word)) if Path::new(word).is_file()) {
        let tip = "a file of settings is given with --config FILE";
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

fn run(arguments: Arguments) -> anyhow::Result<()> {
    match arguments.command {
        None => serve::run(&arguments.options),
        Some(Command::Check(options)) => check(&options.config()?),
        Some(Command::Store(command)) => store::run(command),
        Some(Command::ImportMmmq(options)) => import::run(options),
        Some(Command::Passwd(options)) => passwd::run(options),
        Some(Command::Admin(options)) => admin::run(options),
        Some(Command::Transform(options)) => admin::transform::run(options),
        Some(Command::Completions { shell }) => completions::run(shell),
    }
}

fn check(config: &Config) -> anyhow::Result<()> {
    config.check_files()?;
    for warning in config.warnings() {
        writeln!(io::stderr(), "warning: {warning}")?;
    }
    io::stdout().write_all(config.to_toml().as_bytes()).context("cannot print the settings")
}

impl Options {
    /// Flags beat the environment, which beats the TOML file, which beats Hrotti's.
    fn config(&self) -> anyhow::Result<Config> {
        let mut config = Config::default();
        if let Some(path) = &self.conf {
            config.read_hrotti(path)?;
        }
        let opened_by_hrotti = config.auth.allow_anonymous.take();
        if let Some(path) = &self.config {
            config.read_toml(path)?;
        }
        let auth = &mut config.auth;
        if self.allow_anonymous {
            auth.allow_anonymous = Some(true);
        } else if !auth.has_passwords() {
            // A password file in the TOML file closes what Hrotti's file has opened.
            auth.allow_anonymous = auth.allow_anonymous.or(opened_by_hrotti);
        }
        if let Some(path) = &self.dispatchers {
            config.read_mmmq_dispatchers(path)?;
        }

        if !self.listen.is_empty() {
            config.listeners = self.listen.iter().cloned().map(Into::into).collect();
        } else if self.conf.is_none()
            && let Some(url) = env::var_os("HROTTI_URL").filter(|url| !url.is_empty())
        {
            let url: ListenUrl = url.to_string_lossy().parse().context("HROTTI_URL")?;
            config.listeners = vec![url.into_dual_stack().into()];
            config.mqtt.announces_assigned_ids = true;
        }
        if let Some(path) = self.config.as_ref().or(self.conf.as_ref()) {
            let path = path.display();
            ensure!(!config.listeners.is_empty(), "{path}: no listeners; add one, or use --listen");
        }

        if let Some(dir) = &self.data_dir {
            config.storage.data_dir = dir.clone();
            config.storage.memory = false;
        }
        config.storage.memory |= self.memory;
        if self.no_http || self.http.is_some() {
            config.http = self.http.clone();
        }
        if let Some(address) = &config.http
            && let Some(dispatcher) =
                config.dispatchers.iter().find(|dispatcher| dispatcher.posts_to(address))
        {
            bail!(
                "the dispatcher {:?} posts to this broker's own HTTP port, {address}, so each \
                 message would go round for ever; change its url, or move the port with --http",
                dispatcher.name
            );
        }
        Ok(config)
    }
}
