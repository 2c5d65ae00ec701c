//! The errors with which the parser and the verifier refuse a file or a directory.

/// An error that names the file, says what is wrong and where, and gives a remedy if there is one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{path}: {kind}: {reason}")]
pub struct Error {
    pub path: String,
    pub kind: Defect,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Defect {
    #[error("unreadable")]
    Unreadable,
    #[error("malformed")]
    Malformed,
    #[error("too large")]
    TooLarge,
    #[error("deadlock")]
    Deadlock,
    #[error("race")]
    Race,
    #[error("wrong result")]
    WrongResult,
}

impl Defect {
    pub(crate) fn because(self, reason: impl ToString) -> Fault {
        Fault { kind: self, reason: reason.to_string() }
    }
}

/// An error in a schedule, before the name of its file is attached.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{kind}: {reason}")]
pub struct Fault {
    pub kind: Defect,
    pub reason: String,
}

impl Fault {
    pub(crate) fn at(self, place: impl std::fmt::Display) -> Self {
        self.kind.because(format!("{place}: {}", self.reason))
    }

    pub(crate) fn in_file(self, path: impl ToString) -> Error {
        Error { path: path.to_string(), kind: self.kind, reason: self.reason }
    }
}
