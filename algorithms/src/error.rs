//! Why a file or a directory was refused.

/// Names the file, says what is wrong and where, and gives a remedy if there is a plain one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{path}: {kind}: {reason}")]
pub struct Error {
    pub path: String,
    pub kind: Defect,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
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
