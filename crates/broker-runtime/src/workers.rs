//! The threads that run connections. Each is a single-threaded runtime, and a task stays on the
//! worker that it was spawned on.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};

use tokio::runtime::{Builder, Handle};
use tokio::sync::{SetOnce, oneshot};

use crate::Error;

/// Workers take turns at the core's lock, so past a few they only add contention.
const MAX_WORKERS: usize = 8;

/// A handle to a group of workers.
#[derive(Clone)]
pub struct Workers(Arc<Shared>);

struct Shared {
    handles: Vec<Handle>,
    spawned: AtomicUsize,
    stopping: SetOnce<()>,
}

/// The workers' threads. Dropping this drops their tasks, and waits for the threads.
pub struct WorkerThreads(Vec<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Workers {
    /// Starts one worker for each core, up to eight.
    pub fn start() -> Result<(Self, WorkerThreads), Error> {
        let count = thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS);
        let mut threads = WorkerThreads(Vec::new());
        let handles: io::Result<_> = (0..count).map(|index| threads.add(index)).collect();
        let handles = handles.map_err(Error::Threads)?;
        let shared = Shared { handles, spawned: 0.into(), stopping: SetOnce::new() };
        Ok((Self(Arc::new(shared)), threads))
    }

    /// Runs `task` on the next worker in turn, until it ends or the workers do.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let Shared { handles, spawned, .. } = &*self.0;
        handles[spawned.fetch_add(1, Ordering::Relaxed) % handles.len()].spawn(task);
    }

    /// Closes the ports that accept on these workers. Other tasks go on.
    pub(crate) fn begin_stop(&self) {
        let _ = self.0.stopping.set(());
    }

    /// Fails with [`Error::Stopped`] once a stop has begun.
    pub fn check_running(&self) -> Result<(), Error> {
        if self.0.stopping.initialized() { Err(Error::Stopped) } else { Ok(()) }
    }

    /// Resolves once a stop has begun, or the engine that owns these workers has failed.
    pub async fn stopping(&self) {
        self.0.stopping.wait().await;
    }

    pub(crate) fn handles(&self) -> &[Handle] {
        &self.0.handles
    }
}

impl WorkerThreads {
    fn add(&mut self, index: usize) -> io::Result<Handle> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel());
        let thread = thread::Builder::new().name(format!("worker-{index}"));
        self.0.push((stop, thread.spawn(move || drop(runtime.block_on(stopped)))?));
        Ok(handle)
    }
}

impl Drop for WorkerThreads {
    fn drop(&mut self) {
        for (stop, thread) in self.0.drain(..) {
            drop(stop);
            let _ = thread.join();
        }
    }
}
