//! `rcx relay`, a child of the head that holds its connections to other hosts. `ps` shows it as
//! `job-relay`.
//!
//! It has a process group of its own, so it goes on answering the agents while the head is suspended
//! or blocked. If the head is killed, it tells them at once. Every message names its host. In a large
//! job it is the root of the launch `tree`.

mod client;
mod server;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub use self::client::start;
pub use self::server::{ask, head_group, main, step_aside};
use super::pool::{Notice, Request};
use super::ssh::Passphrases;
use crate::spec::{Host, RemoteOptions};

/// The head's first message.
#[derive(Serialize, Deserialize)]
struct Open {
    hosts: Vec<(usize, Host)>,
    options: RemoteOptions,
    /// What the user typed for earlier relays.
    passphrases: Passphrases,
}

#[derive(Serialize, Deserialize)]
enum ToRelay {
    /// Requests refer to `frames` by index, so what goes to many hosts is carried and kept once.
    Requests { frames: Vec<ByteBuf>, requests: Vec<(usize, Request<usize>)> },
    /// `None` if the head has no terminal to ask on.
    Answer(Option<String>),
}

#[derive(Serialize, Deserialize)]
enum FromRelay {
    Notice(Notice),
    /// A message for the user.
    Say(String),
    Ask(Question),
    /// Ends [`Question::StepAside`].
    Return,
}

/// The terminal is the head's, so the head asks.
#[derive(Serialize, Deserialize)]
pub enum Question {
    Text(String),
    /// The passphrase of this key file.
    Passphrase(PathBuf),
    /// Asks only that the head leave the terminal to `ssh`.
    StepAside,
}
