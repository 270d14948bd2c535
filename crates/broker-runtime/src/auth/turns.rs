//! Sharing the threads that check passwords between the addresses that ask.
//!
//! Each address has a line, and only the head of it, one login for each thread, may wait for a
//! thread. So a crowd at one address delays another by a single check.
//!
//! What has been verified before is looked up at the head of the line and no sooner, and a login
//! that is not found is checked even if its client leaves. So no guess is answered for free.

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

pub(super) struct Turns {
    thread_count: usize,
    threads: Arc<Semaphore>,
    lines: Mutex<HashMap<IpAddr, Line>>,
}

/// It exists while it has members.
struct Line {
    members: usize,
    head: Arc<Semaphore>,
}

/// One login's place in a line, until it is dropped.
struct Place {
    turns: Arc<Turns>,
    network: IpAddr,
}

/// The way to one login's verdict.
pub(super) trait Check: Send + 'static {
    /// Whether it is known to pass, with no need for a thread.
    fn is_proven(&self) -> bool {
        false
    }

    /// It may block.
    fn run(self) -> Verdict;
}

impl<F: FnOnce() -> Verdict + Send + 'static> Check for F {
    fn run(self) -> Verdict {
        self()
    }
}

impl Turns {
    pub(super) fn new(thread_count: usize) -> Arc<Self> {
        let threads = Semaphore::new(thread_count).into();
        Arc::new(Self { thread_count, threads, lines: Mutex::default() })
    }

    /// Dropping the future gives up its place, unless that is at the head of its line.
    pub(super) async fn take(self: &Arc<Self>, address: IpAddr, check: impl Check) -> Verdict {
        let network = network_of(address);
        let (place, head) = {
            let mut lines = self.lines.lock();
            let line = match lines.entry(network) {
                Entry::Vacant(_) if check.is_proven() => return Verdict::Accepted,
                line => line.or_insert_with(|| Line {
                    members: 0,
                    head: Semaphore::new(self.thread_count).into(),
                }),
            };
            line.members += 1;
            (Place { turns: self.clone(), network }, line.head.clone())
        };
        let deadline = Instant::now() + MAX_WAIT;
        let verdict = async move {
            let head = head.acquire_owned().await.ok()?;
            if check.is_proven() {
                return Some(Verdict::Accepted);
            }
            let threads = place.turns.threads.clone();
            let checking = async move {
                let thread = timeout_at(deadline, threads.acquire_owned()).await.ok()?.ok()?;
                let run = move || {
                    let _held = (thread, head, place);
                    check.run()
                };
                tokio::task::spawn_blocking(run).await.ok()
            };
            tokio::spawn(checking).await.ok()?
        };
        timeout_at(deadline, verdict).await.ok().flatten().unwrap_or(Verdict::Unavailable)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if let Entry::Occupied(mut line) = self.turns.lines.lock().entry(self.network) {
            line.get_mut().members -= 1;
            if line.get().members == 0 {
                line.remove();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use tokio::task::{JoinHandle, yield_now};

    use super::*;

    struct Proven;

    impl Check for Proven {
        fn is_proven(&self) -> bool {
            true
        }

        fn run(self) -> Verdict {
            panic!("it needs no thread")
        }
    }

    /// One thread, which 192.0.2.1 holds until `finish`.
    struct Rig {
        turns: Arc<Turns>,
        release: mpsc::Sender<()>,
        checked: Arc<Mutex<Vec<&'static str>>>,
    }

    impl Rig {
        async fn busy() -> Self {
            let (release, held) = mpsc::channel();
            let rig = Self { turns: Turns::new(1), release, checked: Arc::default() };
            rig.ask(1, move || held.recv().map_or(Verdict::Unavailable, |()| Verdict::Refused))
                .await;
            rig
        }

        /// Returns once the login has gone as far as it can.
        async fn ask(&self, host: u8, check: impl Check) -> JoinHandle<Verdict> {
            let turns = self.turns.clone();
            let login =
                tokio::spawn(async move { turns.take([192, 0, 2, host].into(), check).await });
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

        /// What was checked, by the time that `last` had its verdict.
        async fn finish(self, last: JoinHandle<Verdict>, verdict: Verdict) -> Vec<&'static str> {
            self.release.send(()).unwrap();
            assert_eq!(last.await.unwrap(), verdict);
            assert!(self.turns.lines.lock().is_empty());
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
    async fn a_proven_password_waits_behind_the_misses_of_its_own_address_alone() {
        let rig = Rig::busy().await;
        let (own, other) = (rig.ask(1, Proven).await, rig.ask(2, Proven).await);
        assert_eq!(other.await.unwrap(), Verdict::Accepted);
        assert!(!own.is_finished());
        rig.finish(own, Verdict::Accepted).await;
    }

    #[tokio::test]
    async fn leaving_saves_a_check_only_before_the_look_up() {
        let rig = Rig::busy().await;
        let guesses = [rig.guess(2, "head").await, rig.guess(2, "behind").await];
        guesses.iter().for_each(JoinHandle::abort);
        let right = rig.ask(2, Proven).await;
        assert!(!right.is_finished());
        assert_eq!(rig.finish(right, Verdict::Accepted).await, ["head"]);
    }

    #[tokio::test]
    async fn a_fleet_behind_one_address_all_gets_in() {
        let turns = Turns::new(2);
        let fleet = Vec::from_iter((0..15_000).map(|number| {
            let (turns, address) = (turns.clone(), [192, 0, 2, 1].into());
            tokio::spawn(async move {
                match number % 2 {
                    0 => turns.take(address, || Verdict::Accepted).await,
                    _ => turns.take(address, Proven).await,
                }
            })
        }));
        for login in fleet {
            assert_eq!(login.await.unwrap(), Verdict::Accepted);
        }
    }
}
