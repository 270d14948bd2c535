//! `broker-server completions`: a script that teaches a shell the commands and flags.

use std::io::{self, Write};

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

const NAME: &str = "broker-server";

pub(super) fn run(shell: Shell) -> anyhow::Result<()> {
    io::stdout().write_all(script(shell).as_bytes()).context("cannot print the script")
}

/// Builds the script in memory, since the generator panics if a write fails, as on a closed pipe.
fn script(shell: Shell) -> String {
    // Given a name with a hyphen, the generator writes a Bash script that matches no subcommand.
    let placeholder = if shell == Shell::Bash { "broker_server" } else { NAME };
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut super::Arguments::command(), placeholder, &mut script);
    String::from_utf8_lossy(&script).replace(placeholder, NAME)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_state_that_the_bash_script_enters_has_its_completions() {
        let script = script(Shell::Bash);
        let lines: Vec<_> = script.lines().map(str::trim).collect();
        let states = lines.iter().filter_map(|line| line.strip_prefix("cmd=\"")?.strip_suffix('"'));
        let states: Vec<_> = states.filter(|state| !state.is_empty()).collect();
        assert!(states.iter().any(|state| state.ends_with("sessions")), "{states:?}");
        for state in states {
            assert!(lines.contains(&format!("{state})").as_str()), "{state}");
        }
        assert!(script.contains("-o default broker-server\n"));
    }
}
