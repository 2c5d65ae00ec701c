//! Collective schedules: the plan that executors run, its generators, MSCCL files, the verifier,
//! and the selection of an algorithm for a call. The runtime and the launcher both use it.

#![forbid(unsafe_code)]

mod algorithm;
pub mod bundled;
mod collective;
mod cost;
mod describe;
mod directory;
mod draw;
mod error;
mod file;
mod generate;
pub mod limits;
mod msccl;
mod node_map;
pub mod pipeline;
mod plan;
mod preferences;
mod schedule;
mod select;
mod terms;
mod text;
mod verify;

pub use algorithm::{Algorithm, Choice, Request};
pub use collective::Collective;
pub use cost::RdmaSpeed;
pub use directory::{AlgoSet, Basis, Export, Index, Rule, parse_size};
pub use draw::Drawing;
pub use error::{Defect, Error, Fault};
pub use file::FileAlgorithm;
pub use generate::{Generated, Generator};
pub use msccl::{Draft, Header};
pub use node_map::{Memory, NodeMap};
pub use plan::{
    Action, Buffer, Dependency, PeerChannel, Place, Plan, Protocol, Sequence, Shape, Step,
};
pub use preferences::Preferences;
pub use schedule::Schedule;
pub use select::Selector;
pub use terms::SequenceTerms;
pub use text::{NotText, decode_text};
pub use verify::{Proof, verify};
