//! From open connections to started ranks: greet the agents, place the ranks, open the rendezvous.

use std::collections::{HashMap, HashSet};
use std::io::IsTerminal;
use std::net::{IpAddr, Ipv4Addr};

use rcx_runtime::topology::HostTopology;

use super::console::Console;
use super::shipment::{Algorithms, Shipment};
use super::survey;
use super::variables::Shared;
use super::{Settings, Target};
use crate::base::error::{Error, code};
use crate::protocol::mpi;
use crate::protocol::{
    Hello, IdBytes, Presence, RankStart, Ready, Start, Stream, ToAgent, ToHead, Window,
};
use crate::remote;
use crate::remote::links::{Frames, Links};
use crate::spec::{self, Host, Job, Placement, RankPlace};

/// The output that may be on its way to the console, for each stream of all hosts together.
const CREDIT: u64 = 2 << 20;

/// Why the job cannot start, and the host at fault if another could take its place.
pub struct Setback {
    pub host: Option<usize>,
    pub error: Error,
}

pub type Result<T> = std::result::Result<T, Setback>;

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self { host: None, error }
    }
}

/// For each stream of each host.
pub fn credit(hosts: usize) -> u64 {
    (CREDIT / hosts as u64).clamp(1 << 10, 1 << 20)
}

/// Sends `hello` to every agent and collects the answers.
pub async fn greet(
    links: &mut Links,
    hosts: &[Host],
    settings: &remote::Settings,
    hello: Hello,
    topology: Option<&Frames>,
) -> Result<Vec<Ready>> {
    let (credit, is_described) = (credit(hosts.len()), topology.is_some());
    let hello = Hello { host_timeout: settings.timeout, credit, is_described, ..hello };
    for (index, host) in hosts.iter().enumerate() {
        topology.inspect(|file| links.to(index).send_frames(file));
        links.to(index).send(&ToAgent::Hello(Hello {
            name: host.to_string(),
            is_local: host.is_local(),
            ..hello.clone()
        }));
    }
    let mut answers = Vec::new();
    while answers.len() < hosts.len() {
        if let (host, ToHead::Ready(ready)) = hear(links).await? {
            answers.push((host, *ready));
        }
    }
    answers.sort_by_key(|&(host, _)| host);
    Ok(answers.into_iter().map(|(_, ready)| ready).collect())
}

pub async fn hear(links: &mut Links) -> Result<(usize, ToHead)> {
    match links.next().await {
        (host, Err(error) | Ok(ToHead::Failed(error))) => Err(Setback { host: Some(host), error }),
        (host, Ok(message)) => Ok((host, message)),
    }
}

pub struct Setup<'a> {
    pub job: &'a Job,
    pub settings: &'a Settings,
    pub shipment: &'a Shipment,
    pub console: &'a Console,
    pub name: &'a str,
    pub attempt: u32,
}

/// The ranks of one host that has any.
struct Share<'a> {
    host: usize,
    ranks: Vec<&'a RankPlace>,
}

