//! The frames between a head and `rcx attach`, which follow [`super::request::ATTACH`].
//!
//! The client first sends the rank that it chose, as an `Option<u32>`. After that it sends only a
//! line of its input, as a `Vec<u8>`, for each [`ToClient::WantLine`]. An empty one ends its input.

use serde::{Deserialize, Serialize};

use crate::protocol::OutputStream;

#[derive(Serialize, Deserialize)]
pub enum ToClient {
    /// The output of an attempt with this many ranks follows.
    Begin(u32),
    Output {
        rank: u32,
        stream: OutputStream,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
        /// The rank is in a debugger, so an unfinished line may be its prompt.
        is_prompt: bool,
    },
    /// Whole lines of rcx's own.
    Message(String),
    WantLine,
    /// The client should exit with this usage error.
    Refused(String),
}
