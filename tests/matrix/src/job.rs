//! The configuration of one job: its ranks, and how they are spread over hosts, processes and
//! threads.

use std::fmt;

use clap::ValueEnum;
use rcx_algorithms::Generator;

use crate::call::spelled;
use crate::options::{Options, or_all};
use crate::sampler::Sampler;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Memory {
    Host,
    Device,
}

/// Ranks on different hosts use TCP. The hosts are made up, with RCX_HOST_ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Hosts {
    One,
    /// A host for each rank
    Each,
    /// Two, which take the ranks in turns
    Alternating,
    /// Hosts of 1, 2, 3, ... consecutive ranks
    Unequal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Threading {
    /// A process for each rank
    Processes,
    /// A process for each host, with a thread for each rank
    Threads,
    /// A process for each host, whose one thread drives its ranks in groups
    OneThread,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Blocking {
    Yes,
    No,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Buffers {
    Ordinary,
    /// From ncclMemAlloc, and registered
    Registered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Graphs {
    Off,
    /// Two steps in three are captured, and replayed at once and again after later steps
    On,
}

#[derive(Clone, Debug)]
pub struct Job {
    pub ranks: usize,
    pub hosts: Hosts,
    pub threading: Threading,
    pub blocking: Blocking,
    pub buffers: Buffers,
    pub graphs: Graphs,
    pub communicators: usize,
    pub algorithm: String,
    /// The seed of the job's calls.
    pub seed: u64,
}

impl Job {
    pub fn all(options: &Options) -> Vec<Self> {
        let axes = &options.job;
        let generators = Generator::ALL.map(Generator::name);
        let algorithms: Vec<&str> = match (axes.algorithm.as_slice(), &options.algo_dir) {
            ([], None) => ["auto", "one-shot", "two-shot"].into_iter().chain(generators).collect(),
            ([], Some(_)) => vec!["auto"],
            (given, _) => given.iter().map(String::as_str).collect(),
        };
        let graphs = match options.memory {
            Memory::Host => &[Graphs::Off],
            Memory::Device => or_all(&axes.graphs),
        };
        // The weights favour what real programs use most.
        Sampler::cases(options.jobs, options.seed, |sampler| Self {
            ranks: sampler.pick_weighted("ranks", &axes.ranks, |it| it.get().min(2)).get(),
            hosts: sampler.pick_weighted("hosts", or_all(&axes.hosts), |it| match it {
                Hosts::One => 3,
                _ => 1,
            }),
            threading: sampler.pick("threading", or_all(&axes.threading)),
            blocking: sampler.pick("blocking", or_all(&axes.blocking)),
            buffers: sampler.pick("buffers", or_all(&axes.buffers)),
            graphs: sampler.pick("graphs", graphs),
            communicators: sampler.pick("communicators", &axes.communicators).get(),
            algorithm: sampler
                .pick_weighted("algorithm", &algorithms, |it| if *it == "auto" { 3 } else { 1 })
                .to_owned(),
            seed: sampler.random.u64(..),
        })
    }

    pub fn host(&self, rank: usize) -> usize {
        match self.hosts {
            Hosts::One => 0,
            Hosts::Each => rank,
            Hosts::Alternating => rank % 2,
            Hosts::Unequal => ((8 * rank + 1).isqrt() - 1) / 2,
        }
    }

    /// Returns the ranks of each process.
    pub fn processes(&self) -> Vec<Vec<usize>> {
        let process = |rank: usize| match self.threading {
            Threading::Processes => rank,
            _ => self.host(rank),
        };
        let ranks_of = |number| (0..self.ranks).filter(|&it| process(it) == number).collect();
        (0..self.ranks).map(ranks_of).filter(|ranks: &Vec<usize>| !ranks.is_empty()).collect()
    }
}

impl fmt::Display for Job {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "ranks {}, hosts {}, threading {}, blocking {}, buffers {}, graphs {}, communicators {}, algorithm {}",
            self.ranks,
            spelled(&self.hosts),
            spelled(&self.threading),
            spelled(&self.blocking),
            spelled(&self.buffers),
            spelled(&self.graphs),
            self.communicators,
            self.algorithm
        )
    }
}
