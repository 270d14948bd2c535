//! What an operator can see of a broker, and do to it.

use crate::audit::Audit;
use crate::protocol::Scratch;
use crate::state::State;

/// A broker's clients, sessions, backlogs and retained messages, from
/// [`Broker::admin`](crate::Broker::admin).
#[allow(dead_code)]
pub struct Admin<'a> {
    pub(crate) state: &'a mut State,
    pub(crate) scratch: &'a mut Scratch,
    pub(crate) audit: &'a mut Audit,
}
