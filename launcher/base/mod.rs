//! What every other part uses: errors, logging, formatting and the operating system.

pub mod environment;
pub mod error;
pub mod format;
pub mod full_screen;
pub mod limits;
pub mod log;
pub mod os;
pub mod output_file;
pub mod program;
pub mod signals;
