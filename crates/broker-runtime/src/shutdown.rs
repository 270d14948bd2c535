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

/// Work that can be told to finish by name, or all at once.
#[derive(Default)]
pub struct Roster(Mutex<BTreeMap<String, Shutdown>>);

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

    /// Returns whether all the work ended within `patience`.
    pub fn finish(&self, patience: Duration) -> bool {
        self.begin();
        let mut members = self.0.members.lock();
        self.0.changed.wait_while_for(&mut members, |members| *members > 0, patience);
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

impl Roster {
    /// Registers work under `name`. Gives `None` while other work has that name.
    pub fn work(&self, name: &str) -> Option<Work> {
        let (mut all, own) = (self.0.lock(), Shutdown::default());
        if all.get(name).is_some_and(Shutdown::is_busy) {
            return None;
        }
        let work = own.work();
        all.insert(name.into(), own);
        Some(work)
    }

    /// Whether work of that name is under way.
    pub fn has(&self, name: &str) -> bool {
        self.0.lock().get(name).is_some_and(Shutdown::is_busy)
    }

    /// Returns whether the work ended within `patience`, or None if there is none of that name.
    pub fn finish(&self, name: &str, patience: Duration) -> Option<bool> {
        let own = self.0.lock().remove(name).filter(Shutdown::is_busy)?;
        Some(own.finish(patience))
    }

    /// Tells all the work to finish, without waiting.
    pub fn begin_all(&self) {
        self.0.lock().values().for_each(Shutdown::begin);
    }

    /// Returns whether all the work ended within `patience`.
    pub fn finish_all(&self, patience: Duration) -> bool {
        self.begin_all();
        let deadline = Instant::now() + patience;
        self.0
            .lock()
            .values()
            .all(|own| own.finish(deadline.saturating_duration_since(Instant::now())))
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
