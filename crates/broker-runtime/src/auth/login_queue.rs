//! Login queues, which share the threads that check passwords fairly between client addresses.
//!
//! Each address has a queue. Only its head, the first `thread_count` logins, may wait for a thread.
//! So a flood from one address delays another address by a single check.
//!
//! The cache of verified passwords is consulted only at the head of the queue, and a login that
//! misses it is hashed even if its client leaves. So the cache does not make guessing any cheaper.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use super::Verdict;
use crate::network::network_of;

/// How long a login waits for its verdict. It is long, since a whole fleet may be ahead of it.
const MAX_WAIT: Duration = Duration::from_secs(60);

pub(super) struct LoginQueues {
    thread_count: usize,
    threads: Arc<Semaphore>,
    queues: Mutex<HashMap<IpAddr, Queue>>,
}

/// The logins of one address. It is removed with its last member.
struct Queue {
    members: usize,
    head: Arc<Semaphore>,
}

/// Counts one login in its queue, until it is dropped.
struct Member {
    logins: Arc<LoginQueues>,
    network: IpAddr,
}

pub(super) trait Check: Send + 'static {
    /// Whether the password has been verified before, so that no thread is needed.
    fn is_cached(&self) -> bool {
        false
    }

    /// Checks the login, on a thread where it may block.
    fn run(self) -> Verdict;
}

impl<F: FnOnce() -> Verdict + Send + 'static> Check for F {
    fn run(self) -> Verdict {
        self()
    }
}

impl LoginQueues {
    pub(super) fn new(thread_count: usize) -> Arc<Self> {
        let threads = Semaphore::new(thread_count).into();
        Arc::new(Self { thread_count, threads, queues: Mutex::default() })
    }

    /// Queues `check` under `address`, and waits for its verdict. Dropping the future cancels the check,
    /// unless it has reached the head of the queue.
    pub(super) async fn check(self: &Arc<Self>, address: IpAddr, check: impl Check) -> Verdict {
        let network = network_of(address);
        let (member, head) = {
            let mut queues = self.queues.lock();
            let queue = match queues.entry(network) {
                Entry::Vacant(_) if check.is_cached() => return Verdict::Accepted,
                queue => queue.or_insert_with(|| Queue {
                    members: 0,
                    head: Semaphore::new(self.thread_count).into(),
                }),
            };
            queue.members += 1;
            (Member { logins: self.clone(), network }, queue.head.clone())
        };
        let deadline = Instant::now() + MAX_WAIT;
        let verdict = async move {
            let head = head.acquire_owned().await.ok()?;
            if check.is_cached() {
                return Some(Verdict::Accepted);
            }
            let threads = member.logins.threads.clone();
            let checking = async move {
                let thread = timeout_at(deadline, threads.acquire_owned()).await.ok()?.ok()?;
                let run = move || {
                    // Dropped in this order: the login has left its queue before the next one runs.
                    let _held = (member, thread, head);
                    check.run()
                };
                tokio::task::spawn_blocking(run).await.ok()
            };
            tokio::spawn(checking).await.ok()?
        };
        timeout_at(deadline, verdict).await.ok().flatten().unwrap_or(Verdict::Unavailable)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if let Entry::Occupied(mut queue) = self.logins.queues.lock().entry(self.network) {
            queue.get_mut().members -= 1;
            if queue.get().members == 0 {
                queue.remove();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use tokio::task::{JoinHandle, yield_now};

    use super::*;

    struct Cached;

    impl Check for Cached {
        fn is_cached(&self) -> bool {
            true
        }

        fn run(self) -> Verdict {
            panic!("it needs no thread")
        }
    }

    /// Login queues with one thread, which 192.0.2.1 holds until `finish`.
    struct Rig {
        logins: Arc<LoginQueues>,
        release: mpsc::Sender<()>,
        checked: Arc<Mutex<Vec<&'static str>>>,
    }

    impl Rig {
        async fn busy() -> Self {
            let (release, held) = mpsc::channel();
            let rig = Self { logins: LoginQueues::new(1), release, checked: Arc::default() };
            rig.ask(1, move || held.recv().map_or(Verdict::Unavailable, |()| Verdict::Refused))
                .await;
            rig
        }

        /// Returns once the login has gone as far as it can.
        async fn ask(&self, host: u8, check: impl Check) -> JoinHandle<Verdict> {
            let logins = self.logins.clone();
            let login =
                tokio::spawn(async move { logins.check([192, 0, 2, host].into(), check).await });
            for _ in 0..4 {
                yield_now().await;
            }
            login
        }

        async fn guess(&self, host: u8, name: &'static str) -> JoinHandle<Verdict> {
            let checked = self.checked.clone();
            let check = move || {
                checked.lock().push(name);
                Verdict::Refused
            };
            self.ask(host, check).await
        }

        /// Frees the thread, awaits `last`, and returns the guesses checked so far.
        async fn finish(self, last: JoinHandle<Verdict>, verdict: Verdict) -> Vec<&'static str> {
            self.release.send(()).unwrap();
            assert_eq!(last.await.unwrap(), verdict);
            assert!(self.logins.queues.lock().is_empty());
            self.checked.lock().clone()
        }
    }

    #[tokio::test]
    async fn addresses_are_served_in_turn() {
        let rig = Rig::busy().await;
        rig.guess(1, "crowd").await;
        let last = rig.guess(1, "crowd").await;
        rig.guess(2, "other").await;
        assert_eq!(rig.finish(last, Verdict::Refused).await, ["other", "crowd", "crowd"]);
    }

    #[tokio::test]
    async fn a_cached_password_waits_behind_the_misses_of_its_own_address_alone() {
        let rig = Rig::busy().await;
        let (same, other) = (rig.ask(1, Cached).await, rig.ask(2, Cached).await);
        assert_eq!(other.await.unwrap(), Verdict::Accepted);
        assert!(!same.is_finished());
        rig.finish(same, Verdict::Accepted).await;
    }

    #[tokio::test]
    async fn leaving_saves_a_check_only_before_the_look_up() {
        let rig = Rig::busy().await;
        let guesses = [rig.guess(2, "head").await, rig.guess(2, "behind").await];
        guesses.iter().for_each(JoinHandle::abort);
        let right = rig.ask(2, Cached).await;
        assert!(!right.is_finished());
        assert_eq!(rig.finish(right, Verdict::Accepted).await, ["head"]);
    }

    #[tokio::test]
    async fn a_fleet_behind_one_address_all_gets_in() {
        let logins = LoginQueues::new(2);
        let fleet = Vec::from_iter((0..15_000).map(|number| {
            let (logins, address) = (logins.clone(), [192, 0, 2, 1].into());
            tokio::spawn(async move {
                match number % 2 {
                    0 => logins.check(address, || Verdict::Accepted).await,
                    _ => logins.check(address, Cached).await,
                }
            })
        }));
        for login in fleet {
            assert_eq!(login.await.unwrap(), Verdict::Accepted);
        }
    }
}
