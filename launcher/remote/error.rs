//! Why one attempt to connect to a host failed, and the message for the user.

use super::RemoteProcess;

pub enum ConnectError {
    /// The cause and the remedy.
    Final(String),
    /// The connection broke before the agent had started, as a busy SSH server makes it do. It is
    /// worth retrying.
    Dropped(String),
    /// The remote command exited before the agent's greeting, with this on its stderr.
    Ended(String),
}

impl ConnectError {
    /// Appends what the remote command has printed, which often is the cause.
    pub fn with_output(self, process: &RemoteProcess) -> Self {
        match process.diagnostics() {
            stderr if stderr.is_empty() => self,
            stderr => {
                Self::Final(format!("{}\nIt printed:\n{}", self.explain(), indented(&stderr)))
            }
        }
    }

    pub fn explain(self) -> String {
        match self {
            Self::Final(text) => text,
            Self::Dropped(why) => format!(
                "its SSH server kept closing the connection ({why}).\n\
                 Look in that server's log; its MaxStartups may be too low."
            ),
            Self::Ended(stderr) => {
                format!("rcx's agent did not start:\n{}\n{}", indented(&stderr), remedy(&stderr))
            }
        }
    }
}

/// Chooses a remedy from the error messages of the loader and the shell.
fn remedy(stderr: &str) -> &'static str {
    if stderr.contains("version `GLIBC_") {
        "Its glibc is older than the one rcx was built with. Build rcx on the oldest of the hosts."
    } else if stderr.contains("error while loading shared libraries") {
        "Install that library there."
    } else if stderr.contains("/rcx: not found") || stderr.contains("/rcx: No such file") {
        "rcx needs glibc, which that host seems to lack."
    } else {
        "Check that you can run `sh` there, and that your start-up files neither read input nor exit."
    }
}

pub fn indented(text: &str) -> String {
    text.lines().map(|line| format!("  {line}")).collect::<Vec<_>>().join("\n")
}
