//! Numbered messages on several topics, for tests that count what a destination has got.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, JoinHandle};

use mqtt_codec::{QoS, Version};
use serde_json::Value;

use crate::http::{Server, wait_until};
use crate::mqtt::{Event, Login, Publication};

pub(crate) const SHIPS: u64 = 7;
const WINDOW: u64 = 50;

pub(crate) fn message(topic: &str, payload: impl Into<Vec<u8>>) -> Publication {
    Publication::new(topic, payload, QoS::AtLeastOnce)
}

fn reading(number: u64) -> Publication {
    message(&format!("ship/{}", number % SHIPS), format!(r#"{{"n":{number}}}"#))
}

pub(crate) fn publish_all(broker: SocketAddr, messages: impl IntoIterator<Item = Publication>) {
    let mut publisher = Login::clean(Version::V5, "bridge").open(broker);
    messages.into_iter().for_each(|message| publisher.publish(&message));
    publisher.disconnect();
}

pub(crate) fn publish(broker: SocketAddr, numbers: Range<u64>) {
    publish_all(broker, numbers.map(reading));
}

/// The status of the one dispatcher, once it is as `is_expected` says.
#[track_caller]
pub(crate) fn status_when(server: &mut Server, is_expected: impl Fn(&Value) -> bool) -> Value {
    let mut status = Last(Value::Null);
    wait_until(|| {
        status.0 = server.http.list("dispatchers?").remove(0);
        is_expected(&status.0)
    });
    status.0.take()
}

/// Shows what a failing test saw last.
struct Last(Value);

impl Drop for Last {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("the dispatcher's status: {:#}", self.0);
        }
    }
}

#[track_caller]
pub(crate) fn drained(server: &mut Server) -> Value {
    status_when(server, |status| status["topics_behind"] == 0 && status["state"] != "rewinding")
}

#[track_caller]
pub(crate) fn failing_with(server: &mut Server, cause: &str) -> String {
    let failure = |status: &Value| status["last_failure"].as_str().unwrap_or_default().to_owned();
    failure(&status_when(server, |status| failure(status).contains(cause)))
}

/// A publisher of rising numbers, until it is stopped or its broker goes.
pub(crate) struct Load {
    first: u64,
    acknowledged: Arc<AtomicU64>,
    is_stopped: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Load {
    pub(crate) fn start(broker: SocketAddr, first: u64) -> Self {
        let (acknowledged, is_stopped) = <(Arc<AtomicU64>, Arc<AtomicBool>)>::default();
        let (count, stop) = (acknowledged.clone(), is_stopped.clone());
        let mut publisher = Login::clean(Version::V5, "load").open(broker);
        let thread = thread::spawn(move || {
            for start in (first..).step_by(WINDOW as usize) {
                (start..start + WINDOW).for_each(|n| publisher.queue(&reading(n).packet()));
                for _ in 0..WINDOW {
                    let Ok(Event::PubAck(_)) = publisher.try_next() else { return };
                    count.fetch_add(1, Ordering::Relaxed);
                }
                if stop.load(Ordering::Relaxed) {
                    return;
                }
                // This only bounds how much there is to check.
                thread::sleep(std::time::Duration::from_millis(20));
            }
        });
        Self { first, acknowledged, is_stopped, thread }
    }

    /// Waits until the broker has acknowledged some more.
    pub(crate) fn run_on(&self) {
        let goal = self.acknowledged.load(Ordering::Relaxed) + 4 * WINDOW;
        wait_until(|| self.acknowledged.load(Ordering::Relaxed) >= goal);
    }

    /// The numbers that were acknowledged.
    pub(crate) fn stop(self) -> Range<u64> {
        self.is_stopped.store(true, Ordering::Relaxed);
        self.thread.join().unwrap();
        self.first..self.first + self.acknowledged.load(Ordering::Relaxed)
    }
}
