//! Transforms: jq programs that filter, reshape or split messages, run by jaq.
//!
//! A program and a payload may both be hostile. jaq has no limits of its own, so it runs here on a
//! value type that meters every step (`value`, `meter`), with a library that reaches nothing outside
//! the message (`library`), on a thread whose stack is large enough for whatever the meter allows.

mod json;
mod library;
mod line_protocol;
mod meter;
mod program;
mod regex;
mod value;

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, panic, thread};

use broker_core::admin::Message;
use jaq_core::{Ctx, Filter, Vars};

use self::meter::{Metered, STACK_BYTES, Step};
use self::value::Value;

const MAX_OUTPUTS: usize = 10_000;
/// A message's outputs may take this much, and [`OUTPUT_FACTOR`] times its payload besides.
const BASE_OUTPUT_BYTES: usize = 1 << 20;
const OUTPUT_FACTOR: usize = 8;
const MAX_CAUSE_CHARS: usize = 300;

/// A batch is cut short once it has taken this long, so that a slow program still makes progress.
const BATCH_TIME: Duration = Duration::from_millis(500);
/// Fewer messages than this do not pay for a thread of their own.
const MESSAGES_PER_THREAD: usize = 256;
const MAX_THREADS: usize = 4;

/// A message's outputs as JSON text, or why the program failed on it.
pub type Outputs = Result<Vec<String>, String>;

/// A compiled jq program.
#[derive(Clone, derive_more::Debug)]
#[debug("Transform {{ .. }}")]
pub struct Transform {
    filter: Arc<Filter<Metered>>,
    threads: usize,
}

impl Transform {
    /// Compiles a program. The error gives the line and column of the first fault.
    pub fn new(program: &str) -> Result<Self, String> {
        if cfg!(panic = "abort") {
            return Err("transforms need a build with panic = \"unwind\"".into());
        }
        let filter = on_large_stack(|| program::compile(program))??.into();
        let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        Ok(Self { filter, threads })
    }

    /// Runs the program on a message that is given as JSON, within a dispatcher's limits. It blocks.
    pub fn apply_to_json(&self, message: &str) -> Outputs {
        let input =
            || json::parse(message.as_bytes()).map_err(|cause| format!("the input {cause}"));
        on_large_stack(|| self.run(input, message.len()))?
    }

    /// Runs the program on the first of `messages`, and on further ones until time is up or their
    /// outputs have passed `max_outputs` or `max_bytes`.
    ///
    /// It blocks, and fails only if it cannot start a thread.
    pub(super) fn apply(
        &self,
        messages: &[&Message],
        max_outputs: usize,
        max_bytes: usize,
    ) -> Result<Vec<Outputs>, String> {
        let threads = (messages.len() / MESSAGES_PER_THREAD).clamp(1, self.threads);
        let shares = messages.chunks(messages.len().div_ceil(threads).max(1));
        thread::scope(|scope| {
            let start = |share| {
                spawn(scope, move || self.run_each(share, max_outputs, max_bytes / threads))
            };
            let started: Vec<_> = shares.clone().map(start).collect::<Result<_, _>>()?;
            let mut all = Vec::with_capacity(messages.len());
            for (share, thread) in shares.zip(started) {
                let outputs = join(thread);
                let is_cut_short = outputs.len() < share.len();
                all.extend(outputs);
                if is_cut_short {
                    break;
                }
            }
            Ok(all)
        })
    }

    /// How many batches should be transformed at once.
    pub(super) fn parallelism(&self) -> usize {
        self.threads
    }

    fn run_each(
        &self,
        messages: &[&Message],
        max_outputs: usize,
        max_bytes: usize,
    ) -> Vec<Outputs> {
        let (began, mut all, mut bytes) = (Instant::now(), Vec::with_capacity(messages.len()), 0);
        let (reader, mut count) = (json::MessageReader::new(), 0);
        for message in messages {
            let input = || reader.read(message).map_err(|cause| format!("the payload {cause}"));
            let outputs = self.run(input, message.payload.len());
            bytes += outputs.iter().flatten().map(String::len).sum::<usize>();
            count += outputs.as_ref().map_or(0, Vec::len);
            all.push(outputs);
            if count > max_outputs || bytes > max_bytes || began.elapsed() > BATCH_TIME {
                break;
            }
        }
        all
    }

    fn run(&self, input: impl FnOnce() -> Result<Value, String>, input_bytes: usize) -> Outputs {
        let max_bytes = BASE_OUTPUT_BYTES + OUTPUT_FACTOR.saturating_mul(input_bytes);
        let outputs = meter::run(|| {
            let context = Ctx::<Metered>::new(Step::new(&self.filter.lut), Vars::new([]));
            let (mut outputs, mut room) = (Vec::new(), max_bytes);
            for output in self.filter.id.run((context, input()?)) {
                let output = output.map_err(|thrown| match thrown.get_err() {
                    Ok(error) => json::excerpt(error.into_val().as_val(), MAX_CAUSE_CHARS),
                    Err(_) => "it halted".into(),
                })?;
                let text = json::write(output.as_val(), room)
                    .ok_or_else(|| format!("its outputs take more than {max_bytes} bytes"))?;
                if outputs.len() == MAX_OUTPUTS {
                    return Err(format!("it has more than {MAX_OUTPUTS} outputs"));
                }
                room -= text.len();
                outputs.push(text);
            }
            Ok(outputs)
        });
        outputs.flatten().map_err(|cause| format!("the transform failed: {cause}"))
    }
}

fn on_large_stack<T: Send>(job: impl FnOnce() -> T + Send) -> Result<T, String> {
    thread::scope(|scope| spawn(scope, job).map(join))
}

fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope thread::Scope<'scope, '_>,
    job: impl FnOnce() -> T + Send + 'scope,
) -> Result<thread::ScopedJoinHandle<'scope, T>, String> {
    let thread = thread::Builder::new().name("transform".into()).stack_size(STACK_BYTES);
    let failed = |cause: io::Error| format!("cannot start a thread for the transform: {cause}");
    thread.spawn_scoped(scope, job).map_err(failed)
}

fn join<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
}
