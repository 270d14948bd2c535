//! Whole nodes in one process, on simulated disks, talking through links that can be cut.

mod chaos;
mod damage;
mod failover;
mod fixture;
mod members;
mod network;
mod relay;
mod rig;
mod stalling;
mod standby;
mod storage;
