//! Messages about a debugger in a rank that needs a person's input, as after `breakpoint()`.

use serde::{Deserialize, Serialize};

/// One stop of a debugger. A rank's threads and children can each have one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PromptId {
    pub rank: u32,
    pub number: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PromptReport {
    /// The debugger has stopped, and shows its prompt once it gets [`PromptRequest::Begin`].
    Stopped,
    WantLine,
    /// The program runs again, or has died.
    Left,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PromptRequest {
    /// Someone can type now. If it comes again, that is someone who has not seen the prompt.
    Begin,
    /// Answers `WantLine`. Empty bytes end the input.
    Line(Vec<u8>),
    /// The debugger is to read the rank's standard input, as it would without rcx.
    Decline,
}
