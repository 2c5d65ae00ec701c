//! Why one attempt to reach a host failed.

use super::Carrier;

pub enum Failure {
    /// The cause and the remedy.
    Final(String),
    /// The server hung up before it knew who was calling, as a busy one does. Worth another try.
    Dropped(String),
    /// The far side ended before an agent greeted, with these last words.
    Ended(String),
}

impl Failure {
    /// Adds what the far side has printed, which often is the cause.
    pub fn with_output(self, carrier: &Carrier) -> Self {
        match carrier.diagnostics() {
            said if said.is_empty() => self,
            said => Self::Final(format!("{}\nIt printed:\n{}", self.explain(), indented(&said))),
        }
    }

    pub fn explain(self) -> String {
        match self {
            Self::Final(text) => text,
            Self::Dropped(why) => format!(
                "its SSH server kept closing the connection ({why}).\n\
                 Look in that server's log; its MaxStartups may be too low."
            ),
            Self::Ended(said) => {
                format!("rcx's agent did not start:\n{}\n{}", indented(&said), remedy(&said))
            }
        }
    }
}

/// Reads the complaints of the loader and the shell.
fn remedy(said: &str) -> &'static str {
    if said.contains("version `GLIBC_") {
        "Its glibc is older than the one rcx was built with. Build rcx on the oldest of the hosts."
    } else if said.contains("error while loading shared libraries") {
        "Install that library there."
    } else if said.contains("/rcx: not found") || said.contains("/rcx: No such file") {
        "rcx needs glibc, which that host seems to lack."
    } else {
        "Check that you can run `sh` there, and that your start-up files neither read input nor exit."
    }
}

pub fn indented(text: &str) -> String {
    text.lines().map(|line| format!("  {line}")).collect::<Vec<_>>().join("\n")
}
