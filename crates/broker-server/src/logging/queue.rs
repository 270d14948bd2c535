//! Carries log lines to a thread that writes them.
//!
//! Lines are logged under the broker's lock, so logging one never waits for the stream. When the
//! stream falls too far behind, whole lines are dropped, counted and reported.
//!
//! `tracing-appender` does not fit: it bounds lines and not bytes, and when its queue is full at
//! exit it prints to standard output, which blocks for ever if that is the stalled stream.

use std::io::{self, Write};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{mem, thread};

use parking_lot::{Condvar, Mutex};

/// The most bytes that may be queued, besides those being written. One line always fits.
const CAPACITY_BYTES: usize = 4 << 20;

/// The thread sleeps after each write, so that a busy log wakes it once per batch, not per line.
const BATCH_DELAY: Duration = Duration::from_millis(2);

/// How long a stream that nobody reads can hold up the exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// The writing end. Each `write` must be one whole line.
#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    lines: Vec<u8>,
    dropped: u64,
    closed: bool,
}

impl Write for &Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut state = self.state.lock();
        if state.lines.is_empty() || state.lines.len() + line.len() <= CAPACITY_BYTES {
            state.lines.extend_from_slice(line);
        } else {
            state.dropped += 1;
        }
        drop(state);
        self.changed.notify_one();
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Queue {
    /// Waits for lines, and returns them with the number dropped. `None` once closed and empty.
    fn take(&self) -> Option<(Vec<u8>, u64)> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.lines.is_empty() && !state.closed);
        let batch = (mem::take(&mut state.lines), mem::take(&mut state.dropped));
        (!batch.0.is_empty()).then_some(batch)
    }
}

/// The thread that empties a queue into a stream. Dropping it waits for the lines that are left.
pub(super) struct Drain {
    pub(super) queue: Arc<Queue>,
    finished: mpsc::Receiver<()>,
}

impl Drain {
    /// `report` is told how many lines were dropped, at a moment when the queue has room again.
    pub(super) fn start(
        mut stream: impl Write + Send + 'static,
        report: impl Fn(u64) + Send + 'static,
    ) -> io::Result<Self> {
        let queue = Arc::new(Queue::default());
        let (finish, finished) = mpsc::channel();
        let source = queue.clone();
        thread::Builder::new().name("log".into()).spawn(move || {
            while let Some((lines, dropped)) = source.take() {
                if dropped > 0 {
                    report(dropped);
                }
                // A failed write cannot be logged, and must not stop the broker.
                let _ = stream.write_all(&lines).and_then(|()| stream.flush());
                thread::sleep(BATCH_DELAY);
            }
            drop(finish);
        })?;
        Ok(Self { queue, finished })
    }
}

impl Drop for Drain {
    fn drop(&mut self) {
        self.queue.state.lock().closed = true;
        self.queue.changed.notify_one();
        let _ = self.finished.recv_timeout(FLUSH_TIMEOUT);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn a_stalled_stream_blocks_nobody_and_every_line_is_written_or_counted() {
        let (reader, writer) = io::pipe().unwrap();
        let (report, reports) = mpsc::channel();
        let drain = Drain::start(writer, move |lines| report.send(lines).unwrap()).unwrap();
        let total = 4 * CAPACITY_BYTES / 1000;
        for number in 0..total {
            (&*drain.queue).write_all(format!("{number:0999}\n").as_bytes()).unwrap();
        }

        let reading = thread::spawn(|| BufReader::new(reader).lines().collect::<Result<_, _>>());
        drop(drain);
        let lines: Vec<String> = reading.join().unwrap().unwrap();
        let dropped: u64 = reports.iter().sum();

        assert!(dropped > 0);
        assert_eq!(lines.len() + dropped as usize, total);
        assert!(lines.is_sorted() && lines.iter().all(|line| line.len() == 999));
    }
}
