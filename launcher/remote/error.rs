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

/// What the loader, the shell and PAM print when they end a login, and the remedy for each.
const REMEDIES: &[(&[&str], &str)] = &[
    (
        &["version `GLIBC_"],
        "Its glibc is older than the one rcx was built with. Build rcx on the oldest of the hosts.",
    ),
    (&["error while loading shared libraries"], "Install that library there."),
    (&["/rcx: not found", "/rcx: No such file"], "rcx needs glibc, which that host seems to lack."),
    (
        &["pam_slurm", "no active jobs on this node"],
        "That host admits only users with a job on it. Run rcx inside salloc or sbatch.",
    ),
    (
        &["password has expired", "Password change required", "change your password"],
        "Log in there once with ssh, and change your password.",
    ),
    (
        &["account has expired", "account is currently not available", "Access denied for user"],
        "That account may not log in there. Name another as USER@HOST, or ask the administrator.",
    ),
    (
        &["System is booting up", "System is going down", "pam_nologin"],
        "That host takes no logins now. Try again later, or leave it out with --exclude.",
    ),
    (
        &["allows sftp connections only"],
        "That account may only transfer files there, and rcx needs a shell.",
    ),
    (&["Please login as the user"], "Name that user as USER@HOST, or with User in ~/.ssh/config."),
    (
        &["fork: ", "Cannot fork", "Too many logins"],
        "You have reached a limit on processes or logins there. End some, or have it raised.",
    ),
];

fn remedy(stderr: &str) -> &'static str {
    let known = REMEDIES.iter().find(|(words, _)| words.iter().any(|it| stderr.contains(it)));
    known.map_or(
        "Check that you can run `sh` there, and that your start-up files neither read input nor exit.",
        |(_, remedy)| remedy,
    )
}

pub fn indented(text: &str) -> String {
    text.lines().map(|line| format!("  {line}")).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remote::ssh::command::interpret;

    #[test]
    fn each_refused_login_gets_the_advice_that_fits() {
        let cases = [
            ("Access denied by pam_slurm_adopt: you have no active jobs on this node", "salloc"),
            ("WARNING: Your password has expired.", "change your password"),
            ("This account is currently not available.", "USER@HOST"),
            ("\"System is booting up. Unprivileged users are not permitted\"", "Try again later"),
            ("bash: fork: retry: Resource temporarily unavailable", "limit on processes"),
            ("ssh: Could not resolve hostname gpu9: Name or service not known", "spelling"),
            ("ssh: connect to host gpu9 port 22: Network is unreachable", "routes"),
            ("ssh: connect to host gpu9 port 22: Connection refused", "runs an SSH server"),
            ("channel 0: open failed: administratively prohibited: open failed", "jump host"),
            ("Unable to negotiate with 10.0.0.9 port 22: no matching cipher found.", "algorithm"),
            ("/home/u/.ssh/config: line 2: Bad configuration option: usr", "Correct that file"),
            ("Bad owner or permissions on /home/u/.ssh/config", "Correct that file"),
            (
                "Load key \"k\": bad permissions\nu@gpu9: Permission denied (publickey).",
                "chmod 600",
            ),
            ("u@gpu9: Permission denied (publickey).", "ssh-copy-id"),
            ("u@gpu9: Permission denied (gssapi-with-mic).", "takes no keys"),
        ];
        let host = crate::spec::Host::this_machine();
        for (stderr, advice) in cases {
            let text = interpret(&host, ConnectError::Ended(stderr.into())).explain();
            assert!(text.lines().last().unwrap().contains(advice), "{text}");
        }
    }
}
