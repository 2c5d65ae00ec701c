//! Turns a shell on a host into a running agent, and copies the binary there first if needed.
//! deploy.sh is the host's side.
//!
//! The login shell is only asked to run `sh`, which is the same in every shell's syntax. The script
//! follows on its standard input.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::{env, io};

use sha2::{Digest, Sha256};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::OnceCell;

use super::{ConnectError, Connection, Connector};
use crate::install::cache;
use crate::protocol::GREETING;

pub const SHELL: &str = "sh";
const SCRIPT: &str = include_str!("deploy.sh");
const PREFIX: &str = "rcx-deploy: ";
/// The host timeout applies to each piece of the binary, so a slow link only has to keep moving.
const PIECE: u64 = 32 << 10;

/// The running rcx binary, hashed once for all hosts.
pub struct Binary {
    file: File,
    size: u64,
    key: String,
}

/// What the script tells the head.
pub enum Report {
    Send,
    Failed(String),
}

impl Binary {
    pub async fn shared() -> Result<Arc<Self>, ConnectError> {
        static BINARY: OnceCell<Arc<Binary>> = OnceCell::const_new();
        let read = || -> io::Result<Arc<Self>> {
            // This link still works after an upgrade has replaced the file.
            let (mut file, mut hash) = (File::open("/proc/self/exe")?, Sha256::new());
            let size = io::copy(&mut file, &mut hash)?;
            Ok(Arc::new(Self { file, size, key: cache::key(&hash.finalize()) }))
        };
        let load = || async { tokio::task::spawn_blocking(read).await? };
        let binary = BINARY.get_or_try_init(load).await;
        binary
            .cloned()
            .map_err(|error| ConnectError::Final(format!("cannot read rcx itself: {error}")))
    }

    /// A piece that cannot be read is sent as zeros, so the host's hash check refuses the copy.
    pub fn pieces(&self) -> impl Iterator<Item = Vec<u8>> {
        (0..self.size).step_by(PIECE as usize).map(|offset| {
            let mut piece = vec![0; PIECE.min(self.size - offset) as usize];
            let _ = self.file.read_exact_at(&mut piece, offset);
            piece
        })
    }

    /// Returns the deploy script followed by `last`, in which `$rcx` is the binary's path. The
    /// shell reads all of it before the script reads the binary.
    pub fn script(&self, last: &str) -> String {
        let setting =
            env::var("RCX_CACHE_DIR").ok().and_then(|path| export("RCX_CACHE_DIR", &path));
        format!(
            "{SCRIPT}{}find_rcx '{}' {} {}; {last}\n",
            setting.unwrap_or_default(),
            system(),
            self.key,
            self.size
        )
    }
}

impl Report {
    /// Under Slurm the line starts with the node's name, which is returned too.
    pub fn parse(line: &str) -> Option<(&str, Self)> {
        let (node, report) = line.trim_end().split_once(PREFIX)?;
        let report = match report.split_once(' ').unwrap_or((report, "")) {
            ("send", _) => Self::Send,
            ("system", found) => Self::Failed(format!(
                "it runs {found}, and this rcx is built for {}.\n\
                 Start the job from a host of that kind, with an rcx built there.",
                system()
            )),
            (_, places) => Self::Failed(format!(
                "rcx could not be installed in any of {places}.\n\
                 Set RCX_CACHE_DIR to a directory there that has free space, that only you can \
                 write to and that may hold programs."
            )),
        };
        Some((node, report))
    }
}

/// `None` for a name that the shell would refuse.
fn export(name: &str, value: &str) -> Option<String> {
    let value = shlex::try_quote(value).ok()?;
    let is_valid = name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
    is_valid.then(|| format!("export {name}={value}; "))
}

/// This machine's system, as `uname -sm` prints it.
fn system() -> String {
    let names = nix::sys::utsname::uname().expect("uname fails only for a bad pointer");
    format!("Linux {}", names.machine().display())
}

/// `shell` is connected to a new `sh` on the host.
pub async fn start_agent(
    mut shell: Connection,
    connector: &Connector,
) -> Result<Connection, ConnectError> {
    let binary = Binary::shared().await?;
    let exports = connector
        .shared
        .agent_env
        .iter()
        .filter_map(|(name, value)| export(name.to_str()?, value.to_str()?));
    let last = String::from_iter(exports) + "exec \"$rcx\" agent";
    send(&mut shell, [binary.script(&last).into_bytes()], connector).await?;
    await_greeting(shell, Some(&binary), connector).await
}

/// Skips whatever start-up files print, and leaves the reader just after the agent's greeting.
pub async fn await_greeting(
    mut connection: Connection,
    binary: Option<&Binary>,
    connector: &Connector,
) -> Result<Connection, ConnectError> {
    let mut reader = BufReader::with_capacity(256, connection.reader);
    connection.reader = Box::new(tokio::io::empty());
    loop {
        let next =
            connector.with_timeout(next_report(&mut reader, &connection.process.output)).await;
        match next.map_err(|late| late.with_output(&connection.process))? {
            Next::Greeting => break,
            Next::Report(Report::Send) => {
                if let Some(binary) = binary {
                    send(&mut connection, binary.pieces(), connector).await?;
                }
            }
            Next::Report(Report::Failed(why)) => {
                return Err(ConnectError::Final(why).with_output(&connection.process));
            }
            Next::End => {
                drop(connection.writer);
                return Err(ConnectError::Ended(connection.process.stderr_tail().await));
            }
        }
    }
    Ok(Connection { reader: Box::new(reader), ..connection })
}

enum Next {
    Greeting,
    Report(Report),
    End,
}

async fn next_report(reader: &mut BufReader<super::Reader>, output: &super::StderrBuffer) -> Next {
    let mut line = Vec::new();
    while let Ok(1..) = (&mut *reader).take(1 << 16).read_until(b'\n', &mut line).await {
        let text = String::from_utf8_lossy(&line);
        // A start-up file's last line may lack its newline.
        if text.trim_end().ends_with(GREETING) {
            return Next::Greeting;
        }
        if let Some((_, report)) = Report::parse(&text) {
            return Next::Report(report);
        }
        output.push(&line);
        line.clear();
    }
    Next::End
}

/// Ignores a closed connection, since the next read gives a better message.
async fn send(
    to: &mut Connection,
    pieces: impl IntoIterator<Item = Vec<u8>>,
    connector: &Connector,
) -> Result<(), ConnectError> {
    for piece in pieces {
        let sent = connector.with_timeout(to.writer.write_all(&piece)).await;
        if sent.map_err(|late| late.with_output(&to.process))?.is_err() {
            break;
        }
    }
    Ok(())
}
