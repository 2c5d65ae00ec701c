//! The crate's behaviour, through its public API.

mod bundled;
mod corpus;
mod dialects;
mod directories;
mod fuzz;
mod generators;
mod pipelines;
mod refusals;
mod selection;
mod support;
