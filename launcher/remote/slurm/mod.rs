//! Starts all agents in a Slurm allocation with one `srun`, or one for each number of GPUs that
//! its nodes have. They connect back to the head through `dial`.

pub mod dial;
mod gpus;

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, mem};

use rcx_runtime::SocketConfig;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;
use tokio::sync::{Mutex, Semaphore, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::deploy::{self, Binary, Report};
use super::error::indented;
use super::port::Port;
use super::tunnel::{self, Secret, Tunnel};
use super::{ChildRole, ConnectError, Connection, Connector, StderrBuffer, process};
use crate::spec::Host;

/// Connections that are requested within this time share one `srun`.
const BATCH_WINDOW: Duration = Duration::from_millis(5);
/// The allocation's options for its own tasks. They must not apply to the step with one agent on
/// each node.
const TASK_VARIABLES: [&str; 8] = [
    "_PER_TASK",
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_DISTRIBUTION",
    "SLURM_GPU_BIND",
    "SLURM_TRES_BIND",
    "SLURM_EXACT",
    "SLURM_LABELIO",
];

const REMEDY: &str = "Check that `srun hostname` works and that the nodes can connect to this \
                      machine, or use --rsh ssh.";

type Reply = oneshot::Sender<Result<Connection, ConnectError>>;

/// The hosts that wait for the next `srun`, by name.
#[derive(Default)]
pub struct Queue(Mutex<HashMap<String, Reply>>);

pub async fn connect(
    host: &Host,
    queue: &Arc<Queue>,
    connector: &Connector,
) -> Result<Connection, ConnectError> {
    let (reply, answer) = oneshot::channel();
    let mut waiting = queue.0.lock().await;
    if waiting.is_empty() {
        tokio::spawn(serve(Arc::clone(queue), connector.clone()));
    }
    waiting.insert(host.name.clone(), reply);
    drop(waiting);
    let connection =
        answer.await.map_err(|_| ConnectError::Final("srun was abandoned".into()))??;
    deploy::await_greeting(connection, connector).await
}

/// Whether `pid` is slurmstepd, through which Slurm signals a job.
pub fn is_slurmstepd(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name.starts_with("slurmstepd"))
}

async fn serve(queue: Arc<Queue>, connector: Connector) {
    sleep(BATCH_WINDOW).await;
    let waiting = mem::take(&mut *queue.0.lock().await);
    let counts =
        connector.with_timeout(gpus::counts()).await.unwrap_or_else(|late| Err(late.explain()));
    let counts = match counts {
        Ok(counts) => counts,
        Err(failure) => return refuse(waiting, &failure),
    };
    // A step asks for the same number of GPUs on each of its nodes.
    let mut steps: HashMap<Option<u32>, HashMap<String, Reply>> = HashMap::new();
    for (node, reply) in waiting {
        steps.entry(counts.get(&node).copied()).or_default().insert(node, reply);
    }
    for (count, waiting) in steps {
        let options = count.map(|count| gpus::options(count, &counts)).unwrap_or_default();
        tokio::spawn(serve_step(waiting, options, connector.clone()));
    }
}

async fn serve_step(
    waiting: HashMap<String, Reply>,
    gpu_options: Vec<String>,
    connector: Connector,
) {
    let mut step = SrunStep {
        waiting,
        gpu_options,
        ended: watch::channel(()).0,
        output: StderrBuffer::default(),
    };
    let failure = match Binary::shared().await {
        Ok(binary) => match step.run(binary, &connector).await {
            Ok(cause) => cause,
            Err(error) => format!("cannot run srun: {error}"),
        },
        Err(failure) => failure.explain(),
    };
    refuse(step.waiting, &failure);
}

fn refuse(waiting: HashMap<String, Reply>, failure: &str) {
    for reply in waiting.into_values() {
        let _ = reply.send(Err(ConnectError::Final(failure.into())));
    }
}

struct SrunStep {
    waiting: HashMap<String, Reply>,
    /// Empty if the job's own request for GPUs will do.
    gpu_options: Vec<String>,
    /// Dropped when `srun` has ended.
    ended: watch::Sender<()>,
    /// srun's stderr, which holds that of all agents.
    output: StderrBuffer,
}

