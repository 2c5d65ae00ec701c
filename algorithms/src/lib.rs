//! Collective schedules: their one form, where they come from, and which one a call gets.

#![forbid(unsafe_code)]

mod algorithm;
pub mod bundled;
mod collective;
mod cost;
mod directory;
mod error;
mod file;
mod generate;
mod layout;
mod plan;
mod preferences;
mod select;

pub use algorithm::{Algorithm, Choice, Request};
pub use collective::Collective;
pub use directory::{Directory, Export};
pub use error::{Defect, Error};
pub use file::FileAlgorithm;
pub use generate::{Generated, Generator};
pub use layout::{Layout, Memory};
pub use plan::{Action, Buffer, Dependency, Lane, Place, Plan, Port, Shape, Step, Wire};
pub use preferences::Preferences;
pub use select::Selector;
