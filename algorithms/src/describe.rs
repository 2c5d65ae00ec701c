//! Formats a plan's steps as text, for the verifier's errors and for `rcx algo show`.

use std::fmt;

use crate::{Action, Buffer, Place, Step};

impl fmt::Display for Buffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Input => "input",
            Self::Output => "output",
            Self::Scratch => "scratch",
        })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} chunk {}", self.buffer, self.chunk)
    }
}

impl fmt::Display for Step {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let span = |Place { buffer, chunk }| match self.chunks {
            1 => format!("{buffer}[{chunk}]"),
            chunks => format!("{buffer}[{chunk}..{}]", chunk + chunks),
        };
        let mut clauses = Vec::new();
        match self.action {
            Action::Wait => clauses.push("wait".to_owned()),
            Action::Copy { source, target } => {
                clauses.push(format!("copy {} to {}", span(source), span(target)));
            }
            Action::Reduce { source, target } => {
                clauses.push(format!("reduce {} into {}", span(source), span(target)));
            }
            Action::Send { source, to } => {
                clauses.push(format!("send {} to rank {}", span(source), to.peer));
            }
            Action::Receive { from, operand, target, forward } => {
                clauses.push(format!("receive from rank {}", from.peer));
                clauses.extend(operand.map(|it| format!("reduce with {}", span(it))));
                clauses.extend(target.map(|it| format!("store in {}", span(it))));
                clauses.extend(forward.map(|it| format!("send to rank {}", it.peer)));
            }
        }
        formatter.write_str(&clauses.join(", "))?;
        self.after.map_or(Ok(()), |it| {
            write!(formatter, " (after thread block {}, step {})", it.sequence, it.step)
        })
    }
}
