//! The messages between the head and an agent, grouped by phase. Both sides are the same build of
//! rcx, so there are no versions to negotiate.
//!
//! ```text
//!         head                 agent
//! conn    Init             ->
//!                          <-  AgentId
//! setup   Stage, File ...  ->                 only with --stage; Files ... with --sync
//!         Prepare          ->
//!                          <-  Ready          the topology, and which programs the host has
//!         File ...         ->
//!         OpenRendezvous   ->                 rank 0's host only
//!                          <-  Rendezvous
//!         MpiLayout, Start ->
//! run                      <-  Started, Output, Exited ...
//!         Stop             ->                 also after every rank has succeeded
//!                          <-  CleanupDone, Done
//! conn    Close            ->
//! ```
//!
//! `rcx health` sends `Check` requests after `Init`, and nothing else.

pub mod checks;
pub mod command;
mod conn;
pub mod files;
pub mod frame;
#[cfg(test)]
mod fuzz;
pub mod mpi;
pub mod pace;
mod prompt;
mod rank;
pub mod readings;
pub mod resume;
mod run;
mod setup;
mod stack;
pub mod stage;

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use self::checks::{CheckRequest, CheckResult};
pub use self::conn::*;
pub use self::prompt::*;
pub use self::rank::*;
pub use self::run::*;
pub use self::setup::*;
pub use self::stack::*;
use crate::base::error::Error;

/// The line that an agent prints before its first frame.
pub const GREETING: &str = "rcx-agent: ready";
/// How the line starts that an agent's reaper prints on stderr, after it has killed the ranks.
pub const AGENT_KILLED: &str = "its agent was killed";

/// Variables to set, or with `None` to remove.
pub type EnvChanges = Vec<(OsString, Option<OsString>)>;
/// The bytes of a `UniqueId`.
pub type IdBytes = serde_bytes::ByteArray<128>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToAgent {
    Conn(ConnRequest),
    Setup(SetupRequest),
    Run(RunRequest),
    Check(Box<CheckRequest>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToHead {
    Conn(ConnReport),
    Setup(SetupReply),
    Io(IoReport),
    Run(RunReport),
    Check(Box<CheckResult>),
    /// In any phase: the scheduler is ending the job, and has sent TERM to the ranks.
    Cancelled,
    /// In any phase: the agent cannot go on with the job. It still cleans up.
    Failed(Error),
}

/// Lets `send` take a message without the variant that wraps its group.
macro_rules! groups {
    ($($group:ty => $outer:ident::$variant:ident,)*) => {$(
        impl From<$group> for $outer {
            fn from(message: $group) -> Self {
                Self::$variant(message.into())
            }
        }
    )*};
}

groups! {
    ConnRequest => ToAgent::Conn,
    SetupRequest => ToAgent::Setup,
    RunRequest => ToAgent::Run,
    CheckRequest => ToAgent::Check,
    ConnReport => ToHead::Conn,
    SetupReply => ToHead::Setup,
    IoReport => ToHead::Io,
    RunReport => ToHead::Run,
    CheckResult => ToHead::Check,
}
