//! The reports that a job's processes send to the supervisor, as lines on stderr among the
//! library's.

use std::io::{self, Write};

const PREFIX: &str = "matrix: ";

pub enum Report {
    /// A thread begins this step.
    Step(usize),
    Digest {
        step: usize,
        call: usize,
        rank: usize,
        digest: u64,
    },
    Fault(String),
}

impl Report {
    pub fn send(&self) {
        let text = match self {
            Self::Step(step) => format!("step {step}"),
            Self::Digest { step, call, rank, digest } => {
                format!("digest {step} {call} {rank} {digest}")
            }
            Self::Fault(fault) => format!("fault {}", fault.replace('\n', " ")),
        };
        // One write keeps the line whole. It fails only if the supervisor has exited, which closes
        // stdin too.
        let _ = io::stderr().write_all(format!("{PREFIX}{text}\n").as_bytes());
    }

    pub fn parse(line: &str) -> Option<Self> {
        let (kind, rest) = line.strip_prefix(PREFIX)?.split_once(' ')?;
        let mut numbers = rest.split(' ').map(|it| it.parse::<usize>().ok());
        let mut number = || numbers.next().flatten();
        Some(match kind {
            "step" => Self::Step(number()?),
            "digest" => Self::Digest {
                step: number()?,
                call: number()?,
                rank: number()?,
                digest: number()? as u64,
            },
            _ => Self::Fault(rest.to_owned()),
        })
    }
}
