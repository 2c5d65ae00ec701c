//! Starts agents on hosts, locally or through SSH, `--rsh`, Slurm or a listener, and holds the
//! connections to them. The head and `rcx health` use it through [`pool::AgentPool`].

pub mod command;
mod conn;
mod copies;
mod deploy;
mod error;
pub mod listener;
pub mod pool;
mod port;
mod process;
mod relay;
mod slurm;
mod source;
mod ssh;
mod tree;
mod tunnel;

use std::env;
use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use rcx_runtime::SocketConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::process::Command;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

pub use self::conn::is_heads_fault;
use self::copies::{Copies, Turn};
use self::error::ConnectError;
pub use self::process::RemoteProcess;
use self::process::{ChildRole, StderrBuffer};
pub use self::relay::main as relay;
pub use self::slurm::dial::main as dial;
pub use self::slurm::is_slurmstepd;
pub use self::tree::main as tree_relay;
use crate::base::error::{Error, Result};
use crate::base::{environment, os};
use crate::protocol::resume::Liveness;
use crate::protocol::{self, ConnRequest, Init, RECONNECT_FOR};
use crate::spec::{Host, LaunchMethod, Listener, RemoteOptions, Timeout};

const ATTEMPTS: u32 = 10;
const TIMEOUT_STEPS: u32 = 10;
const NO_ANSWER_REMEDY: &str =
    "Check that it is up and that no firewall is in the way, or raise --host-timeout.";

pub type Reader = Box<dyn AsyncRead + Send + Unpin>;
pub type Writer = Box<dyn AsyncWrite + Send + Unpin>;

pub struct Connection<W = Writer> {
    /// The agent's stdout, from just after its greeting.
    pub reader: Reader,
    /// The agent's stdin.
    pub writer: W,
    pub process: RemoteProcess,
}

/// Makes the connections of one pool. Its clones share the limit on parallel set-ups.
#[derive(Clone)]
pub struct Connector {
    pub timeout: Option<Duration>,
    may_ask: bool,
    is_handed_over: bool,
    /// Of the one host that this clone connects to.
    turn: Turn,
    /// On a relay of the launch tree: where the head wants that host to be found.
    login: Option<Arc<ssh::Login>>,
    shared: Arc<ConnectorState>,
}

struct ConnectorState {
    method: LaunchMethod,
    agent_env: Vec<(OsString, OsString)>,
    network: SocketConfig,
    listeners: Vec<Listener>,
    permits: Arc<Semaphore>,
    copies: Copies,
    slurm: Arc<slurm::Queue>,
}

impl Connector {
    pub fn new(options: &RemoteOptions) -> Self {
        let shared = ConnectorState {
            method: options.method.clone(),
            agent_env: options.agent_env.clone(),
            network: options.network.clone(),
            listeners: options.listeners.clone(),
            permits: Arc::new(Semaphore::new(options.parallelism)),
            copies: Copies::default(),
            slurm: Arc::default(),
        };
        Self {
            timeout: options.timeout,
            may_ask: true,
            is_handed_over: options.is_handed_over,
            turn: Turn::default(),
            login: None,
            shared: Arc::new(shared),
        }
    }

    /// The first message on a connection to `host`.
    fn init(&self, host: &Host) -> ConnRequest {
        ConnRequest::Init(Init {
            name: host.to_string(),
            host_timeout: self.timeout,
            is_local: host.is_local(),
        })
    }

    /// The longest that an agent keeps its ranks running after the head last heard from it.
    fn longest_lease(&self) -> Duration {
        let lag = Liveness::LAG * protocol::heartbeat_interval(self.timeout);
        protocol::lease(self.timeout.unwrap_or(RECONNECT_FOR)) + lag
    }

    /// Whether the stderr of a connection may hold other hosts' lines.
    fn shares_stderr(&self) -> bool {
        matches!(self.shared.method, LaunchMethod::Slurm)
    }

    /// For a command whose environment the agent inherits. If rcx runs under another launcher,
    /// libpmix in the agent must not see that launcher's variables.
    fn set_agent_env(&self, command: &mut Command) {
        for (name, _) in env::vars_os().filter(|(name, _)| environment::is_a_launchers(name)) {
            command.env_remove(name);
        }
        command.envs(self.shared.agent_env.iter().cloned());
    }

