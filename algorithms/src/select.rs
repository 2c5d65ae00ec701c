//! The selector, which the runtime asks for each call's algorithm. Its choice is a pure function of
//! the call and of what the ranks agreed at init, so all ranks choose alike.

use crate::directory::SizeRule;
use crate::generate::{CostSummary, Task};
use crate::{
    AlgoSet, Algorithm, Choice, Collective, Error, FileAlgorithm, Generated, Generator, Memory,
    NodeMap, Preferences, Protocol, RdmaSpeed, Request, bundled, cost,
};

/// The largest block that a generated schedule sends between GPUs with flags inside the data.
const LOW_LATENCY_LIMIT: u64 = 32 * 1024;

/// Connections cost memory, so the model takes a schedule with more only if there is no other.
const MOST_CONNECTIONS: u32 = 64;

/// Chooses for one communicator and one kind of memory.
#[derive(Clone, Debug)]
pub struct Selector {
    nodes: NodeMap,
    memory: Memory,
    direct: bool,
    has_peer_access: bool,
    /// `None` for TCP.
    rdma: Option<RdmaSpeed>,
    /// Where there are no direct paths, one-shot still serves blocks of up to this many bytes.
    one_shot_limit: u64,
    preferences: Preferences,
    /// By collective.
    by_collective: [Candidates; Collective::ALL.len()],
    warnings: Vec<String>,
}

#[derive(Clone, Debug, Default)]
struct Candidates {
    /// What the directories say, in order of precedence.
    size_rules: Vec<SizeRule>,
    /// How many of those, at the end, are from bundled directories.
    bundled_rules: usize,
    files: Vec<FileAlgorithm>,
    generators: Vec<(Generator, CostSummary)>,
}

impl Selector {
    /// `direct` says that all ranks can map each other's memory. Earlier directories win.
    ///
    /// Reads and proves the files that are for this many ranks, and fails if one is bad.
    pub fn new(
        nodes: NodeMap,
        memory: Memory,
        direct: bool,
        mut directories: Vec<AlgoSet>,
        preferences: Preferences,
    ) -> Result<Self, Error> {
        let ranks = nodes.ranks();
        let mut by_collective = Collective::ALL.map(|collective| {
            let task = Task::new(collective, &nodes, 0);
            let serving = Generator::ALL.into_iter().filter(|it| it.serves(collective, &nodes));
            Candidates {
                generators: serving.map(|it| (it, it.summary(&task))).collect(),
                ..Candidates::default()
            }
        });
        if preferences.files_forced {
            directories.extend(bundled::directory(&format!("gpu-full-{ranks}")));
        }
        let mut warnings = Vec::new();
        for directory in &directories {
            let files = directory.usable_files(ranks, &preferences)?;
            for rule in directory.size_rules(&files, ranks, memory, &preferences) {
                let candidates = &mut by_collective[rule.collective as usize];
                candidates.bundled_rules += usize::from(bundled::contains(directory));
                candidates.size_rules.push(rule);
            }
            for file in files {
                warnings.extend_from_slice(file.warnings());
                if let Some(collective) = file.header().collective {
                    by_collective[collective as usize].files.push(file);
                }
            }
        }
        if let Some(Choice::File(name)) = &preferences.forced
            && by_collective
                .iter()
                .flat_map(|candidates_for| &candidates_for.files)
                .all(|file| file.name() != name)
        {
            let reason = why_unusable(name, &directories, ranks);
            warnings.push(format!("RCX_ALGO is ignored: {reason}"));
        }
        Ok(Self {
            nodes,
            memory,
            direct,
            has_peer_access: true,
            rdma: None,
            one_shot_limit: 0,
            preferences,
            by_collective,
            warnings,
        })
    }

    /// Says whether the GPUs of each host reach each other directly, which is assumed otherwise.
    pub fn with_peer_access(mut self, has_peer_access: bool) -> Self {
        if !has_peer_access {
            self.drop_bundled_ranges();
        }
        Self { has_peer_access, ..self }
    }

    /// Says that RDMA links of this speed join the hosts. TCP is assumed otherwise.
    pub fn use_rdma(&mut self, speed: RdmaSpeed) {
        self.drop_bundled_ranges();
        self.rdma = Some(speed);
    }

