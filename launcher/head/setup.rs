//! The set-up phase of an attempt: prepares the agents, places the ranks, sends files, opens the
//! rendezvous and tells the agents to start.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use rcx_runtime::topology::HostTopology;
use tokio::time::timeout;

use super::input;
use super::payload::Algorithms;
use super::{Head, Target, topology};
use crate::base::error::{Error, code};
use crate::base::{format, full_screen, limits, log, os};
use crate::files::sharing::Sharing;
use crate::protocol::{
    JobInfo, OutputStream, Prepare, Presence, RankStart, Ready, SetupReply, SetupRequest, Start,
    ToHead, WindowSize, mpi,
};
use crate::remote::pool::{AgentEvent, AgentPool, Frames};
use crate::spec::{self, Job, Placement, RankPlace};

/// How many bytes of each stream may be in flight to the console, from all hosts together.
const CREDIT: u64 = 2 << 20;
/// After this long without any reply, the user is told which hosts are awaited. By then the default
/// host timeout has named any host that is silent.
const NAME_MISSING_AFTER: Duration = Duration::from_secs(45);

/// Why the job cannot start, and the host at fault if another could take its place.
pub struct SetupError {
    pub host: Option<usize>,
    pub error: Error,
}

pub type Result<T> = std::result::Result<T, SetupError>;

impl From<Error> for SetupError {
    fn from(error: Error) -> Self {
        Self { host: None, error }
    }
}

/// One host's credit for one stream.
pub fn credit(hosts: usize) -> u64 {
    (CREDIT / hosts as u64).clamp(1 << 10, 1 << 20)
}

/// Sends `prepare`, and any described topology, to all `hosts` agents. Returns their replies in
/// order.
pub async fn prepare_agents(
    agents: &mut AgentPool,
    hosts: usize,
    prepare: Prepare,
    topology: Option<&Frames>,
) -> Result<Vec<Ready>> {
    if let Some(file) = topology {
        (0..hosts).for_each(|host| agents.to(host).send_frames(file));
    }
    let (credit, is_described) = (credit(hosts), topology.is_some());
    agents.broadcast(SetupRequest::Prepare(Prepare { credit, is_described, ..prepare }));
    let (mut answers, mut unready) = (Vec::new(), (0..hosts).collect::<BTreeSet<_>>());
    while !unready.is_empty() {
        let (host, SetupReply::Ready(ready)) = recv_or_name(agents, &unready).await? else {
            return Err(unexpected_reply());
        };
        unready.remove(&host);
        answers.push((host, *ready));
    }
    answers.sort_by_key(|&(host, _)| host);
    Ok(answers.into_iter().map(|(_, ready)| ready).collect())
}

/// The next reply from any agent. Heartbeats are passed over, and a lost host is an error.
pub async fn recv(agents: &mut AgentPool) -> Result<(usize, SetupReply)> {
    recv_or_name(agents, &BTreeSet::new()).await
}

/// If no reply comes for long, this names the hosts that have not been reached, or else `unready`.
async fn recv_or_name(
    agents: &mut AgentPool,
    unready: &BTreeSet<usize>,
) -> Result<(usize, SetupReply)> {
    if let Ok(reply) = timeout(NAME_MISSING_AFTER, next_reply(agents)).await {
        return reply;
    }
    let (missing, advice): (Vec<usize>, _) = match agents.unreached().len() {
        0 => (unready.iter().copied().collect(), "; a file system or a GPU driver there may hang"),
        _ => (agents.unreached().collect(), " to answer"),
    };
    // At a prompt, it is the user who is awaited.
    if !missing.is_empty() && !full_screen::is_aside() {
        let hosts = format::some_of(missing.into_iter().map(|it| agents.names[it].clone()));
        log::say(format_args!("still waiting for {hosts}{advice}"));
    }
    next_reply(agents).await
}

async fn next_reply(agents: &mut AgentPool) -> Result<(usize, SetupReply)> {
    loop {
        match agents.next().await {
            (host, AgentEvent::Message(ToHead::Setup(reply))) => return Ok((host, reply)),
            (host, AgentEvent::Message(ToHead::Failed(error)) | AgentEvent::Lost(error)) => {
                return Err(SetupError { host: Some(host), error });
            }
            _ => {}
        }
    }
}

/// Set-up awaits the replies to one kind of request at a time, so any other reply is a bug.
pub fn unexpected_reply() -> SetupError {
    Error::launch("an agent answered a request that it was not sent; this is a bug in rcx").into()
}

