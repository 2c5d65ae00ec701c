//! A head's answer to `rcx status`. `--json` prints it as it is, so the field names are public.

use serde::{Deserialize, Serialize};

use crate::protocol::Frame;

#[derive(Debug, Serialize, Deserialize)]
pub struct Overview {
    pub name: String,
    pub state: JobPhase,
    /// Set once the job has ended, unless its head was killed.
    pub exit_code: Option<u8>,
    /// The time since the launch.
    pub seconds: Option<f64>,
    /// Counts from 0.
    pub attempt: Option<u32>,
    /// Why a detached job failed, as its `report.json` has it.
    pub cause: Option<serde_json::Value>,
    /// A head of an earlier release sends none.
    #[serde(default)]
    pub stragglers: Vec<StragglerCost>,
    /// The job is silent, and its stacks look like a hang.
    #[serde(default)]
    pub may_hang: bool,
    pub ranks: Vec<RankOverview>,
    /// Empty unless they were asked for.
    #[serde(default)]
    pub stacks: Vec<StackOverview>,
    /// The same as text. `--json` leaves it out.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub stacks_text: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StragglerCost {
    pub rank: u32,
    pub host: String,
    /// What it has cost the job.
    pub seconds: f64,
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
    /// The share of about the last minute that it has spent in calls, from 0 to 1.
    pub waiting_share: Option<f64>,
    /// Others wait for it, and it waits for nobody.
    pub slowest: bool,
}

/// Ranks with equal stacks. report.json has the same. Frames are listed from the innermost outward.
#[derive(Debug, Serialize, Deserialize)]
pub struct StackOverview {
    pub ranks: Vec<u32>,
    pub frames: Vec<Frame>,
    /// What the first rank's innermost Python frame has called.
    pub native_frames: Vec<Frame>,
    /// The call in which the ranks wait for others.
    pub waits_in: Option<String>,
    pub workers: Vec<WorkerOverview>,
    /// Why some or all of the frames could not be read.
    pub error: Option<String>,
}

/// A child process or another thread, and the ranks that have one with these frames.
#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerOverview {
    pub ranks: Vec<u32>,
    pub is_thread: bool,
    pub frames: Vec<Frame>,
}

impl Overview {
    pub fn bare(name: impl ToString, state: JobPhase) -> Self {
        Self {
            name: name.to_string(),
            state,
            exit_code: None,
            attempt: None,
            cause: None,
            stragglers: Vec::new(),
            may_hang: false,
            seconds: None,
            ranks: Vec::new(),
            stacks: Vec::new(),
            stacks_text: String::new(),
        }
    }
}
