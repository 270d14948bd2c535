//! The `store` commands, which read a stopped broker's folder and change nothing in it.

use std::io::{self, BufWriter, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use broker_core::inspect;
use clap::{Args, Subcommand};
use segment_store::{Finding, Inspection, Loss, Record};
use serde_json::{Value, json};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Check every file, and say what any damage has cost. Exits with 1 if there is some
    Verify(Options),
    /// Print every record, and every loss, as a line of JSON
    Dump(Options),
}

#[derive(Args)]
pub(super) struct Options {
    /// The data folder. No broker may be using it
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
}

pub(super) fn run(command: Command) -> anyhow::Result<()> {
    let (Command::Verify(Options { data_dir }) | Command::Dump(Options { data_dir })) = &command;
    let log = Inspection::open(data_dir).context("cannot read the data folder")?;
    match command {
        Command::Verify(_) => verify(&log),
        Command::Dump(_) => dump(&log),
    }
}

fn verify(log: &Inspection) -> anyhow::Result<()> {
    let (mut lines, mut losses) = (Vec::new(), Vec::new());
    let (mut sound, mut damaged_copies, mut unknown) = (0u64, 0, None);
    log.scan(|finding| {
        match finding {
            Finding::Record(record, _) => match inspect::check(record) {
                Ok(()) => sound += 1,
                Err(error) => _ = unknown.get_or_insert(error),
            },
            Finding::Loss(loss) => losses.push(loss),
            Finding::DamagedCopy(path) => {
                damaged_copies += 1;
                lines.push(format!("{path:?} has lost a copy of what another file holds too"));
            }
            Finding::BadIndex(path) => {
                lines.push(format!("{path:?} is missing or bad, and will be rebuilt at no loss"));
            }
            _ => {}
        }
        ControlFlow::Continue(())
    })?;
    for (loss, costs) in losses.iter().zip(inspect::explain_losses(log, &losses)?) {
        lines.push(loss.corruption.to_string());
        lines.extend(costs.is_empty().then(|| "  nothing needed what is gone".into()));
        lines.extend(costs.iter().map(|cost| format!("  may have cost {cost}")));
    }
    if !log.was_closed() {
        lines.push("the broker did not stop cleanly, so bad bytes at the very end count as a write that was cut off".into());
    }
    lines.push(format!("sound records: {sound}\nlosses: {}", losses.len()));
    end_output(writeln!(io::stdout(), "{}", lines.join("\n")))?;

    if let Some(error) = unknown {
        bail!(error);
    }
    ensure!(losses.is_empty(), "the store is damaged; a broker starts without the lost records");
    ensure!(damaged_copies == 0, "the store is damaged, but has lost no record");
    Ok(())
}

fn dump(log: &Inspection) -> anyhow::Result<()> {
    let (mut out, mut written) = (BufWriter::new(io::stdout().lock()), Ok(()));
    log.scan(|finding| {
        written = match finding {
            Finding::Record(record, path) => write_record(&mut out, record, path),
            Finding::Loss(loss) => write_loss(&mut out, &loss),
            _ => Ok(()),
        };
        if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    end_output(written.and_then(|()| out.flush()))
}

fn write_record(out: &mut impl Write, record: Record<'_>, path: &Path) -> io::Result<()> {
    let (offset, file) = (record.offset(), file_name(path));
    let queues = Value::from_iter(record.queues().map(|queue| queue.to_string()));
    let body = inspect::to_json(record.body());
    let body = body.as_deref().unwrap_or(r#"{"kind":"unknown"}"#);
    writeln!(out, r#"{{"offset":{offset},"file":{file},"queues":{queues},"record":{body}}}"#)
}

fn write_loss(out: &mut impl Write, Loss { corruption, .. }: &Loss) -> io::Result<()> {
    let (offsets, file) = (corruption.offsets(), file_name(corruption.path()));
    let lost = json!({"end": offsets.end.get(), "cause": corruption.cause().to_string()});
    writeln!(out, r#"{{"offset":{},"file":{file},"lost":{lost}}}"#, offsets.start)
}

fn file_name(path: &Path) -> Value {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

/// Ignores a pipe that its reader has closed early, as `head` does.
fn end_output(written: io::Result<()>) -> anyhow::Result<()> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}