impl SrunStep {
    /// Runs until `srun` exits. Returns the error for the hosts that have not connected.
    async fn run(&mut self, binary: Arc<Binary>, connector: &Connector) -> io::Result<String> {
        let interface = connector.shared.network.interface.clone();
        let port = Port::open(&SocketConfig { interface, ports: None })?;
        let addresses = Vec::from_iter(port.addresses.iter().map(|it| format!("'{it}'"))).join(" ");
        let mut secret = Secret::default();
        getrandom::fill(&mut secret)?;
        let mut nodes = tempfile::NamedTempFile::new()?;
        self.waiting.keys().try_for_each(|name| writeln!(nodes, "{name}"))?;
        let mut command = srun(self.waiting.len(), connector);
        command.args(&self.gpu_options);
        command
            .arg("--nodelist")
            .arg(nodes.path())
            .env(tunnel::SECRET_VARIABLE, hex::encode(secret));
        // srun stops sending input to all nodes if one stops reading, so `cat` discards the rest.
        let last = format!("{{ cat <&3 >/dev/null & }} 3<&0; exec \"$rcx\" dial {addresses}");
        command.args(["/bin/sh", "-c", &binary.script(None, &last)]);
        // Killing srun would kill the agents before they have stopped their ranks.
        let Connection { reader, mut writer, process } = process::spawn(command, ChildRole::Srun)?;
        self.output = process.output.clone();

        // srun gives its input to every node, so one copy serves all that lack the binary.
        let (wanted, mut asked) = (Arc::new(Semaphore::new(0)), HashMap::<String, u32>::new());
        let (mut copies, mut upload, permits) = (0, JoinSet::new(), Arc::clone(&wanted));
        upload.spawn(async move {
            while permits.acquire().await.map(|it| it.forget()).is_ok() {
                for piece in binary.pieces() {
                    writer.write_all(&piece).await.ok()?;
                }
            }
            Some(())
        });
        let (mut lines, mut callers) = (BufReader::new(reader).split(b'\n'), JoinSet::new());
        while !self.waiting.is_empty() {
            tokio::select! {
                Ok(stream) = port.accept() => {
                    // A stranger that says nothing must not keep a descriptor.
                    callers.spawn(async move { timeout(tunnel::TIMEOUT, Tunnel::answer(stream, &secret)).await? });
                }
                Some(caller) = callers.join_next() => {
                    caller.into_iter().flatten().for_each(|(node, tunnel)| self.hand_over(&node, tunnel));
                }
                line = lines.next_segment() => {
                    let Some(line) = line? else {
                        let stderr = indented(&process.stderr_tail().await);
                        return Ok(format!("srun ended before rcx's agent called:\n{stderr}\n{REMEDY}"));
                    };
                    match Report::parse(&String::from_utf8_lossy(&line)) {
                        Some((node, Report::Send)) => {
                            let times = asked.entry(node.into()).or_default();
                            *times += 1;
                            wanted.add_permits((*times > copies).into());
                            copies = copies.max(*times);
                        }
                        Some((node, Report::Failed(why))) => self.reply(node, Err(ConnectError::Final(why))),
                        None => {}
                    }
                }
                Err(late) = connector.with_timeout(std::future::pending::<()>()) => {
                    return Ok(format!("{}\n{REMEDY}", late.with_output(&process).explain()));
                }
            }
        }
        drop((port, nodes, upload, callers));
        while lines.next_segment().await?.is_some() {}
        Ok(process.stderr_tail().await)
    }

    fn hand_over(&mut self, node: &str, tunnel: Tunnel) {
        let mut ended = self.ended.subscribe();
        let ended = async move { _ = ended.changed().await };
        self.reply(node, Ok(tunnel.into_connection(self.output.clone(), ended)));
    }

    fn reply(&mut self, node: &str, result: Result<Connection, ConnectError>) {
        if let Some(reply) = self.waiting.remove(node) {
            let _ = reply.send(result);
        }
    }
}

/// One task on each node, with all of the job's resources there.
fn srun(nodes: usize, connector: &Connector) -> Command {
    let mut command = Command::new("srun");
    connector.set_agent_env(&mut command);
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if ["SLURM_", "SRUN_"].iter().any(|it| text.starts_with(it))
            && TASK_VARIABLES.iter().any(|part| text.contains(part))
        {
            command.env_remove(name);
        }
    }
    for name in gpus::NOT_BY_NODE {
        command.env_remove(name);
    }
    // These are variables and not flags, because older versions of srun would refuse the flags.
    command.env("SLURM_OVERLAP", "1").env("SLURM_WHOLE", "1");
    command.args([format!("--nodes={nodes}"), format!("--ntasks={nodes}")]);
    command.args(["--ntasks-per-node=1", "--cpu-bind=none", "--mpi=none", "--job-name=rcx"]);
    // The head decides what follows from a failure, not srun.
    command.args(["--kill-on-bad-exit=0", "--no-kill", "--wait=0"]);
    command.args(["--quiet", "--export=ALL", "--input=all", "--chdir=/"]);
    command.args(connector.timeout.map(|limit| format!("--immediate={}", limit.as_secs().max(2))));
    command
}
