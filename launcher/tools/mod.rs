//! The commands other than `rcx run`. They use the head, the agent pool and the registry.

pub mod algo;
pub mod attach;
pub mod bench;
pub mod health;
pub mod logs;
pub mod status;
pub mod topo;
pub mod tune;
