//! The end that verifies texts and hands them to the app.

mod machine;
mod taken;

use std::path::Path;

pub(super) use machine::ReceiverMachine;

use super::driver::Driver;
use super::store::Store;
use crate::{Error, Key, MessageId, Settings, TextType, UserName};

/// Receives one user's texts, once and in order.
///
/// It works on a thread of its own, so it stays connected while the app is busy, and its methods
/// can be awaited on any runtime. It stops when it is dropped.
#[derive(Debug)]
pub struct Receiver(Driver<ReceiverMachine>);

/// The next item, which the app must confirm. If it is dropped instead, or the process dies first,
/// the same item comes again.
#[derive(Debug)]
#[must_use = "nothing more arrives until this is confirmed"]
pub struct Delivery<'a> {
    /// What has come.
    pub item: Item,
    receiver: &'a Receiver,
}

/// One step of a user's stream.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Item {
    /// A verified text.
    Text(Text),
    /// The sender cancelled the text with this id, which would have come here.
    Gap(MessageId),
}

/// A verified text.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Text {
    /// The id that the sender gave it. A text that comes again after a crash has the same one.
    pub id: MessageId,
    /// The sender's label.
    pub text_type: TextType,
    /// The text itself.
    pub text: String,
}

impl Receiver {
    /// Opens or creates the log of confirmed items in the folder `state`, and starts logging in.
    pub fn start(
        settings: &Settings,
        user: &UserName,
        key: &Key,
        state: impl AsRef<Path>,
    ) -> Result<Self, Error> {
        let (store, taken) = Store::open(state.as_ref())?;
        let machine = ReceiverMachine::new(settings, user.clone(), key, taken);
        Driver::start(machine, store, settings.mqtt_options(format_args!("user-{user}"))).map(Self)
    }

    /// Waits for the next item, through any number of lost connections. It is cancel safe.
    pub async fn next(&mut self) -> Result<Delivery<'_>, Error> {
        let item = self.0.wait_for(|machine| machine.peek().cloned()).await?;
        Ok(Delivery { item, receiver: self })
    }

    /// Sends the last receipt, logs out and releases the state folder.
    pub async fn close(self) -> Result<(), Error> {
        self.0.close().await
    }
}

impl Delivery<'_> {
    /// Says that the app has taken the item. Once this returns, that is on disk: the item will not
    /// come again, and the sender will be told.
    pub async fn confirm(self) -> Result<Item, Error> {
        self.receiver.0.call(ReceiverMachine::take).await.map(|()| self.item)
    }
}
