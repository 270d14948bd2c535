//! The crate as its users see it, on real folders and on the simulated disk.

mod backup;
mod crash;
mod damage;
mod fixture;
mod folder;
mod inspection;
mod log;
mod reclaim;
mod rig;
mod space;
mod sync_interval;
mod topic_queue;
