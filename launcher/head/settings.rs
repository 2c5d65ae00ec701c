//! The options that `cli` and `tools` give to the head: how a job is supervised and shown. What it
//! runs and where is in `spec::Job`.

use std::ffi::OsString;
use std::io::PipeWriter;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::pin::Pin;
use std::str::FromStr;
use std::sync::Arc;

use rcx_runtime::SocketConfig;

use super::Health;
use crate::registry::Name;
use crate::spec::{Host, Job};
use crate::supervise::Policy;

/// Checks the hosts before the first attempt, and may replace some with spares.
pub type Preflight = Box<dyn Fn(&mut Job) -> crate::base::error::Result<()>>;

/// Checks some hosts before a restart, and their links to one of the job's good hosts.
pub type HostCheck =
    Box<dyn Fn(&Job, &[Host], Option<&Host>) -> Pin<Box<dyn Future<Output = Vec<Health>>>>>;

#[derive(Default)]
pub struct Settings {
    pub policy: Policy,
    pub restarts: u32,
    pub network: SocketConfig,
    pub preflight: Option<Preflight>,
    pub check_hosts: Option<HostCheck>,
    pub output: OutputOptions,
    pub log_dir: Option<PathBuf>,
    pub trace: Option<PathBuf>,
    pub metrics: Option<PathBuf>,
    /// A shell command.
    pub on_failure: Option<OsString>,
    /// If `None`, a name is generated.
    pub name: Option<Name>,
    pub detaches: bool,
    pub stdin: Stdin,
}

/// Who reads the head's standard input. The other ranks find theirs empty.
#[derive(Clone, Copy, Debug, Default)]
pub enum Stdin {
    #[default]
    Nobody,
    /// Rank 0, without the user's having said so.
    Usual,
    Rank(u32),
}

impl FromStr for Stdin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "none" => Ok(Self::Nobody),
            rank => rank.parse().map(Self::Rank).or(Err("write a rank's number, or none")),
        }
    }
}

/// What the console shows of the ranks' output. Log files always get all of it, unmodified.
#[derive(Clone, Debug, Default)]
pub struct OutputOptions {
    /// If `None`, lines are tagged when there are several ranks and stdout is a terminal.
    pub tags: Option<bool>,
    pub timestamps: bool,
    pub ranks: Option<RankSet>,
    /// Takes the place of rcx's stdout.
    pub stdout: Option<Arc<PipeWriter>>,
}

/// `0,4-7`
#[derive(Clone, Debug)]
pub struct RankSet(Vec<RangeInclusive<u32>>);

impl RankSet {
    pub fn contains(&self, rank: u32) -> bool {
        self.0.iter().any(|range| range.contains(&rank))
    }
}

impl FromStr for RankSet {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.split(',')
            .map(rcx_runtime::range)
            .collect::<Option<_>>()
            .map(Self)
            .ok_or("write it like 0 or 0,4-7")
    }
}