    /// The bundled ranges are the model's answers for peer access and TCP. On other links the model
    /// answers for itself.
    fn drop_bundled_ranges(&mut self) {
        if !self.preferences.files_forced {
            for it in &mut self.by_collective {
                it.size_rules.truncate(it.size_rules.len() - std::mem::take(&mut it.bundled_rules));
            }
        }
    }

    /// Allows one-shot for blocks of up to this size, even if the ranks have no direct paths.
    pub fn with_one_shot_up_to(self, bytes: u64) -> Self {
        Self { one_shot_limit: bytes, ..self }
    }

    pub fn nodes(&self) -> &NodeMap {
        &self.nodes
    }

    /// Returns the warnings to print once, without those that the launcher has printed for the
    /// files.
    pub fn warnings(&self) -> Vec<String> {
        self.warnings.clone()
    }

    pub fn choose(&self, request: &Request) -> Algorithm {
        let allowed = |it: &Algorithm| self.preferences.allows(request.collective, it);
        self.preferences
            .forced
            .as_ref()
            .and_then(|choice| self.named(choice, request))
            .or_else(|| self.best(request, allowed))
            // As in NCCL, a list that has nothing for this collective does not fail the call.
            .or_else(|| self.best(request, |_| true))
            .expect("pairwise serves every collective")
    }

    /// Returns every algorithm that could serve the call, ignoring size ranges and the cost model.
    pub fn candidates(&self, request: &Request) -> Vec<Algorithm> {
        let candidates_for = self.candidates_for(request);
        let protocols: &[Protocol] = match self.memory {
            Memory::Host => &[Protocol::Simple],
            Memory::Device => &Protocol::ALL,
        };
        let generated = candidates_for.generators.iter().flat_map(|&(generator, _)| {
            protocols.iter().map(move |&protocol| Choice::Generated(generator, Some(protocol)))
        });
        let built_in = [Choice::OneShot, Choice::TwoShot].into_iter().chain(generated);
        let files = candidates_for.files.iter().filter(|file| file.is_selectable(request));
        built_in
            .filter_map(|choice| self.named(&choice, request))
            .chain(files.cloned().map(Algorithm::File))
            .collect()
    }

    /// Whether the algorithm could carry out the call. A file need not be from the directories.
    pub fn can_run(&self, algorithm: &Algorithm, request: &Request) -> bool {
        match algorithm {
            Algorithm::File(file) => {
                file.header().ranks == self.nodes.ranks() && file.fits(request)
            }
            _ => self.named(&algorithm.choice(), request).as_ref() == Some(algorithm),
        }
    }

    /// The microseconds that the cost model expects of the algorithm that the call would get.
    pub fn estimate(&self, request: &Request) -> f64 {
        let direct = |shots| cost::of_direct_path(shots, self.nodes.ranks(), self.memory, request);
        let summary = match self.choose(request) {
            Algorithm::OneShot => return direct(1),
            Algorithm::TwoShot => return direct(2),
            Algorithm::File(file) => file.summary(&self.nodes),
            Algorithm::Generated(it) => {
                it.generator.summary(&Task::new(it.collective, &self.nodes, it.root))
            }
        };
        self.cost(&summary, request)
    }

    fn cost(&self, summary: &CostSummary, request: &Request) -> f64 {
        match self.memory {
            Memory::Host => cost::on_cpus(summary, self.rdma, request),
            Memory::Device => cost::on_gpus(summary, self.has_peer_access, self.rdma, request),
        }
    }

    fn candidates_for(&self, request: &Request) -> &Candidates {
        &self.by_collective[request.collective as usize]
    }

    fn best(&self, request: &Request, allowed: impl Fn(&Algorithm) -> bool) -> Option<Algorithm> {
        let usable =
            |it: &Algorithm| allowed(it) && self.protocol_is_allowed(it, request.collective);
        let bytes = request.bytes(self.nodes.ranks());
        let size_rules =
            self.candidates_for(request).size_rules.iter().filter(|it| it.bytes.contains(&bytes));
        let mut offered = size_rules.filter_map(|rule| match &rule.file {
            Some(file) => file.is_selectable(request).then(|| Algorithm::File(file.clone())),
            None => self.named(&rule.choice, request),
        });
        offered
            .find(usable)
            .or_else(|| self.pivot(request).filter(usable))
            .or_else(|| self.direct_paths(request).find(usable))
            .or_else(|| self.cheapest(request, usable))
    }

    fn pivot(&self, request: &Request) -> Option<Algorithm> {
        self.preferences.pivot.filter(|&is_on| is_on)?;
        self.named(&Choice::Generated(Generator::Pivot, None), request)
    }

