//! Live QoS 0 messages that wait in memory for their turn, behind messages that wait in the log.
//!
//! Each message has a *mark*, an offset: it was published after the session's stored messages below
//! the mark, and before the rest.

use std::collections::VecDeque;

use segment_store::Offset;

use super::transmit::{RUN_BYTES, Run};

/// The heap overhead of a `Run`. If QoS 0 and 1 alternate, each QoS 0 message has its own run.
const RUN_OVERHEAD_BYTES: usize = 128;

#[derive(Debug)]
pub(super) struct Deferred {
    /// The mark that the next message gets.
    pub(super) mark: Offset,
    runs: VecDeque<(Offset, Run)>,
}

impl Deferred {
    pub(super) fn new(mark: Offset) -> Self {
        Self { mark, runs: VecDeque::new() }
    }

    pub(super) fn overhead_bytes(&self) -> usize {
        self.runs.len() * RUN_OVERHEAD_BYTES
    }

    pub(super) fn last_run(&mut self) -> &mut Run {
        let has_room = |(mark, run): &mut (Offset, Run)| {
            *mark == self.mark && run.shared.is_none() && run.bytes.len() < RUN_BYTES
        };
        let last = self.runs.pop_back_if(has_room).unwrap_or((self.mark, Run::default()));
        self.runs.push_back(last);
        &mut self.runs.back_mut().expect("one has just been pushed").1
    }

    pub(super) fn pop_due(&mut self, is_due: impl Fn(Offset) -> bool) -> Option<Run> {
        self.runs.pop_front_if(|(mark, _)| is_due(*mark)).map(|(_, run)| run)
    }
}
