//! A thread that runs connections.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::{io, thread};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use super::lock::CoreLock;

/// Dropping a worker drops its tasks, and waits for its thread.
pub(super) struct Worker {
    handle: Handle,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Worker {
    pub(super) fn start(core: &Arc<CoreLock>, index: usize) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let (handle, core) = (runtime.handle().clone(), core.clone());
        runtime.spawn(async move { core.relay(index).await });
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name(format!("worker-{index}"));
        let thread = thread.spawn(move || drop(runtime.block_on(stopped)))?;
        Ok(Self { handle, running: Some((stop, thread)) })
    }

    pub(super) fn handle(&self) -> Handle {
        self.handle.clone()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
