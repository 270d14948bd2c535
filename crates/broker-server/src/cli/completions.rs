//! `broker-server completions`: a script that teaches a shell the commands and flags.

use std::io::{self, Write};

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

pub(super) fn run(shell: Shell) -> anyhow::Result<()> {
    // The generator panics if a write fails, as it does on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut super::Arguments::command(), "broker-server", &mut script);
    io::stdout().write_all(&script).context("cannot print the script")
}
