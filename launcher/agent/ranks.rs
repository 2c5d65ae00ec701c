//! This host's ranks from spawn to exit: their streams, their recorder pages and their MPI server.
//! The agent's loop drives it, and it reports to the head.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use nix::poll::PollFd;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use rcx_runtime::topology::Gpu;
use rcx_runtime::{JoinAggregator, UniqueId, pm};

use super::blocked::Sockets;
use super::capture::Capture;
use super::conn::HeadConn;
use super::descendants::{Process, Tree};
use super::input::Input;
use super::monitor::{MemoryKills, RankMonitor};
use super::prompts::Prompts;
use super::rank_env::RankEnv;
use super::rank_socket::RankSocket;
use super::stack::Target;
use super::stdio::StdioPipe;
use super::symptoms::Inspections;
use super::trace::TraceSender;
use super::workspace::Workspace;
use super::{pmi, program, progress, spawn};
use crate::base::error::Result;
use crate::protocol::pace::PaceReport;
use crate::protocol::{
    AgentId, Exit, InputFile, OutputStream, RankStart, RankStatus, RanksSummary, RunReport, Start,
    WaitStatus, WindowSize,
};

const BETWEEN_PACES: Duration = Duration::from_secs(1);
/// For how long ranks are spawned without a pause. Each pause costs a turn of the agent's loop, and
/// one of the head's.
const SPAWN_FOR: Duration = Duration::from_millis(5);

pub struct Ranks {
    pub input: Input,
    pub prompts: Prompts,
    pub mpi: pmi::Server,
    pub socket: RankSocket,
    /// By stream.
    captures: [Capture; 2],
    id: UniqueId,
    /// Without one, the ranks call the rendezvous themselves.
    aggregator: Option<JoinAggregator>,
    /// The ranks' environment up to the job layer, by program.
    envs: HashMap<usize, RankEnv>,
    local_size: usize,
    windows: [Option<WindowSize>; 3],
    pending: VecDeque<RankStart>,
    input_rank: u32,
    input_file: Option<InputFile>,
    /// Set while waiting times stand still: up to when they have been discounted.
    held_until: Option<Instant>,
    /// None of them has been reaped, so their pids are safe to signal.
    running: BTreeMap<u32, Rank>,
    rank_of: HashMap<Pid, u32>,
    exits: Vec<(u32, Exit)>,
    memory_kills: MemoryKills,
    /// Under `--trace`.
    trace: Option<TraceSender>,
    next_paces: Instant,
    inspections: Inspections,
    any_was_terminated: bool,
    expects_kill: bool,
}

struct Rank {
    pid: Pid,
    gpu: Option<Gpu>,
    was_terminated: bool,
    monitor: RankMonitor,
}

impl Ranks {
    pub fn new(agent_id: AgentId) -> io::Result<Self> {
        Self::with(RankSocket::open(agent_id)?, pmi::Server::default())
    }

    /// Forgets ranks that have all ended.
    pub fn reset(&mut self) -> io::Result<()> {
        *self = Self::with(self.socket.without_clients()?, self.mpi.for_next_attempt())?;
        Ok(())
    }

    fn with(socket: RankSocket, mpi: pmi::Server) -> io::Result<Self> {
        Ok(Self {
            input: Input::default(),
            prompts: Prompts::default(),
            mpi,
            captures: [Capture::new(OutputStream::Stdout)?, Capture::new(OutputStream::Stderr)?],
            socket,
            id: UniqueId::from_bytes([0; UniqueId::BYTES]),
            aggregator: None,
            envs: HashMap::new(),
            local_size: 0,
            windows: [None; 3],
            pending: VecDeque::new(),
            input_rank: 0,
            input_file: None,
            held_until: None,
            running: BTreeMap::new(),
            rank_of: HashMap::new(),
            exits: Vec::new(),
            memory_kills: MemoryKills::new(),
            trace: None,
            next_paces: Instant::now(),
            inspections: Inspections::new(),
            any_was_terminated: false,
            expects_kill: false,
        })
    }

