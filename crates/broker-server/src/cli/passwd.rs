//! `broker-server passwd`: sets or removes one user in a password file.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::num::NonZeroU32;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use broker_runtime::auth::hash::{Hash, MAX_ITERATIONS};
use broker_runtime::auth::passwords::{self, Passwords};
use broker_runtime::text;
use clap::Args;
use tempfile::NamedTempFile;

use super::report;

/// The longest password that a CONNECT can carry.
const MAX_PASSWORD_BYTES: usize = 65_535;

#[derive(Args)]
pub(super) struct Options {
    /// The password file, which is created if need be
    file: PathBuf,

    /// The user. The password is asked for, or read from standard input if that is not a terminal
    user: String,

    /// Remove the user
    #[arg(short = 'D', long)]
    delete: bool,

    /// Rounds of PBKDF2. More make a stolen file harder to crack, and a user's first login slower
    #[arg(long, value_name = "N", default_value_t = 1000, conflicts_with = "delete")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_ITERATIONS.into()))]
    iterations: u32,
}

pub(super) fn run(options: Options) -> anyhow::Result<()> {
    let Options { file, user, delete, iterations } = options;
    passwords::check_user(&user)
        .map_err(|fault| anyhow!("cannot use the name {user:?}: {fault}"))?;
    let iterations = NonZeroU32::new(iterations).expect("the flag's range starts at 1");
    let hash = if delete { None } else { Some(Hash::new(&read_password()?, iterations)) };

    // If the file is a symbolic link, its target is replaced and the link is kept.
    let path = fs::canonicalize(&file).or_else(|_| path::absolute(&file))?;
    let (folder, failure) =
        (path.parent().unwrap_or(&path), || format!("cannot change {}", file.display()));
    // The folder is locked, since the file itself is replaced.
    let lock = File::open(folder).and_then(|dir| dir.lock().map(|()| dir)).with_context(failure)?;
    let (text, old) = match fs::read(&path).and_then(|text| Ok((text, fs::metadata(&path)?))) {
        Ok((text, old)) => (text, Some(old)),
        Err(cause) if cause.kind() == ErrorKind::NotFound && !delete => (Vec::new(), None),
        Err(cause) => return Err(cause).with_context(failure),
    };

    let (edited, was_there) = passwords::edit(&text, &user, hash.as_ref());
    ensure!(was_there || !delete, "{} has no user {user:?}", file.display());
    if let Err(fault) = Passwords::parse(&edited) {
        // An existing user may be changed despite other bad lines, so that they can be fixed one
        // by one. No user is added, since this may not be a password file at all.
        let fault = fault.in_file(&file);
        if !was_there {
            return Err(fault.into());
        }
        report("warning", format_args!("{fault}"));
    }
    replace(folder, &path, &edited, old.as_ref())
        .and_then(|()| lock.sync_all())
        .with_context(failure)?;
    if old.is_some_and(|old| old.mode() & 0o004 != 0) {
        let file = file.display();
        report("warning", format_args!("anybody can read {file}; chmod o-r mends that"));
    }
    Ok(())
}

fn read_password() -> anyhow::Result<Vec<u8>> {
    let unreadable = "cannot read the password";
    let password = if io::stdin().is_terminal() {
        let password = rpassword::prompt_password("Password: ").context(unreadable)?;
        let again = rpassword::prompt_password("The same again: ").context(unreadable)?;
        ensure!(password == again, "the two passwords differ");
        password.into_bytes()
    } else {
        let mut input = Vec::new();
        let max_bytes = 4 * MAX_PASSWORD_BYTES as u64;
        io::stdin().take(max_bytes).read_to_end(&mut input).context(unreadable)?;
        // An MQTT password may be any bytes, so input that is not text is taken as it is.
        let text = text::decode(&input);
        let input = text.as_deref().map_or(&*input, str::as_bytes);
        let line = input.split(|byte| *byte == b'\n').next().unwrap_or_default();
        ensure!(
            !line.contains(&0),
            "the password has a null byte, as UTF-16 does; give it as UTF-8"
        );
        line.strip_suffix(b"\r").unwrap_or(line).into()
    };
    ensure!(!password.is_empty(), "the password is empty");
    ensure!(
        password.len() <= MAX_PASSWORD_BYTES,
        "the password is over {MAX_PASSWORD_BYTES} bytes"
    );
    Ok(password)
}

/// Replaces the file atomically. A new file has mode 600. An existing one keeps its owner and mode,
/// so that the broker can still read it after root has changed it.
fn replace(folder: &Path, path: &Path, text: &[u8], old: Option<&Metadata>) -> io::Result<()> {
    let mut new = NamedTempFile::new_in(folder)?;
    if let Some(old) = old {
        fchown(new.as_file(), Some(old.uid()), Some(old.gid()))?;
        new.as_file().set_permissions(old.permissions())?;
    }
    new.write_all(text)?;
    new.as_file().sync_all()?;
    new.persist(path)?;
    Ok(())
}
