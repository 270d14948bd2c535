//! `broker-server admin`: looks into a running broker, through its API.

use std::ffi::OsString;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(super) struct Options {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    _arguments: Vec<OsString>,
}

pub(super) fn run(_: Options) -> anyhow::Result<()> {
    anyhow::bail!("the admin command is not built yet")
}
