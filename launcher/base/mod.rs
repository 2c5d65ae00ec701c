//! What every other part uses: errors, logging, formatting and the operating system.

pub mod environment;
pub mod error;
pub mod full_screen;
pub mod message;
pub mod program;
pub mod signals;
pub mod system;
pub mod words;