    /// For connections made while ranks run, when the terminal is theirs.
    pub fn without_prompts(&self) -> Self {
        Self { may_ask: false, ..self.clone() }
    }

    async fn with_timeout<T>(
        &self,
        work: impl Future<Output = T>,
    ) -> std::result::Result<T, ConnectError> {
        let Some(limit) = self.timeout else { return Ok(work.await) };
        let late = async {
            // Sleep in steps, so that time for which this process was stopped counts as only one.
            for _ in 0..TIMEOUT_STEPS {
                sleep(limit / TIMEOUT_STEPS).await;
            }
        };
        tokio::select! {
            biased;
            result = work => Ok(result),
            () = late => Err(ConnectError::Final(format!(
                "no answer within {}.\n{NO_ANSWER_REMEDY}",
                Timeout(Some(limit))
            ))),
        }
    }
}

/// Starts an agent on `host`, and retries if the server drops the connection. Dropping the future
/// ends whatever it has started.
async fn connect(host: &Host, connector: &Connector) -> Result<Connection> {
    let turn = connector.shared.copies.scheduler.begin_turn();
    // One srun starts all hosts together.
    if !matches!(connector.shared.method, LaunchMethod::Slurm) {
        turn.hold(Arc::clone(&connector.shared.permits).acquire_owned().await.ok());
    }
    let connector = &Connector { turn, ..connector.clone() };
    let start = Instant::now();
    let mut attempts = 1;
    loop {
        let has_time = || connector.timeout.is_none_or(|limit| start.elapsed() < limit);
        match attempt(host, connector).await {
            Ok(connection) => return Ok(connection),
            Err(ConnectError::Dropped(_)) if attempts < ATTEMPTS && has_time() => {
                sleep(back_off(attempts)).await;
                attempts += 1;
            }
            Err(failure) => {
                let mut why = failure.explain();
                // Running out of descriptors can fail any step, with an error text from any
                // library.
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

/// Doubles from about 50 ms to 3 s. The jitter spreads out the retries of hosts behind one gateway.
fn back_off(attempts: u32) -> Duration {
    let longest: u64 = 32 << attempts.min(7);
    Duration::from_millis(fastrand::u64(longest / 2..=longest))
}

async fn attempt(
    host: &Host,
    connector: &Connector,
) -> std::result::Result<Connection, ConnectError> {
    if host.is_local() {
        let mut agent =
            Command::new(env::current_exe().unwrap_or_else(|_| "/proc/self/exe".into()));
        agent.arg("agent");
        connector.set_agent_env(&mut agent);
        return deploy::await_greeting(start(agent, ChildRole::LocalAgent)?, connector).await;
    }
    if let Some(listener) = connector.shared.listeners.iter().find(|it| it.host.is(host)) {
        return listener::connect(listener, connector).await;
    }
    match &connector.shared.method {
        // The binary is read and hashed while the handshake is under way.
        LaunchMethod::Ssh => {
            tokio::join!(ssh::connect(host, connector), deploy::Binary::shared()).0
        }
        LaunchMethod::Slurm => slurm::connect(host, &connector.shared.slurm, connector).await,
        LaunchMethod::Command(words) => {
            let shell = start(rsh_command(words, host)?, ChildRole::Transport)?;
            let started = deploy::start_agent(shell, connector).await;
            started.map_err(|failure| ssh::command::interpret(host, failure))
        }
    }
}

fn start(command: Command, role: ChildRole) -> std::result::Result<Connection, ConnectError> {
    let program = command.as_std().get_program().to_owned();
    process::spawn(command, role)
        .map_err(|error| ConnectError::Final(format!("cannot run {}: {error}", program.display())))
}

fn rsh_command(words: &[String], host: &Host) -> std::result::Result<Command, ConnectError> {
    let uses = |field: &str| words.iter().any(|word| word.contains(field));
    if host.port.is_some() && !uses("{port}") {
        return Err(ConnectError::Final(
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
    os::raise_open_file_limit();
    os::keep_freed_memory();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Error::launch(format!("cannot start: {error}")))?;
    let result = tokio::task::LocalSet::new().block_on(&runtime, work);
    // Do not wait for blocking tasks, such as an abandoned name lookup.
    runtime.shutdown_background();
    result
}
