//! Lets work that is under way finish before the engine stops.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::SetOnce;

/// Tells a group of tasks and threads to finish, and waits for them.
#[derive(Clone, Default)]
pub struct Shutdown(Arc<Shared>);

/// One member of the group, until it is dropped.
pub struct Work(Arc<Shared>);

/// Named pieces of work, which can be told to finish one by one or all at once.
#[derive(Default)]
pub struct NamedTasks(Mutex<BTreeMap<String, Shutdown>>);

#[derive(Default)]
struct Shared {
    begun: SetOnce<()>,
    members: Mutex<usize>,
    changed: Condvar,
}

impl Shutdown {
    /// Adds a member to the group.
    pub fn work(&self) -> Work {
        *self.0.members.lock() += 1;
        Work(self.0.clone())
    }

    /// Tells all the work to finish, and returns whether it ended within `timeout`.
    pub fn finish(&self, timeout: Duration) -> bool {
        self.begin();
        let mut members = self.0.members.lock();
        self.0.changed.wait_while_for(&mut members, |members| *members > 0, timeout);
        *members == 0
    }

    /// Tells the members to finish, without waiting.
    pub fn begin(&self) {
        let _members = self.0.members.lock();
        let _ = self.0.begun.set(());
        self.0.changed.notify_all();
    }

    fn is_busy(&self) -> bool {
        *self.0.members.lock() > 0
    }
}

impl NamedTasks {
    /// Registers work under `name`. Gives `None` while other work has that name.
    pub fn work(&self, name: &str) -> Option<Work> {
        let (mut all, group) = (self.0.lock(), Shutdown::default());
        if all.get(name).is_some_and(Shutdown::is_busy) {
            return None;
        }
        let work = group.work();
        all.insert(name.into(), group);
        Some(work)
    }

    /// Whether work of that name is under way.
    pub fn has(&self, name: &str) -> bool {
        self.0.lock().get(name).is_some_and(Shutdown::is_busy)
    }

    /// Tells the work `name` to finish, and returns whether it ended within `timeout`, or `None` if
    /// there is no such work.
    pub fn finish(&self, name: &str, timeout: Duration) -> Option<bool> {
        let group = self.0.lock().remove(name).filter(Shutdown::is_busy)?;
        Some(group.finish(timeout))
    }

    /// Tells all the work to finish, without waiting.
    pub fn begin_all(&self) {
        self.0.lock().values().for_each(Shutdown::begin);
    }

    /// Tells all the work to finish, and returns whether it ended within `timeout`.
    pub fn finish_all(&self, timeout: Duration) -> bool {
        self.begin_all();
        let deadline = Instant::now() + timeout;
        self.0
            .lock()
            .values()
            .all(|group| group.finish(deadline.saturating_duration_since(Instant::now())))
    }
}

impl Work {
    /// Resolves once it is time to finish.
    pub async fn ending(&self) {
        self.0.begun.wait().await;
    }

    /// Blocks for `duration` at most, and returns whether it is time to finish.
    pub fn ends_within(&self, duration: Duration) -> bool {
        let Shared { begun, members, changed } = &*self.0;
        changed.wait_while_for(&mut members.lock(), |_| !begun.initialized(), duration);
        begun.initialized()
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        *self.0.members.lock() -= 1;
        if self.0.begun.initialized() {
            self.0.changed.notify_all();
        }
    }
}
