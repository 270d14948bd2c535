//! The limits on one run of a transform: its time, its memory and its depth of recursion.
//!
//! jaq asks its context for the program at every step, and builds values only through our type, so
//! both can call [`tick`]. A run that passes a limit is unwound, which `try` in jq cannot catch.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use cpu_time::ThreadTime;
use jaq_core::data::HasLut;
use jaq_core::{DataT, Lut};

use super::value::Value;

/// This is processor time, so that a busy machine or a paused process makes no dead letter.
const MAX_TIME: Duration = Duration::from_secs(1);
/// The clock is read after this many steps.
const STEPS_PER_LOOK: usize = 1024;
/// Work on this many bytes counts as a step.
const BYTES_PER_STEP: usize = 64;

pub(super) const MAX_MEMORY_BYTES: usize = 64 << 20;
/// The most values and contexts that jaq may hold. This bounds its own memory, and the length of
/// its linked lists, which it drops recursively.
const MAX_HANDLES: usize = 200_000;

/// Unoptimised code takes about four times the stack.
const STACK_FACTOR: usize = if cfg!(debug_assertions) { 4 } else { 1 };
const MAX_RECURSION_BYTES: usize = STACK_FACTOR * (4 << 20);
/// Besides recursion, the stack has room for dropping a list of [`MAX_HANDLES`] links.
pub(super) const STACK_BYTES: usize = STACK_FACTOR * (32 << 20);

/// The limit that a run has passed.
#[derive(Debug, Clone, Copy, derive_more::Display)]
pub(super) enum Limit {
    #[display("it ran for more than 1 s")]
    Time,
    #[display("it needs too much memory")]
    Memory,
    #[display("it recurses too deeply")]
    Recursion,
    #[display("it nests a value too deeply")]
    Nesting,
}

struct Meter {
    steps: Cell<usize>,
    /// When the run first read the clock. Most runs end before they do.
    began: Cell<Option<ThreadTime>>,
    bytes: Cell<usize>,
    handles: Cell<usize>,
    /// An address near the base of the run's stack.
    stack_base: Cell<usize>,
}

thread_local! {
    static METER: Meter = const {
        Meter {
            steps: Cell::new(0),
            began: Cell::new(None),
            bytes: Cell::new(0),
            handles: Cell::new(0),
            stack_base: Cell::new(0),
        }
    };
}

/// Runs `job` with fresh limits. A panic in jaq fails this run alone.
pub(super) fn run<T>(job: impl FnOnce() -> T) -> Result<T, String> {
    METER.with(|meter| {
        meter.steps.set(0);
        meter.began.set(None);
        meter.stack_base.set(stack_address());
    });
    panic::catch_unwind(AssertUnwindSafe(job)).map_err(|payload| {
        match payload.downcast::<Limit>() {
            Ok(limit) => limit.to_string(),
            Err(_) => "jaq could not run it".into(),
        }
    })
}

/// Ends the run. Unlike a panic, this prints nothing.
#[cold]
pub(super) fn exceed(limit: Limit) -> ! {
    panic::resume_unwind(Box::new(limit))
}

/// Counts a step that works on `bytes`, and ends the run if it is past a limit.
#[inline]
pub(super) fn tick(bytes: usize) {
    METER.with(|meter| {
        meter.steps.update(|steps| steps + 1 + bytes / BYTES_PER_STEP);
        if meter.stack_base.get().abs_diff(stack_address()) > MAX_RECURSION_BYTES {
            exceed(Limit::Recursion);
        }
        if meter.steps.get() >= STEPS_PER_LOOK {
            meter.look();
        }
    });
}

/// Ends the run unless it has room for `bytes` more.
#[inline]
pub(super) fn need(bytes: usize) {
    if bytes > room_bytes() {
        exceed(Limit::Memory);
    }
}

#[inline]
pub(super) fn room_bytes() -> usize {
    MAX_MEMORY_BYTES.saturating_sub(METER.with(|meter| meter.bytes.get()))
}

/// Reads the clock now, around work that may be slow and has no steps.
pub(super) fn look() {
    METER.with(Meter::look);
}

#[inline(always)]
fn stack_address() -> usize {
    let marker = 0u8;
    (&raw const marker).addr()
}

impl Meter {
    #[cold]
    fn look(&self) {
        let now = ThreadTime::now();
        let began = self.began.get().unwrap_or(now);
        self.began.set(Some(began));
        self.steps.set(0);
        if self.handles.get() > MAX_HANDLES {
            exceed(Limit::Memory);
        }
        if now.duration_since(began) > MAX_TIME {
            exceed(Limit::Time);
        }
    }
}

/// Memory that counts against the limit until this is dropped.
#[derive(Debug)]
pub(super) struct Charge(usize);

impl Charge {
    pub(super) fn new(bytes: usize) -> Self {
        need(bytes);
        METER.with(|meter| meter.bytes.update(|used| used + bytes));
        Self(bytes)
    }

    pub(super) fn add(&mut self, bytes: usize) {
        self.0 += std::mem::take(&mut Self::new(bytes).0);
    }

    pub(super) fn bytes(&self) -> usize {
        self.0
    }
}

impl Drop for Charge {
    #[inline]
    fn drop(&mut self) {
        METER.with(|meter| meter.bytes.update(|used| used - self.0));
    }
}

/// Counts against [`MAX_HANDLES`] until it is dropped.
#[derive(Debug)]
pub(super) struct Handle(());

impl Handle {
    #[inline]
    pub(super) fn new() -> Self {
        METER.with(|meter| meter.handles.update(|count| count + 1));
        Self(())
    }
}

impl Clone for Handle {
    #[inline]
    fn clone(&self) -> Self {
        Self::new()
    }
}

impl Drop for Handle {
    #[inline]
    fn drop(&mut self) {
        METER.with(|meter| meter.handles.update(|count| count - 1));
    }
}

/// Tells jaq to run on [`Value`] and [`Step`].
pub(super) struct Metered;

impl DataT for Metered {
    type V<'a> = Value;
    type Data<'a> = Step<'a>;
}

/// jaq's access to the compiled program, which counts each use as a step.
#[derive(Clone)]
pub(super) struct Step<'a> {
    program: &'a Lut<Metered>,
    _handle: Handle,
}

impl<'a> Step<'a> {
    pub(super) fn new(program: &'a Lut<Metered>) -> Self {
        Self { program, _handle: Handle::new() }
    }
}

impl<'a> HasLut<'a, Metered> for Step<'a> {
    #[inline]
    fn lut(&self) -> &'a Lut<Metered> {
        tick(0);
        self.program
    }
}
