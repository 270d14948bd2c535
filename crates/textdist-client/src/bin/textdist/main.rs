//! `textdist`: the sender, the receiver and the envelope, from the command line.

mod api;
mod envelope;
mod input;
mod keys;
mod link;
mod listen;
mod page;
mod remote;
mod serve;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use clap_complete::Shell;
use textdist_client::Key;
use tracing_subscriber::EnvFilter;

/// Private, compact, confirmed text delivery over MQTT.
#[derive(Parser)]
#[command(name = "textdist", version)]
enum Command {
    /// Print a new key, to be saved as NAME.key at both ends
    Keygen,
    /// Run the sender, with its results page
    Serve(serve::Options),
    /// Give a text to a running sender; returns once it is on disk
    Send(remote::Send),
    /// Show how far each message has got
    Status(remote::Status),
    /// Withdraw messages that are not yet delivered
    Cancel(remote::Cancel),
    /// Receive one user's texts, and print them
    Listen(listen::Options),
    /// Seal standard input into an envelope
    Seal(envelope::Seal),
    /// Verify the envelope on standard input, and print its text
    Open(envelope::Options),
    /// Make a dictionary from past texts
    Train(envelope::Train),
    /// Print the completion script for a shell
    Completions { shell: Shell },
}

fn main() -> ExitCode {
    let command = Command::parse();
    let filter = EnvFilter::builder().with_default_directive(tracing::Level::INFO.into());
    tracing_subscriber::fmt()
        .with_env_filter(filter.from_env_lossy())
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .init();
    match run(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("textdist: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Keygen => Ok(writeln!(io::stdout(), "{}", Key::generate().to_hex())?),
        Command::Serve(options) => block_on(serve::run(options)),
        Command::Send(options) => options.run(),
        Command::Status(options) => options.run(),
        Command::Cancel(options) => options.run(),
        Command::Listen(options) => block_on(listen::run(options)),
        Command::Seal(options) => options.run(),
        Command::Open(options) => options.open(),
        Command::Train(options) => options.run(),
        Command::Completions { shell } => Ok(io::stdout().write_all(&completions(shell))?),
    }
}

/// Made in memory, since the generator panics if a write fails, as it does on a closed pipe.
fn completions(shell: Shell) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "textdist", &mut script);
    script
}

fn block_on(task: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(task)
}

/// Completes on Ctrl-C, or on a supervisor's request to stop.
async fn stop_requested() -> io::Result<()> {
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_close()?;
    tokio::select! {
        interrupted = tokio::signal::ctrl_c() => interrupted,
        _ = terminate.recv() => Ok(()),
    }
}
