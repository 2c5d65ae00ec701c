//! What a rank learns from whatever started it.

mod agent;

pub use agent::{AGENT_VARIABLE, Hello, welcome};
pub(crate) use agent::{Welcome, attach};
