//! What every other module builds on: errors, logging, settings, the operating system and waiting.

pub(crate) mod error;
pub(crate) mod lock_free;
pub(crate) mod log;
pub(crate) mod os;
pub(crate) mod settings;
pub(crate) mod timeout;
pub(crate) mod wait;
