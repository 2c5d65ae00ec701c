//! Turns a shell on a host into a running agent, and copies the binary there first if needed.
//! deploy.sh is the host's side. It is sent the loader, and `copies` does the rest. Under Slurm it is
//! sent the binary itself, since `srun` gives all hosts the same input.
//!
//! The login shell is only asked to run `sh`, which is the same in every shell's syntax. The script
//! follows on its standard input.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock};
use std::{env, io};

use rcx_loader::{Reply, Secret};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::OnceCell;

use super::copies::{self, LOADER, Loader};
use super::{ConnectError, Connection, Connector, Reader, RemoteProcess, Writer};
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
    /// Seals the copies that this process sends.
    pub secret: Secret,
}

/// What the script tells the head.
pub enum Report {
    Send,
    Failed(String),
}

impl Binary {
    pub async fn shared() -> Result<Arc<Self>, ConnectError> {
        static BINARY: OnceCell<Arc<Binary>> = OnceCell::const_new();
        let secret = copies::secret()?;
        let read = move || -> io::Result<Arc<Self>> {
            // This link still works after an upgrade has replaced the file.
            let (mut file, mut hash) = (File::open("/proc/self/exe")?, Sha256::new());
            let size = io::copy(&mut file, &mut hash)?;
            Ok(Arc::new(Self { file, size, key: cache::key(&hash.finalize()), secret }))
        };
        let load = || async { tokio::task::spawn_blocking(read).await? };
        let binary = BINARY.get_or_try_init(load).await;
        binary.cloned().map_err(Self::unreadable)
    }

    pub fn unreadable(error: io::Error) -> ConnectError {
        ConnectError::Final(format!("cannot read rcx itself: {error}"))
    }

    pub fn contents(&self) -> io::Result<Vec<u8>> {
        let mut contents = vec![0; self.size as usize];
        self.file.read_exact_at(&mut contents, 0).map(|()| contents)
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
    /// shell reads all of it before the script reads anything. `loader` is its key and size.
    pub fn script(&self, loader: Option<&str>, last: &str) -> String {
        let setting =
            env::var("RCX_CACHE_DIR").ok().and_then(|path| export("RCX_CACHE_DIR", &path));
        format!(
            "{SCRIPT}{}find_rcx '{}' {} {} {}; {last}\n",
            setting.unwrap_or_default(),
            system(),
            self.key,
            self.size,
            loader.unwrap_or_default()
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

/// `connection` leads to a new `sh` on the host.
pub async fn start_agent(
    connection: Connection,
    connector: &Connector,
) -> Result<Connection, ConnectError> {
    static LOADER_WORDS: LazyLock<String> =
        LazyLock::new(|| format!("{} {}", cache::key(&Sha256::digest(LOADER)), LOADER.len()));
    let binary = Binary::shared().await?;
    let exports = connector
        .shared
        .agent_env
        .iter()
        .filter_map(|(name, value)| export(name.to_str()?, value.to_str()?));
    let last = String::from_iter(exports) + "exec \"$rcx\" agent";
    let mut shell = Shell::new(connection);
    shell.send(binary.script(Some(&LOADER_WORDS), &last).as_bytes(), connector).await?;
    shell.await_greeting(Some(&binary), connector).await
}

/// Skips whatever start-up files print, and leaves the reader just after the agent's greeting.
pub async fn await_greeting(
    connection: Connection,
    connector: &Connector,
) -> Result<Connection, ConnectError> {
    Shell::new(connection).await_greeting(None, connector).await
}

/// A connection before the agent's greeting, while it carries lines.
pub struct Shell {
    reader: BufReader<Reader>,
    writer: Writer,
    process: RemoteProcess,
}

pub enum Next {
    Greeting,
    Report(Report),
    Loader(Reply),
    End,
}

impl Shell {
    fn new(Connection { reader, writer, process }: Connection) -> Self {
        Self { reader: BufReader::with_capacity(256, reader), writer, process }
    }

    async fn await_greeting(
        mut self,
        binary: Option<&Arc<Binary>>,
        connector: &Connector,
    ) -> Result<Connection, ConnectError> {
        loop {
            match (self.next(connector).await?, binary) {
                (Next::Greeting, _) => break,
                (Next::Report(Report::Send), Some(_)) => self.send(LOADER, connector).await?,
                (Next::Loader(Reply::Hello { cache, addresses }), Some(binary)) => {
                    let loader = Loader { shell: &mut self, binary, connector, addresses };
                    Box::pin(loader.run(cache)).await?;
                }
                (Next::Report(Report::Failed(why)), _) => {
                    return Err(ConnectError::Final(why).with_output(&self.process));
                }
                (Next::Report(Report::Send) | Next::Loader(_), _) => {}
                (Next::End, _) => {
                    drop(self.writer);
                    return Err(ConnectError::Ended(self.process.stderr_tail().await));
                }
            }
        }
        Ok(Connection { reader: Box::new(self.reader), writer: self.writer, process: self.process })
    }

    /// Reads up to the next line that is for the head.
    pub async fn next(&mut self, connector: &Connector) -> Result<Next, ConnectError> {
        let (reader, output) = (&mut self.reader, &self.process.output);
        let read = async {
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
                if let Some(reply) = Reply::parse(&text) {
                    return Next::Loader(reply);
                }
                output.push(&line);
                line.clear();
            }
            Next::End
        };
        connector.with_timeout(read).await.map_err(|late| late.with_output(&self.process))
    }

    /// Ignores a closed connection, since the next read gives a better message.
    pub async fn send(&mut self, bytes: &[u8], connector: &Connector) -> Result<(), ConnectError> {
        for piece in bytes.chunks(PIECE as usize) {
            let sent = connector.with_timeout(self.writer.write_all(piece)).await;
            if sent.map_err(|late| late.with_output(&self.process))?.is_err() {
                break;
            }
        }
        Ok(())
    }
}
