//! Runs a machine on a thread of its own, so that its syncs and compression never stall the app's
//! runtime, and a busy app never stalls the keep-alive.

use std::sync::Arc;
use std::time::Instant;
use std::{fmt, thread};

use mqtt_client::Options;
use tokio::sync::{mpsc, oneshot, watch};

use super::link::Link;
use super::machine::Machine;
use super::store::Store;
use crate::Error;

/// How many calls can wait, and so share one sync.
const QUEUED_CALLS: usize = 64;

/// Changes a machine, and gives the reply to send once the change is durable.
type Call<M> = Box<dyn FnOnce(&mut M) -> Reply + Send>;
type Reply = Box<dyn FnOnce() + Send>;

enum Request<M> {
    Call(Call<M>),
    Stop,
}

/// The app's handle on a running machine, which stops when the last clone is dropped.
pub(crate) struct Driver<M> {
    requests: mpsc::Sender<Request<M>>,
    /// The machine's revision or, once it has stopped, the reason.
    status: watch::Receiver<Result<u64, Error>>,
}

impl<M: Machine + Send + 'static> Driver<M> {
    pub(crate) fn start(mut machine: M, mut store: Store, options: Options) -> Result<Self, Error> {
        let (requests, mut inbox) = mpsc::channel(QUEUED_CALLS);
        let (announce, status) = watch::channel(Ok(0));
        let announce_end = announce.clone();
        let work = move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let runtime = runtime.map_err(|cause| Error::Start(Arc::new(cause)))?;
            let mut link = Link::new(options, &machine);
            let running = run(&mut machine, &mut store, &mut link, &mut inbox, &announce);
            let closed = runtime.block_on(running).and_then(|()| store.close());
            if closed.is_ok() {
                machine.final_messages().iter().for_each(|message| link.publish(message));
                runtime.block_on(link.close());
            }
            // A DNS look-up may still be blocked on a dead link.
            runtime.shutdown_background();
            closed.and(Err(Error::Stopped))
        };
        let spawned = thread::Builder::new()
            .name("textdist".into())
            .spawn(move || drop(announce_end.send_replace(work())));
        spawned.map(|_| Self { requests, status }).map_err(|cause| Error::Start(Arc::new(cause)))
    }

    /// Runs `body` on the machine, and returns once whatever it changed is on disk.
    pub(crate) async fn call<T: Send + 'static>(
        &self,
        body: impl FnOnce(&mut M) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, replied) = oneshot::channel();
        let call: Call<M> = Box::new(move |machine| {
            let outcome = body(machine);
            Box::new(move || drop(reply.send(outcome)))
        });
        // Sending fails only if the machine has stopped, which `stopped` reports below.
        let _ = self.requests.send(Request::Call(call)).await;
        tokio::select! {
            biased;
            Ok(outcome) = replied => Ok(outcome),
            error = self.stopped() => Err(error),
        }
    }

    /// Runs `find` after each change, until it returns `Some`.
    pub(crate) async fn wait_for<T: Send + 'static>(
        &self,
        find: impl Fn(&M) -> Option<T> + Clone + Send + 'static,
    ) -> Result<T, Error> {
        loop {
            let find = find.clone();
            match self.call(move |machine| find(machine).ok_or(machine.revision())).await? {
                Ok(found) => return Ok(found),
                Err(revision) => self.changed(revision).await?,
            }
        }
    }

    pub(crate) async fn changed(&self, seen: u64) -> Result<(), Error> {
        let mut status = self.status.clone();
        let latest =
            status.wait_for(|status| !matches!(*status, Ok(revision) if revision <= seen)).await;
        latest.map_or(Err(Error::Stopped), |status| status.clone().map(drop))
    }

    pub(crate) async fn stopped(&self) -> Error {
        self.changed(u64::MAX).await.err().unwrap_or(Error::Stopped)
    }

    pub(crate) async fn close(&self) -> Result<(), Error> {
        let _ = self.requests.send(Request::Stop).await;
        match self.stopped().await {
            Error::Stopped => Ok(()),
            error => Err(error),
        }
    }
}

async fn run<M: Machine>(
    machine: &mut M,
    store: &mut Store,
    link: &mut Link,
    inbox: &mut mpsc::Receiver<Request<M>>,
    announce: &watch::Sender<Result<u64, Error>>,
) -> Result<(), Error> {
    let (mut requests, mut stopping) = (Vec::new(), false);
    while !stopping {
        let wake_at = machine.poll_timeout().filter(|_| link.has_room());
        tokio::select! {
            advanced = link.advance(machine) => advanced?,
            count = inbox.recv_many(&mut requests, QUEUED_CALLS) => stopping = count == 0,
            () = tokio::time::sleep_until(wake_at.unwrap_or_else(Instant::now).into()), if wake_at.is_some() => {}
        }
        let mut replies = Vec::new();
        for request in requests.drain(..) {
            match request {
                Request::Call(call) => replies.push(call(machine)),
                Request::Stop => stopping = true,
            }
        }
        store.commit(machine.saved())?;
        replies.into_iter().for_each(|reply| reply());

        while link.has_room()
            && let Some(message) =
                machine.poll_transmit(Instant::now(), &|offset| store.read(offset))?
        {
            link.publish(&message);
        }
        // The messages above are only queued, so this commit still precedes their sending.
        store.commit(machine.saved())?;
        let revision = machine.revision();
        announce.send_if_modified(|status| {
            std::mem::replace(status, Ok(revision)).ok() != Some(revision)
        });
    }
    Ok(())
}

impl<M> Clone for Driver<M> {
    fn clone(&self) -> Self {
        Self { requests: self.requests.clone(), status: self.status.clone() }
    }
}

impl<M> fmt::Debug for Driver<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.status.borrow().fmt(f)
    }
}
