//! The broker as its users run it: the real binary, and the library inside a program. Every port is
//! a free one on loopback.

mod admin;
mod bridge;
mod check;
mod clock;
mod closing;
#[cfg(target_os = "linux")]
mod cluster;
mod embedded;
mod faulty_store;
mod fleet;
mod full;
mod history;
mod hrotti;
mod http;
mod kafka;
mod kill;
mod library;
mod lifecycle;
mod listeners;
mod logs;
mod mqtt;
mod old_names;
mod packet_size;
mod packets;
#[cfg(target_os = "linux")]
mod postgres;
mod process;
mod secure;
#[cfg(target_os = "linux")]
mod slow_client;
#[cfg(target_os = "linux")]
mod small_machine;
mod storage;
mod store;
