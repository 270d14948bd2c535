//! The workspace's folders, and the Cargo builds that tasks need.

use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, fs};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::program;

/// A Cargo profile.
#[derive(Clone, Copy)]
pub(crate) enum Profile {
    Debug,
    Release,
}

/// A path within this crate's source folder.
pub(crate) fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A folder under the target folder that is kept from run to run.
pub(crate) fn cache(name: &str) -> Result<PathBuf> {
    let folder = target()?.join("xtask").join(name);
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    Ok(folder)
}

/// An empty folder that is deleted on drop. It is under the target folder, since the system's
/// temporary folder is often in memory, where a sync costs nothing.
pub(crate) fn scratch() -> Result<TempDir> {
    Ok(tempfile::tempdir_in(cache("scratch")?)?)
}

/// Builds one of the workspace's programs and returns its path.
pub(crate) fn build(binary: &str, profile: Profile) -> Result<PathBuf> {
    let (name, folder) = match profile {
        Profile::Debug => ("dev", "debug"),
        Profile::Release => ("release", "release"),
    };
    program::run(cargo("build").args(["--workspace", "--profile", name, "--bin", binary]))?;
    Ok(target()?.join(folder).join(binary))
}

/// Runs `task` in a release build. `cargo xtask` is a debug build, so that checks start quickly;
/// from there, this builds the release one with `features`, and hands it the whole command line.
pub(crate) fn optimised(features: &str, task: impl FnOnce() -> Result<()>) -> Result<()> {
    if !cfg!(debug_assertions) {
        return task();
    }
    let status = cargo("run")
        .args(["--release", "--package", "xtask", "--features", features, "--"])
        .args(env::args_os().skip(1))
        .env("CARGO_PROFILE_RELEASE_DEBUG_ASSERTIONS", "false")
        .status()
        .context("cannot start cargo")?;
    process::exit(status.code().unwrap_or(1))
}

fn target() -> Result<PathBuf> {
    let this = env::current_exe()?;
    Ok(this.ancestors().nth(2).context("xtask is not in a target folder")?.to_owned())
}

fn cargo(subcommand: &str) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.arg(subcommand).arg("--manifest-path").arg(source("Cargo.toml"));
    // `cargo run` described this package in the environment. Build scripts that watch those
    // variables would see a change, and rebuild.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    cargo
}
