//! Runs one rcx command on a host, for `--head`. After [`super::ConnRequest::Command`] a connection
//! carries only these frames, and is not resumed. The command's input goes up as frames of bytes,
//! and an empty one ends it.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use super::{OutputStream, WindowSize};

/// Set for the command, so that it does not pass itself on again.
pub const FORWARDED: &str = "RCX_FORWARDED";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CommandRequest {
    /// After the name of rcx itself.
    pub arguments: Vec<OsString>,
    /// Set if the output goes to a terminal.
    pub window: Option<WindowSize>,
    /// Both streams go to one place, so they share a pipe and keep their order.
    pub merges_streams: bool,
}

#[derive(Serialize, Deserialize)]
pub enum CommandReport {
    Output(OutputStream, #[serde(with = "serde_bytes")] Vec<u8>),
    Heartbeat,
    Exited(u8),
}
