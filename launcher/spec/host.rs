//! One host of a job, as the host list describes it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Names and users hold only characters that mean nothing to a shell, and never start with `-`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    pub user: Option<String>,
    pub port: Option<u16>,
    /// The count that the host list gave.
    pub slots: Option<u32>,
    /// The most ranks it may get when there are more ranks than slots.
    pub max_slots: Option<u32>,
    pub(super) local: bool,
}

impl Host {
    pub fn this_machine() -> Self {
        let name = nix::unistd::gethostname().ok().and_then(|name| name.into_string().ok());
        Self { name: name.unwrap_or_else(|| "localhost".into()), local: true, ..Self::default() }
    }

    /// Whether both name the same login, whatever their slots.
    pub fn is(&self, other: &Self) -> bool {
        (&self.name, &self.user, self.port) == (&other.name, &other.user, other.port)
    }

    /// Whether its agent is started directly, as a child of this process.
    pub fn is_local(&self) -> bool {
        self.local
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        // Containers behind one address differ only in their ports.
        self.port.map_or(Ok(()), |port| write!(f, " (port {port})"))
    }
}