impl Setup<'_> {
    /// Returns once every agent has been told to start its ranks.
    pub async fn run(&self, links: &mut Links) -> Result<Placement> {
        let (job, shipment) = (self.job, self.shipment);
        super::staging::stage(links, job).await?.inspect(|note| self.console.say(note));
        let hello = Hello {
            environment: shipment.environment.clone(),
            wdir: Some(job.wdir.clone().into()),
            programs: shipment.programs.clone(),
            ..Hello::default()
        };
        let answers =
            greet(links, &job.hosts, &job.reach, hello, shipment.topology.as_ref()).await?;
        let topologies: Vec<HostTopology> = answers.iter().map(|it| it.topology.clone()).collect();
        let placement = spec::place(job, &topologies)?;

        let mut shares: Vec<Share<'_>> =
            (0..answers.len()).map(|host| Share { host, ranks: Vec::new() }).collect();
        placement.ranks.iter().for_each(|place| shares[place.host].ranks.push(place));
        shares
            .extract_if(.., |share| share.ranks.is_empty())
            .for_each(|idle| links.close(idle.host));
        let moved = self.check_directories(&shares, &answers)?;
        let tuned = shipment.tuned(&Target::new(&placement, &topologies)).unwrap_or_else(|error| {
            self.console.warn(format!("going on without what rcx tune saved: {error}"));
            None
        });
        let algorithms: Vec<&Algorithms> = shipment.algorithms.iter().chain(&tuned).collect();
        let staged = self.ship(links, &shares, &answers, &algorithms)?;
        if self.attempt == 0 {
            placement
                .notes
                .iter()
                .chain(&moved)
                .chain(&staged)
                .for_each(|note| self.console.say(note));
            let detected = survey::warnings(&job.hosts, &topologies);
            detected.iter().chain(&placement.warnings).for_each(|it| self.console.warn(it));
        }

        let (id, master) = self.open_rendezvous(links, &shares).await?;
        let (settings, name, attempt) = (self.settings, self.name, self.attempt);
        let (size, hosts) = (placement.ranks.len(), shares.len());
        let host_timeout = job.reach.timeout;
        let shared =
            Shared { settings, shipment, name, attempt, host_timeout, size, hosts, master };
        let windows = self.windows();
        links.broadcast(&ToAgent::Mpi(mpi::ToServer::Layout(mpi_layout(job, &placement))));
        for (number, share) in shares.iter().enumerate() {
            let rank = |place: &&RankPlace| RankStart {
                rank: place.rank,
                program: job.program_index(place.rank),
                cpus: place.cpus.clone(),
                environment: shared.for_rank(place, &topologies[share.host]),
            };
            links.to(share.host).send(&ToAgent::Start(Box::new(Start {
                id,
                ranks: share.ranks.iter().map(rank).collect(),
                environment: shared.for_host(number, share.ranks.len()),
                algorithms: algorithms.iter().map(|it| it.copy.clone().into()).collect(),
                windows,
                is_traced: settings.trace.is_some(),
                runtime: settings.policy.runtime,
                grace: settings.policy.grace_after_failure,
            })));
        }
        Ok(placement)
    }

    /// A directory that the user named must be there. The current one need not be, which gives a note.
    fn check_directories(&self, shares: &[Share<'_>], answers: &[Ready]) -> Result<Option<String>> {
        let mut faults =
            shares.iter().filter_map(|it| Some((it.host, answers[it.host].wdir_fault.as_ref()?)));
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
    fn ship(
        &self,
        links: &Links,
        shares: &[Share<'_>],
        answers: &[Ready],
        algorithms: &[&Algorithms],
    ) -> Result<Option<String>> {
        let mut differing = Vec::new();
        for share in shares {
            let mut programs: Vec<usize> =
                share.ranks.iter().map(|it| self.job.program_index(it.rank)).collect();
            programs.dedup();
            for index in programs {
                let name = &self.job.programs[index].command[0];
                if let Presence::Wanted { path, differs } =
                    answers[share.host].programs[index].clone()?
                {
                    links.to(share.host).send_file(self.job.wdir.join(name), path);
                    differing.extend(differs.then_some((share.host, name)));
                }
            }
            algorithms.iter().for_each(|it| links.to(share.host).send_frames(&it.files));
        }
        Ok(differing.first().map(|&(host, name)| {
            let hosts = self.hosts(host, differing.len() - 1);
            format!("{} differs on {hosts}, so this machine's copy runs there", name.display())
        }))
    }

    fn hosts(&self, first: usize, more: usize) -> String {
        let first = &self.job.hosts[first];
        if more == 0 { first.to_string() } else { format!("{first} and {more} more") }
    }

    /// Returns the unique ID, and where rank 0 can listen for the others.
    async fn open_rendezvous(
        &self,
        links: &mut Links,
        shares: &[Share<'_>],
    ) -> Result<(IdBytes, (IpAddr, u16))> {
        let (first, last) = (shares[0].host, shares[shares.len() - 1].host);
        let network = self.settings.network.clone();
        links
            .to(first)
            .send(&ToAgent::OpenRendezvous { network, master_port: self.shipment.master_port });
        let (id, addresses, port) = loop {
            if let (_, ToHead::Rendezvous { id, addresses, master_port }) = hear(links).await? {
                break (id, addresses, master_port);
            }
        };
        let mut address = addresses.first().copied().filter(|_| first != last);
        if address.is_some() && addresses.len() > 1 {
            links.to(last).send(&ToAgent::Probe(id));
            let probed = loop {
                if let (_, ToHead::Probed(probed)) = hear(links).await? {
                    break probed;
                }
            };
            // The program may not need the network at all, so this alone does not end the job.
            let warn = |attempts: &String| {
                let (from, to) = (&self.job.hosts[last], &self.job.hosts[first]);
                self.console.warn(format!("{from} cannot reach {to} ({attempts})\nCheck the firewall, --iface and --ports."));
            };
            address =
                probed.inspect_err(warn).ok().flatten().filter(|it| !it.is_loopback()).or(address);
        }
        Ok((id, (address.unwrap_or(Ipv4Addr::LOCALHOST.into()), port)))
    }

    fn windows(&self) -> [Option<Window>; 3] {
        let [stdout, stderr] = Stream::BOTH.map(|stream| self.console.window(stream));
        let is_typed = self.settings.forwards_input && std::io::stdin().is_terminal();
        [
            is_typed.then(|| stdout.or(stderr).unwrap_or(Window { rows: 24, columns: 80 })),
            stdout,
            stderr,
        ]
    }
}

fn mpi_layout(job: &Job, placement: &Placement) -> mpi::Layout {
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
    mpi::Layout {
        mode: job.mpi,
        id: crate::base::system::random(),
        nodes,
        node_of_rank,
        program_starts,
    }
}
