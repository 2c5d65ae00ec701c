//! Starts an agent on a host and connects to it.

mod carrier;
mod deploy;
mod failure;
mod link;
pub mod links;
mod slurm;
mod ssh;
mod visit;

use std::env;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::process::Command;
use tokio::sync::{Mutex, OnceCell, Semaphore};
use tokio::time::{Instant, sleep, timeout};

pub use self::carrier::Carrier;
use self::carrier::{Output, Role};
use self::failure::Failure;
pub use self::slurm::dial::main as dial;
pub use self::slurm::is_slurms;
use crate::base::error::{Error, Result};
use crate::base::system;
use crate::spec::{Host, Timeout};

/// How many hosts are being reached at any moment.
const PARALLEL: usize = 64;
const ATTEMPTS: u32 = 10;

pub type Reader = Box<dyn AsyncRead + Send + Unpin>;
pub type Writer = Box<dyn AsyncWrite + Send + Unpin>;

pub struct Connection {
    /// The agent's stdout, from just after its greeting.
    pub reader: Reader,
    /// The agent's stdin.
    pub writer: Writer,
    pub carrier: Carrier,
}

/// The way to hosts other than this machine.
pub enum Route {
    Ssh,
    /// The words of `--rsh`.
    Command(Vec<String>),
    Slurm(Arc<slurm::Queue>),
}

/// Clones share one bound on parallelism.
#[derive(Clone)]
pub struct Settings {
    pub timeout: Option<Duration>,
    may_ask: bool,
    shared: Arc<Shared>,
}

struct Shared {
    route: Route,
    turns: Semaphore,
    binary: OnceCell<Arc<deploy::Binary>>,
    /// Held while the user is being asked something.
    questions: Mutex<ssh::Passphrases>,
}

impl Settings {
    pub fn new(route: Route, timeout: Option<Duration>) -> Self {
        let shared = Shared {
            route,
            turns: Semaphore::new(PARALLEL),
            binary: OnceCell::new(),
            questions: Mutex::default(),
        };
        Self { timeout, may_ask: true, shared: Arc::new(shared) }
    }

    /// For a command that must not take longer with each dead host that holds up a turn.
    pub fn reach_more_at_once(&self) {
        self.shared.turns.add_permits(3 * PARALLEL);
    }

    /// For while the terminal belongs to the ranks.
    pub fn without_questions(&self) -> Self {
        Self { may_ask: false, ..self.clone() }
    }

    async fn in_time<T>(&self, work: impl Future<Output = T>) -> std::result::Result<T, Failure> {
        let Some(limit) = self.timeout else { return Ok(work.await) };
        timeout(limit, work).await.map_err(|_| {
            Failure::Final(format!(
                "no answer within {}.\n\
                 Check that it is up and that no firewall is in the way, or raise --host-timeout.",
                Timeout(Some(limit))
            ))
        })
    }
}

/// Gives up after the settings' timeout. Dropping the future ends whatever it has started.
pub async fn connect(host: &Host, settings: &Settings) -> Result<Connection> {
    // One srun starts all hosts together.
    let is_bounded = !matches!(settings.shared.route, Route::Slurm(_));
    let _turn = if is_bounded { settings.shared.turns.acquire().await.ok() } else { None };
    let start = Instant::now();
    let mut attempts = 1;
    loop {
        let in_time = || settings.timeout.is_none_or(|limit| start.elapsed() < limit);
        match attempt(host, settings).await {
            Ok(connection) => return Ok(connection),
            Err(Failure::Dropped(_)) if attempts < ATTEMPTS && in_time() => {
                sleep(back_off(attempts)).await;
                attempts += 1;
            }
            Err(failure) => {
                let mut why = failure.explain();
                // It can strike at any step, in words that are not ours.
                if why.contains(Errno::EMFILE.desc()) {
                    why = "rcx has too many open files, as each host takes up to four.\n\
                           Raise the limit on this machine (ulimit -Hn)."
                        .into();
                }
                return Err(Error::launch(format!("cannot reach {host}: {why}")));
            }
        }
    }
}

/// Doubles from about 50 ms to 3 s. The random part keeps hosts behind one gateway out of step.
fn back_off(attempts: u32) -> Duration {
    let longest: u64 = 32 << attempts.min(7);
    Duration::from_millis(longest - RandomState::new().hash_one(attempts) % (longest / 2))
}

async fn attempt(host: &Host, settings: &Settings) -> std::result::Result<Connection, Failure> {
    if host.is_local() {
        let mut agent =
            Command::new(env::current_exe().unwrap_or_else(|_| "/proc/self/exe".into()));
        agent.arg("agent");
        return deploy::await_greeting(start(agent, Role::Agent)?, None, settings).await;
    }
    match &settings.shared.route {
        // The binary is read and hashed while the handshake is under way.
        Route::Ssh => {
            tokio::join!(ssh::connect(host, settings), deploy::Binary::shared(settings)).0
        }
        Route::Slurm(queue) => slurm::connect(host, queue, settings).await,
        Route::Command(words) => {
            let shell = start(rsh_command(words, host)?, Role::Transport)?;
            let started = deploy::start_agent(shell, settings).await;
            started.map_err(|failure| ssh::command::interpret(host, failure))
        }
    }
}

fn start(command: Command, role: Role) -> std::result::Result<Connection, Failure> {
    let program = command.as_std().get_program().to_owned();
    carrier::spawn(command, role)
        .map_err(|error| Failure::Final(format!("cannot run {}: {error}", program.display())))
}

fn rsh_command(words: &[String], host: &Host) -> std::result::Result<Command, Failure> {
    let uses = |field: &str| words.iter().any(|word| word.contains(field));
    if host.port.is_some() && !uses("{port}") {
        return Err(Failure::Final(
            "--rsh would ignore its port. Put {port} in the command.".into(),
        ));
    }
    let name = host.user.as_ref().map_or(host.name.clone(), |user| format!("{user}@{}", host.name));
    let port = host.port.unwrap_or(22).to_string();
    let fill = |word: &String| word.replace("{host}", &name).replace("{port}", &port);
    let mut command = Command::new(fill(&words[0]));
    command.args(words[1..].iter().map(fill));
    if !uses("{host}") {
        command.arg(&name);
    }
    command.arg(deploy::SHELL);
    Ok(command)
}

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    system::raise_open_file_limit();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Error::launch(format!("cannot start: {error}")))?;
    let result = tokio::task::LocalSet::new().block_on(&runtime, work);
    // A name lookup that nobody wants any more may still be waiting for its server.
    runtime.shutdown_background();
    result
}
