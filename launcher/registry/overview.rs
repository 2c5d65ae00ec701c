//! A head's answer to `rcx status`. `--json` prints it as it is, so the field names are public.

use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub struct Overview {
    pub name: String,
    pub state: JobPhase,
    /// Set once the job has ended, unless its head was killed.
    pub exit_code: Option<u8>,
    /// The time since the launch.
    pub seconds: Option<f64>,
    pub ranks: Vec<RankOverview>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobPhase {
    Starting,
    Running,
    Stopping,
    /// The head is there but does not answer.
    Silent,
    Ended,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RankOverview {
    pub rank: u32,
    pub host: String,
    pub pid: Option<i32>,
    /// In words, such as `running` or `exited with code 1`.
    pub process: String,
    /// The call that it is in, or `init`.
    pub current_call: Option<String>,
    pub last_collective: Option<String>,
    /// The time since it last entered or finished a call.
    pub idle_seconds: Option<f64>,
    /// Others wait for it, and it waits for nobody.
    pub slowest: bool,
}

impl Overview {
    pub fn bare(name: impl ToString, state: JobPhase) -> Self {
        Self { name: name.to_string(), state, exit_code: None, seconds: None, ranks: Vec::new() }
    }
}
