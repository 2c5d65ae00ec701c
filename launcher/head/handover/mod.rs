//! `--head HOST`: the user's machine hands a checked job to rcx on HOST, which becomes its head.
//!
//! ```text
//! user's machine                          HOST
//! rcx probe                      ->       says which hosts it cannot log in to
//! copies what is staged          ->
//! starts a listener on those hosts
//! rcx take-over, with the job    ->       detaches, and supervises the job
//! rcx used-hosts, for --fetch    ->       once the job has ended, says where it ran
//! ```
//!
//! No key leaves the user's machine. `registry::heads` passes later commands on.

mod give;
mod results;
mod take;

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

pub use self::give::hand_over;
pub use self::results::{fetch_results, used_hosts};
pub use self::take::{probe, take_over};
use super::payload::Payload;
use crate::spec::{Host, Job, RemoteOptions};

#[derive(Serialize, Deserialize)]
struct Probe {
    hosts: Vec<Host>,
    options: RemoteOptions,
}

/// The input of `rcx take-over`. The files that it gives the sizes of follow it.
#[derive(Serialize, Deserialize)]
struct Handover {
    /// The command line, for the settings. It has only rcx's own flags, and no job file.
    arguments: Vec<OsString>,
    name: String,
    job: Job,
    payload: Payload,
    directory: OsString,
    limits: Vec<u64>,
    umask: u32,
    /// The programs that the head may have to send, each with its index.
    programs: Vec<(usize, u64)>,
    input: Option<u64>,
}