/// The ranks of one host that has any.
struct HostRanks<'a> {
    host: usize,
    ranks: Vec<&'a RankPlace>,
}

impl Head<'_> {
    /// Returns once every agent has been told to start its ranks.
    pub async fn start_ranks(&self, agents: &mut AgentPool) -> Result<Placement> {
        let (job, payload) = (&self.job, &self.payload);
        self.sync(agents).await?;
        super::staging::stage(agents, job).await?.inspect(|note| self.console.say(note));
        let sharing_token = (self.settings.restarts > 0).then(os::random);
        let sharing = sharing_token.map(|it| Sharing::look(&job.wdir, it)).unwrap_or_default();
        let prepare = Prepare {
            sharing_token,
            environment: payload.environment.clone(),
            wdir: Some(job.wdir.clone().into()),
            programs: self.programs(),
            scripts: self.scripts(),
            listed_programs: payload.own_code.iter().map(|it| it.program).collect(),
            limits: limits::soft(),
            umask: limits::umask(),
            virtual_env: payload.virtual_env.clone(),
            ..Prepare::default()
        };
        let answers =
            prepare_agents(agents, job.hosts.len(), prepare, payload.topology.as_ref()).await?;
        let topologies: Vec<HostTopology> = answers.iter().map(|it| it.topology.clone()).collect();
        let placement = spec::place(job, &topologies)?;
        self.input.stdin.check_rank(placement.ranks.len())?;

        let mut host_ranks: Vec<HostRanks<'_>> =
            (0..answers.len()).map(|host| HostRanks { host, ranks: Vec::new() }).collect();
        placement.ranks.iter().for_each(|place| host_ranks[place.host].ranks.push(place));
        host_ranks
            .extract_if(.., |group| group.ranks.is_empty())
            .for_each(|idle| agents.close(idle.host));
        let moved = self.check_directories(&host_ranks, &answers)?;
        let runners = host_ranks.iter().flat_map(|it| &it.ranks);
        let runners = runners.map(|it| (it.host, job.program_index(it.rank))).collect();
        self.check_scripts(&runners, &answers)?;
        self.check_own_code(&runners, &answers)?;
        let tuned = payload.tuned(&Target::new(&placement, &topologies)).unwrap_or_else(|error| {
            self.console.warn(format!("going on without what rcx tune saved: {error}"));
            None
        });
        let algorithms: Vec<&Algorithms> = payload.algorithms.iter().chain(&tuned).collect();
        let differing_note = self.send_files(agents, &host_ranks, &answers, &algorithms)?;
        if self.attempt == 0 {
            placement
                .notes
                .iter()
                .chain(&moved)
                .chain(&differing_note)
                .for_each(|note| self.console.say(note));
            let detected = topology::warnings(&job.hosts, &topologies);
            detected.iter().chain(&placement.warnings).for_each(|it| self.console.warn(it));
        }

        let hosts: Vec<usize> = host_ranks.iter().map(|group| group.host).collect();
        let (id, masters) = self.open_rendezvous(agents, &hosts).await?;
        self.will_fetch_from(&hosts);
        self.store_used_hosts();
        let directories = hosts.iter().map(|&it| (job.hosts[it].clone(), answers[it].wdir_id));
        self.restarts.storage.note(sharing.id, directories.collect());
        drop(sharing);
        let settings = self.settings;
        let info = JobInfo {
            name: self.name.to_string(),
            attempt: self.attempt,
            max_restarts: settings.restarts,
            size: placement.ranks.len(),
            nodes: host_ranks.len(),
            id,
            master: masters[0],
            network: settings.network.clone(),
            connect_timeout: job.remote.timeout,
            algorithms: algorithms.iter().map(|it| it.copy.clone().into()).collect(),
            windows: self.windows(placement.ranks.len() as u32),
            is_traced: settings.trace.is_some(),
            claims_cores: job.bind == spec::Bind::Core && job.topology.is_none(),
            runtime: settings.policy.runtime,
            grace: settings.policy.grace_after_failure,
        };
        agents.broadcast(SetupRequest::MpiLayout(mpi_layout(job, &placement)));
        let rank_start = |place: &&RankPlace| RankStart {
            rank: place.rank,
            program: job.program_index(place.rank),
            cpus: place.cpus.clone(),
            local_rank: place.local_rank,
            gpu: place.gpu,
            visible_gpus: place.visible_gpus.clone(),
        };
        for (node, group) in host_ranks.iter().enumerate() {
            let ranks = group.ranks.iter().map(rank_start).collect();
            let input_rank = self.input.stdin.rank;
            let reads_input = group.ranks.iter().any(|it| it.rank == input_rank);
            let is_local = job.hosts[group.host].is_local();
            let input = reads_input.then(|| self.input.stdin.as_file(is_local)).flatten();
            let job = JobInfo { master: masters[node], ..info.clone() };
            let start = Start { job, node, ranks, input_rank, input };
            agents.to(group.host).send(SetupRequest::Start(Box::new(start)));
        }
        Ok(placement)
    }

    /// Fails if a host lacks the directory that `--wdir` names. If it only lacks the current
    /// directory, returns a note.
    fn check_directories(
        &self,
        host_ranks: &[HostRanks<'_>],
        answers: &[Ready],
    ) -> Result<Option<String>> {
        let mut faults = host_ranks
            .iter()
            .filter_map(|it| Some((it.host, answers[it.host].wdir_fault.as_ref()?)));
        let Some((host, (reason, instead))) = faults.next() else { return Ok(None) };
        let (wdir, hosts) = (self.job.wdir.display(), self.hosts(host, faults.count()));
        if !self.job.wdir_is_given {
            return Ok(Some(format!(
                "cannot enter {wdir} on {hosts}, so ranks there start in {instead}"
            )));
        }
        let message =
            format!("cannot enter {wdir} on {hosts}: {reason}\nCreate it there, or change --wdir.");
        Err(Error::new(code::LAUNCH, message).into())
    }

    /// Sends the programs that hosts lack, and the algorithms. Returns a note if a copy differed.
    fn send_files(
        &self,
        agents: &AgentPool,
        host_ranks: &[HostRanks<'_>],
        answers: &[Ready],
        algorithms: &[&Algorithms],
    ) -> Result<Option<String>> {
        let (mut differing, mut older) = (Vec::new(), HashMap::new());
        for group in host_ranks {
            let mut programs: Vec<usize> =
                group.ranks.iter().map(|it| self.job.program_index(it.rank)).collect();
            programs.dedup();
            for index in programs {
                let name = &self.job.programs[index].command[0];
                match answers[group.host].programs[index].clone()? {
                    Presence::Present => {}
                    Presence::Wanted { path, differs } => {
                        match older.entry(index).or_insert_with(|| self.older_script(index, &path))
                        {
                            Some(script) => agents.to(group.host).send_frames(script),
                            None => agents
                                .to(group.host)
                                .send_file(self.payload.program_file(&self.job, index), path),
                        }
                        differing.extend(differs.then_some((group.host, name)));
                    }
                }
            }
            algorithms.iter().for_each(|it| agents.to(group.host).send_frames(&it.files));
        }
        Ok(differing.first().map(|&(host, name)| {
            let hosts = self.hosts(host, differing.len() - 1);
            format!("{} differs on {hosts}, so this machine's copy runs there", name.display())
        }))
    }

    pub fn hosts(&self, first: usize, more: usize) -> String {
        let first = &self.job.hosts[first];
        if more == 0 { first.to_string() } else { format!("{first} and {more} more") }
    }

    fn windows(&self, ranks: u32) -> [Option<WindowSize>; 3] {
        let [stdout, stderr] =
            OutputStream::BOTH.map(|stream| self.console.rank_window(stream, ranks));
        let is_typed = self.input.stdin.kind == input::Kind::Terminal;
        [
            is_typed.then(|| stdout.or(stderr).unwrap_or(WindowSize { rows: 24, columns: 80 })),
            stdout,
            stderr,
        ]
    }
}

fn mpi_layout(job: &Job, placement: &Placement) -> mpi::MpiLayout {
    let mut numbers: HashMap<usize, u32> = HashMap::new();
    let mut nodes: Vec<String> = Vec::new();
    let number = |place: &crate::spec::RankPlace| {
        *numbers.entry(place.host).or_insert_with(|| {
            nodes.push(job.hosts[place.host].name.clone());
            nodes.len() as u32 - 1
        })
    };
    let node_of_rank = placement.ranks.iter().map(number).collect();
    // PMIx tells nodes apart by their names up to the first dot.
    let short: HashSet<_> = nodes.iter().map(|name| name.split('.').next()).collect();
    if short.len() < nodes.len() {
        let distinct =
            |(index, name): (usize, &String)| format!("{}-{index}", name.replace('.', "-"));
        nodes = nodes.iter().enumerate().map(distinct).collect();
    }
    let program_starts = job.programs.iter().map(|program| program.first_rank).collect();
    mpi::MpiLayout { mode: job.mpi, id: os::random(), nodes, node_of_rank, program_starts }
}