    pub fn queue(&mut self, start: Start, workspace: &Workspace) -> Result<()> {
        let runs = start
            .ranks
            .chunk_by(|a, b| a.program == b.program)
            .map(|it| workspace.program(it[0].program));
        let programs: Vec<_> = runs.map(|it| (&*it.executable, &*it.arguments)).collect();
        self.mpi.start(&start.ranks, &programs, workspace)?;
        for program in start.ranks.chunk_by(|a, b| a.program == b.program).map(|it| it[0].program) {
            let own = &workspace.program(program).environment;
            let env = workspace.env().clone().with_program(own, workspace.lib_dir());
            self.envs.insert(program, env.with_job(&start, workspace, self.socket.name())?);
        }
        self.local_size = start.ranks.len();
        self.id = UniqueId::from_bytes(start.job.id.into_array());
        let (local_size, size) = (self.local_size as u32, start.job.size as u32);
        self.aggregator =
            JoinAggregator::open(&self.id, self.socket.name(), local_size, size).ok().flatten();
        self.windows = start.job.windows;
        self.trace = start.job.is_traced.then(TraceSender::default);
        self.pending = start.ranks.into();
        (self.input_rank, self.input_file) = (start.input_rank, start.input);
        Ok(())
    }

    pub fn is_starting(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Spawns the next few ranks.
    pub fn spawn_next(&mut self, workspace: &Workspace, head: &mut HeadConn) -> Result<()> {
        let began = Instant::now();
        while began.elapsed() < SPAWN_FOR
            && let Some(start) = self.pending.pop_front()
        {
            let explain = |error| {
                program::explain(workspace.program(start.program), &error, workspace.name())
            };
            self.spawn(&start, workspace, head).map_err(explain)?;
        }
        Ok(())
    }

    fn spawn(
        &mut self,
        start: &RankStart,
        workspace: &Workspace,
        head: &mut HeadConn,
    ) -> io::Result<()> {
        let rank = start.rank;
        let mut env =
            self.envs[&start.program].clone().with_rank(start, self.local_size, workspace);
        // It may own a socket for the rank to inherit, so it must live until the spawn.
        let mpi = self.mpi.admit(rank)?;
        if let Some(mpi) = &mpi {
            env = env.with_mpi(mpi);
        }
        let mut streams = spawn::Streams::default();
        if rank == self.input_rank {
            streams[0] = self.input_file.take().and_then(|file| self.input.open(file).ok());
        }
        if rank == self.input_rank && streams[0].is_none() {
            let pipe = StdioPipe::to_rank(self.windows[0])?;
            streams[0] = Some(self.input.connect(pipe, head));
        }
        for (capture, descriptor) in self.captures.iter_mut().zip(1..) {
            let pipe = StdioPipe::from_rank(self.windows[descriptor])?;
            capture.add(rank, pipe.agent_end)?;
            streams[descriptor] = Some(pipe.rank_end);
        }
        let pid = spawn::rank(workspace.program(start.program), &env, &start.cpus, streams)?;
        let gpu = start.gpu.and_then(|it| workspace.topology().gpus.get(it)).cloned();
        self.trace.iter_mut().for_each(|it| it.ask_clock(head));
        self.running
            .insert(rank, Rank { pid, gpu, was_terminated: false, monitor: RankMonitor::new(pid) });
        self.rank_of.insert(pid, rank);
        head.send(RunReport::Started { rank, pid: pid.as_raw() });
        Ok(())
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let captures = self.captures.iter().filter_map(Capture::interest);
        captures
            .chain(self.input.interest())
            .chain(self.prompts.interests())
            .chain(self.socket.interests())
            .chain(self.mpi.interest())
    }

    /// Serves whatever [`Self::interests`] found ready.
    pub fn pump(&mut self, head: &mut HeadConn) {
        for client in self.socket.clients() {
            if client.is_debugger {
                if self.running.contains_key(&client.rank) && !self.input.is_redirected(client.pid)
                {
                    self.prompts.add(client.rank, client.socket, head);
                }
                continue;
            }
            let rank = self.running.get_mut(&client.rank);
            if let Some(page) =
                rank.and_then(|rank| rank.monitor.attach(client.pid, self.trace.is_some()))
            {
                // If this fails, the rank's init fails and reports it.
                let _ = pm::answer_attach(client.socket.as_fd(), &self.id, page);
            }
        }
        self.mpi.pump().for_each(|message| head.send(RunReport::Mpi(message)));
        for (rank, stream, text) in self.mpi.messages.drain(..) {
            self.captures[stream as usize].insert(rank, text);
        }
        self.input.pump(head);
        self.captures.iter_mut().for_each(|capture| capture.pump(head));
        // After the output, so that a debugger's last words count as part of its prompt.
        self.prompts.pump(head);
    }

    pub fn grant(&mut self, stream: OutputStream, credit: u64) {
        self.captures[stream as usize].grant(credit);
    }

    pub fn grant_both(&mut self, credit: u64) {
        self.captures.iter_mut().for_each(|capture| capture.grant(credit));
    }

    pub fn read_ahead(&mut self) {
        self.captures.iter_mut().for_each(Capture::read_ahead);
    }

    /// Sends what is left of the output. Returns whether everything has been sent.
    pub fn drain(&mut self, head: &mut HeadConn) -> bool {
        self.input.finish(head);
        self.captures.each_mut().map(|capture| capture.drain(head)) == [true; 2]
    }

    /// Reports the exit of a reaped child to the head, if that child is a rank.
    pub fn ended(&mut self, pid: Pid, status: i32, head: &mut HeadConn) {
        let found = self.rank_of.remove(&pid).and_then(|rank| self.running.remove_entry(&rank));
        let Some((number, mut rank)) = found else { return };
        self.trace.iter_mut().for_each(|it| rank.monitor.send_trace(number, it, head));
        let status = WaitStatus::from(ExitStatus::from_raw(status));
        let killed_by_another = status == WaitStatus::Signal(libc::SIGKILL) && !self.expects_kill;
        // A shell wrapper exits with this code when its program gets SIGKILL.
        let may_be_memory = status.code() == 128 + libc::SIGKILL as u8 && !self.expects_kill;
        let (last_lines, last_words) =
            self.captures[OutputStream::Stderr as usize].last_words(number);
        let exit = Exit {
            status,
            was_terminated: (rank.was_terminated || self.expects_kill) && !killed_by_another,
            out_of_memory: may_be_memory && self.memory_kills.is_recent(),
            last_lines,
            last_words,
            snapshot: rank.monitor.snapshot(),
        };
        self.exits.push((number, exit.clone()));
        head.send(RunReport::Exited(number, Box::new(exit)));
    }

    pub fn exits(&self) -> &[(u32, Exit)] {
        &self.exits
    }

    pub fn have_ended(&self) -> bool {
        self.running.is_empty()
    }

    pub fn signal(&self, number: i32) {
        let signal = Signal::try_from(number).ok();
        self.running.values().for_each(|rank| _ = kill(rank.pid, signal));
    }

    /// Sends each rank one TERM, however often this is called. Only the rank gets it: its workers
    /// may be needed for a last checkpoint.
    pub fn terminate(&mut self, spared: &[u32]) {
        self.pending.clear();
        // A rank's peers see its sockets close before it can be reaped, so they may have caused
        // this stop. Its failure is still its own. All are checked before any gets the signal.
        let has_failed = |pid| Process::read(pid).is_some_and(|it| it.has_failed);
        let running = self.running.iter_mut().filter(|(number, _)| !spared.contains(number));
        let chosen: Vec<_> =
            running.filter(|(_, rank)| !rank.was_terminated && !has_failed(rank.pid)).collect();
        for (_, rank) in chosen {
            let _ = kill(rank.pid, Signal::SIGTERM);
            let _ = killpg(rank.pid, Signal::SIGCONT);
            rank.was_terminated = true;
            self.any_was_terminated = true;
        }
    }

    /// Records that someone else, such as Slurm, has sent TERM to the ranks.
    pub fn note_terminated(&mut self) {
        self.running.values_mut().for_each(|rank| rank.was_terminated = true);
        self.any_was_terminated = true;
    }

    pub fn any_was_terminated(&self) -> bool {
        self.any_was_terminated
    }

    /// Records that any SIGKILL from now on comes from the agent.
    pub fn expect_kill(&mut self) {
        self.expects_kill = true;
    }

    /// The running ranks, for reading their stacks.
    pub fn targets(&self) -> impl Iterator<Item = Target> {
        let target =
            |(&rank, it): (&u32, &Rank)| Target { rank, pid: it.pid, client: it.monitor.client() };
        self.running.iter().map(target)
    }

    /// Subtracts the length of a suspension from the ranks' waiting times.
    pub fn discount(&mut self, time: Duration) {
        self.running.values_mut().for_each(|rank| rank.monitor.discount(time));
    }

    /// Stops the ranks' waiting times, or lets them run on.
    pub fn hold_limits(&mut self, holds: bool) {
        if let Some(since) = std::mem::replace(&mut self.held_until, holds.then(Instant::now)) {
            self.discount(since.elapsed());
        }
    }

    pub fn declare_lost(&self, lost: &[u32]) {
        for page in self.running.values().filter_map(|rank| rank.monitor.page()) {
            lost.iter().for_each(|&rank| page.declare_lost(rank));
        }
    }

    pub fn have_pages(&self) -> bool {
        self.running.values().any(|rank| rank.monitor.page().is_some())
    }

    pub fn is_traced(&self) -> bool {
        self.trace.is_some()
    }

    pub fn send_traces(&mut self, head: &mut HeadConn) {
        let Some(sender) = &mut self.trace else { return };
        sender.ask_clock(head);
        for (&number, rank) in &mut self.running {
            rank.monitor.send_trace(number, sender, head);
        }
    }

    pub fn set_clock(&mut self, asked: u64, heads_time: u64, head: &mut HeadConn) {
        self.trace.iter_mut().for_each(|it| it.set_clock(asked, heads_time, head));
    }

    pub fn send_paces(&mut self, head: &mut HeadConn) {
        self.inspections.finished().for_each(|report| head.send(RunReport::Pace(report)));
        if self.next_paces <= Instant::now() {
            self.next_paces = Instant::now() + BETWEEN_PACES;
            let take =
                |(&number, rank): (&u32, &mut Rank)| Some((number, rank.monitor.take_pace()?));
            let samples: Vec<_> = self.running.iter_mut().filter_map(take).collect();
            if !samples.is_empty() {
                head.send(RunReport::Pace(PaceReport::Samples(samples)));
            }
        }
    }

    pub fn inspect(&self, number: u32) {
        if let Some(rank) = self.running.get(&number) {
            self.inspections.start(
                number,
                rank.monitor.client().unwrap_or(rank.pid),
                rank.gpu.clone(),
            );
        }
    }

    pub fn sample(&mut self) -> RanksSummary {
        self.hold_limits(self.held_until.is_some());
        self.memory_kills.sample_if_due();
        let mut summary = RanksSummary::default();
        self.running.values_mut().for_each(|rank| rank.monitor.sample(&mut summary));
        summary
    }

    pub fn request_history(&mut self, rank: u32) {
        self.running.entry(rank).and_modify(|rank| rank.monitor.wants_history = true);
    }

    pub fn statuses(&mut self) -> Vec<(u32, RankStatus)> {
        let (mut tree, sockets, traffic) =
            (Tree::read(), Sockets::default(), progress::tcp_traffic());
        let captures = &self.captures;
        let status = |(&number, rank): (&u32, &mut Rank)| {
            let printed = captures.iter().map(|capture| capture.bytes_read(number)).sum();
            let is_held_up = captures.iter().any(|capture| capture.holds_up(number));
            (number, rank.monitor.status(&mut tree, &sockets, &traffic, printed, is_held_up))
        };
        self.running.iter_mut().map(status).collect()
    }
}
