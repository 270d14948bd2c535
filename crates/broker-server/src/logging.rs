//! The server's log: which lines are kept, how they look, and where they go.

mod fields;
mod queue;

use std::io::{self, IsTerminal};
use std::sync::Arc;

use anyhow::Context;
use tracing::{Level, Metadata, error};
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::filter::{EnvFilter, filter_fn};
use tracing_subscriber::fmt::{MakeWriter, format};
use tracing_subscriber::layer::{Layer, SubscriberExt};

use self::queue::{Drain, Queue};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LogSettings {
    /// The most verbose level that is kept. `TRACE`, or "protocol", adds a line for each packet.
    pub(crate) level: Level,
    pub(crate) format: LogFormat,
    pub(crate) targets: Targets,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

/// Where each of Hrotti's four kinds of line goes. Warnings count as errors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Targets {
    pub(crate) error: Target,
    pub(crate) info: Target,
    pub(crate) debug: Target,
    pub(crate) protocol: Target,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Target {
    Stdout,
    #[default]
    Stderr,
    Discard,
}

/// The running log. Dropping it writes out the lines that still wait.
pub(crate) struct Log {
    // Standard output is dropped first, since it reports lost lines through standard error.
    _stdout: Option<Drain>,
    _stderr: Drain,
}

/// Starts the process's log. `RUST_LOG`, when set, alone decides which lines are kept.
pub(crate) fn start(settings: LogSettings) -> anyhow::Result<Log> {
    let LogSettings { level, format, targets } = settings;
    let filter = match std::env::var(EnvFilter::DEFAULT_ENV) {
        Ok(directives) if !directives.trim().is_empty() => EnvFilter::try_new(&directives)
            .map_err(|cause| anyhow::anyhow!("RUST_LOG={directives:?}: {cause}"))?
            .boxed(),
        _ => filter_fn(move |line| {
            // openraft logs every call to a node that is down, which broker-cluster logs once.
            *line.level() <= level
                && targets.of(line) != Target::Discard
                && !line.target().starts_with("openraft")
        })
        .with_max_level_hint(level)
        .boxed(),
    };

    let report = |lines| error!(lines, "log lines were dropped: the log is not read fast enough");
    let no_thread = "cannot start the logging thread";
    let uses_stdout = targets.uses(Target::Stdout);
    let stderr = Drain::start(io::stderr(), report).context(no_thread)?;
    let stdout = uses_stdout.then(|| Drain::start(io::stdout(), report));
    let stdout = stdout.transpose().context(no_thread)?;
    let queue = |drain: &Drain| drain.queue.clone();
    let streams = Streams { targets, stdout: stdout.as_ref().map(queue), stderr: queue(&stderr) };

    let layer = tracing_subscriber::fmt::layer().with_writer(streams);
    let layer = match format {
        LogFormat::Json => layer.json().event_format(fields::Json).boxed(),
        LogFormat::Text => {
            let colour = io::stderr().is_terminal()
                && (!uses_stdout || io::stdout().is_terminal())
                && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
            let fields = format::debug_fn(fields::write_text).delimited(" ");
            layer.with_ansi(colour).with_target(false).fmt_fields(fields).boxed()
        }
    };
    tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(filter).with(layer),
    )?;
    Ok(Log { _stdout: stdout, _stderr: stderr })
}

impl Targets {
    fn of(self, line: &Metadata<'_>) -> Target {
        match *line.level() {
            Level::ERROR | Level::WARN => self.error,
            Level::INFO => self.info,
            Level::DEBUG => self.debug,
            _ if line.target() == "protocol" => self.protocol,
            _ => Target::Discard,
        }
    }

    fn uses(self, target: Target) -> bool {
        [self.error, self.info, self.debug, self.protocol].contains(&target)
    }
}

/// Picks each line's queue. If `RUST_LOG` enables a `Discard` line, it goes to standard error.
struct Streams {
    targets: Targets,
    stdout: Option<Arc<Queue>>,
    stderr: Arc<Queue>,
}

impl<'a> MakeWriter<'a> for Streams {
    type Writer = &'a Queue;

    fn make_writer(&'a self) -> &'a Queue {
        &self.stderr
    }

    fn make_writer_for(&'a self, line: &Metadata<'_>) -> &'a Queue {
        match (self.targets.of(line), &self.stdout) {
            (Target::Stdout, Some(stdout)) => stdout,
            _ => &self.stderr,
        }
    }
}
