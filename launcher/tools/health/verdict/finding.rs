//! The result of one check.

use std::fmt::{self, Display};

use serde::Serialize;

use crate::base::format::plain;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[default]
    Ok,
    /// A job will run, but perhaps worse.
    Warn,
    /// A job would fail, hang or run very slowly.
    Fail,
}

/// Its texts have been escaped for the terminal.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub check: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<usize>,
    pub status: Status,
    pub value: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub remedy: String,
}

impl Finding {
    pub fn new(check: &'static str, value: impl Display) -> Self {
        let (reason, remedy) = Default::default();
        Self {
            check,
            gpu: None,
            status: Status::Ok,
            value: plain(&value.to_string()),
            reason,
            remedy,
        }
    }

    /// Worsens the status. Does nothing if it is already as bad.
    pub fn raise(&mut self, status: Status, reason: impl Display, remedy: impl Display) {
        if status > self.status {
            self.status = status;
            (self.reason, self.remedy) = (plain(&reason.to_string()), plain(&remedy.to_string()));
        }
    }

    pub fn warn_if(mut self, is_so: bool, reason: impl Display, remedy: impl Display) -> Self {
        self.raise(if is_so { Status::Warn } else { Status::Ok }, reason, remedy);
        self
    }

    pub fn fail_if(mut self, is_so: bool, reason: impl Display, remedy: impl Display) -> Self {
        self.raise(if is_so { Status::Fail } else { Status::Ok }, reason, remedy);
        self
    }

    /// `ecc`, or `GPU 3 ecc`.
    pub fn title(&self) -> String {
        self.gpu.map_or(self.check.into(), |gpu| format!("GPU {gpu} {}", self.check))
    }

    /// The value, and what is wrong with it.
    pub fn statement(&self) -> String {
        match self.reason.is_empty() {
            true => self.value.clone(),
            false => format!("{}; {}", self.value, self.reason),
        }
    }
}

impl Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::Warn => "warn",
            Self::Fail => "fail",
        })
    }
}