    /// Returns the direct paths that can serve the call, the faster one first.
    fn direct_paths(&self, request: &Request) -> impl Iterator<Item = Algorithm> {
        let mut paths = [Choice::OneShot, Choice::TwoShot];
        let limit = cost::one_shot_limit(request.collective, self.nodes.ranks(), self.memory);
        if request.block_bytes() > limit {
            paths.reverse();
        }
        paths.into_iter().filter_map(|choice| self.named(&choice, request))
    }

    fn cheapest(
        &self,
        request: &Request,
        usable: impl Fn(&Algorithm) -> bool,
    ) -> Option<Algorithm> {
        let generators = self.candidates_for(request).generators.iter();
        let priced = generators.filter(|(it, _)| *it != Generator::Pivot).map(|(it, summary)| {
            let time = self.cost(summary, request);
            (summary.most_incoming > MOST_CONNECTIONS, time, self.generated(*it, None, request))
        });
        priced
            .filter(|(.., algorithm)| usable(algorithm))
            .min_by(|left, right| left.0.cmp(&right.0).then(left.1.total_cmp(&right.1)))
            .map(|(.., algorithm)| algorithm)
    }

    /// The algorithm of this name, if it can carry out the call.
    fn named(&self, choice: &Choice, request: &Request) -> Option<Algorithm> {
        let candidates_for = self.candidates_for(request);
        match choice {
            Choice::OneShot => {
                let is_small = (1..=self.one_shot_limit).contains(&request.block_bytes());
                (self.direct || is_small).then_some(Algorithm::OneShot)
            }
            Choice::TwoShot => {
                (self.direct && has_two_shot(request.collective)).then_some(Algorithm::TwoShot)
            }
            Choice::Generated(generator, protocol) => {
                let serves = candidates_for.generators.iter().any(|(it, _)| it == generator);
                serves.then(|| self.generated(*generator, *protocol, request))
            }
            Choice::File(name) => {
                let file = candidates_for
                    .files
                    .iter()
                    .find(|file| file.name() == name && file.fits(request));
                file.cloned().map(Algorithm::File)
            }
        }
    }

    fn generated(
        &self,
        generator: Generator,
        protocol: Option<Protocol>,
        request: &Request,
    ) -> Algorithm {
        let collective = request.collective;
        let allows = |protocol| self.preferences.allows_protocol(collective, protocol);
        let is_small = self.memory == Memory::Device && request.block_bytes() <= LOW_LATENCY_LIMIT;
        let protocol = protocol.unwrap_or_else(|| {
            let best_first = match is_small {
                true => [Protocol::LL, Protocol::Simple, Protocol::LL128],
                false => [Protocol::Simple, Protocol::LL128, Protocol::LL],
            };
            best_first.into_iter().find(|&it| allows(it)).unwrap_or(Protocol::LL)
        });
        let root = if collective.has_root() { request.root } else { 0 };
        Algorithm::Generated(Generated { generator, collective, root, protocol })
    }

    fn protocol_is_allowed(&self, algorithm: &Algorithm, collective: Collective) -> bool {
        let protocol = match algorithm {
            // Where it is the only direct path, it stands for both protocols.
            Algorithm::OneShot if !has_two_shot(collective) => return true,
            Algorithm::OneShot => Protocol::LL,
            Algorithm::TwoShot => Protocol::Simple,
            Algorithm::File(file) => file.shape().protocol,
            Algorithm::Generated(generated) => generated.protocol,
        };
        self.preferences.allows_protocol(collective, protocol)
    }
}

fn why_unusable(name: &str, directories: &[AlgoSet], ranks: u32) -> String {
    let found = directories.iter().flat_map(AlgoSet::headers).find(|file| file.0 == name);
    match found.map(|file| file.1) {
        None => format!("no algorithm directory has {name}"),
        Some(it) if it.ranks != ranks => format!("{name} is for {} ranks, not {ranks}", it.ranks),
        Some(it) if it.collective.is_none() => {
            format!("{name} has no result to prove, so only mscclRunAlgo or a plug-in can run it")
        }
        Some(_) => format!("an MSCCL or pivot switch, or NCCL_MAX_NCHANNELS, turns {name} off"),
    }
}

fn has_two_shot(collective: Collective) -> bool {
    matches!(collective, Collective::AllReduce | Collective::Reduce)
}
