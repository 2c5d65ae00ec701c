//! Which algorithm a call gets: a pure function of the call and of what the ranks agreed at init.

use crate::directory::Offer;
use crate::generate::{Outline, Task};
use crate::{
    Algorithm, Choice, Collective, Directory, Error, FileAlgorithm, Generated, Generator, Layout,
    Memory, Preferences, Request, Wire, bundled, cost,
};

/// The largest block that a generated schedule sends between GPUs with flags inside the data.
const LOW_LATENCY_LIMIT: u64 = 32 * 1024;

/// Links cost memory, so the model takes a schedule with more only if there is no other.
const MOST_LINKS: u32 = 64;

/// Chooses for one communicator and one kind of memory.
#[derive(Clone, Debug)]
pub struct Selector {
    layout: Layout,
    memory: Memory,
    direct: bool,
    preferences: Preferences,
    /// By collective.
    menus: [Menu; Collective::ALL.len()],
    warnings: Vec<String>,
}

#[derive(Clone, Debug, Default)]
struct Menu {
    /// What the directories say, in order of precedence.
    offers: Vec<Offer>,
    files: Vec<FileAlgorithm>,
    generators: Vec<(Generator, Outline)>,
}

impl Selector {
    /// `direct` says that all ranks can map each other's memory. Earlier directories win.
    ///
    /// Reads and proves the files that are for this many ranks, and fails if one is bad.
    pub fn new(
        layout: Layout,
        memory: Memory,
        direct: bool,
        mut directories: Vec<Directory>,
        preferences: Preferences,
    ) -> Result<Self, Error> {
        let ranks = layout.ranks();
        let mut menus = Collective::ALL.map(|collective| {
            let task = Task::new(collective, &layout, 0);
            let serving = Generator::ALL.into_iter().filter(|it| it.serves(collective, &layout));
            Menu {
                generators: serving.map(|it| (it, it.outline(&task))).collect(),
                ..Menu::default()
            }
        });
        if preferences.files_forced {
            directories.extend(bundled::directory(&format!("gpu-full-{ranks}")));
        }
        let mut warnings = Vec::new();
        for directory in &directories {
            let files = directory.usable_files(ranks, &preferences)?;
            for offer in directory.offers(&files, ranks, memory, &preferences) {
                menus[offer.collective as usize].offers.push(offer);
            }
            for file in files {
                warnings.extend_from_slice(file.warnings());
                if let Some(collective) = file.header().collective {
                    menus[collective as usize].files.push(file);
                }
            }
        }
        if let Some(Choice::File(name)) = &preferences.forced
            && menus.iter().flat_map(|menu| &menu.files).all(|file| file.name() != name)
        {
            let reason = why_unusable(name, &directories, ranks);
            warnings.push(format!("RCX_ALGO is ignored: {reason}"));
        }
        Ok(Self { layout, memory, direct, preferences, menus, warnings })
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// What the user should hear once. It leaves out what a launcher has said of the files.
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

    /// Everything that could carry out the call, whatever the size ranges and the cost model say.
    pub fn candidates(&self, request: &Request) -> Vec<Algorithm> {
        let menu = self.menu(request);
        let wires: &[Wire] = match self.memory {
            Memory::Host => &[Wire::Bulk],
            Memory::Device => &[Wire::LowLatency, Wire::Bulk],
        };
        let generated = menu.generators.iter().flat_map(|&(generator, _)| {
            wires.iter().map(move |&wire| Choice::Generated(generator, Some(wire)))
        });
        let built_in = [Choice::OneShot, Choice::TwoShot].into_iter().chain(generated);
        let files = menu.files.iter().filter(|file| file.fits(request));
        built_in
            .filter_map(|choice| self.named(&choice, request))
            .chain(files.cloned().map(Algorithm::File))
            .collect()
    }

    /// Whether the algorithm could carry out the call. A file need not be from the directories.
    pub fn can_run(&self, algorithm: &Algorithm, request: &Request) -> bool {
        match algorithm {
            Algorithm::File(file) => {
                file.header().ranks == self.layout.ranks() && file.fits(request)
            }
            _ => self.named(&algorithm.choice(), request).as_ref() == Some(algorithm),
        }
    }

    /// The microseconds that the cost model expects of the algorithm that the call would get.
    pub fn estimate(&self, request: &Request) -> f64 {
        let direct = |shots| cost::of_direct_path(shots, self.layout.ranks(), self.memory, request);
        let outline = match self.choose(request) {
            Algorithm::OneShot => return direct(1),
            Algorithm::TwoShot => return direct(2),
            Algorithm::File(file) => file.outline(&self.layout),
            Algorithm::Generated(it) => {
                it.generator.outline(&Task::new(it.collective, &self.layout, it.root))
            }
        };
        cost::of_schedule(&outline, self.memory, request)
    }

    fn menu(&self, request: &Request) -> &Menu {
        &self.menus[request.collective as usize]
    }

    fn best(&self, request: &Request, allowed: impl Fn(&Algorithm) -> bool) -> Option<Algorithm> {
        let usable = |it: &Algorithm| allowed(it) && self.wire_is_allowed(it, request.collective);
        let bytes = request.bytes(self.layout.ranks());
        let offers = self.menu(request).offers.iter().filter(|it| it.bytes.contains(&bytes));
        let mut offered = offers.filter_map(|offer| match &offer.file {
            Some(file) => file.fits(request).then(|| Algorithm::File(file.clone())),
            None => self.named(&offer.choice, request),
        });
        offered
            .find(usable)
            .or_else(|| self.pivot(request).filter(usable))
            .or_else(|| {
                cost::link_beats_direct_path(self.layout.ranks(), self.memory, request)
                    .then(|| self.cheapest(request, usable))?
            })
            .or_else(|| self.direct_paths(request).find(usable))
            .or_else(|| self.cheapest(request, usable))
    }

    fn pivot(&self, request: &Request) -> Option<Algorithm> {
        self.preferences.pivot.filter(|&is_on| is_on)?;
        self.named(&Choice::Generated(Generator::Pivot, None), request)
    }

    /// The faster one first.
    fn direct_paths(&self, request: &Request) -> impl Iterator<Item = Algorithm> {
        let mut paths = [Choice::OneShot, Choice::TwoShot];
        if request.block_bytes() > cost::one_shot_limit(self.layout.ranks(), self.memory) {
            paths.reverse();
        }
        paths.into_iter().filter_map(|choice| self.named(&choice, request))
    }

    fn cheapest(
        &self,
        request: &Request,
        usable: impl Fn(&Algorithm) -> bool,
    ) -> Option<Algorithm> {
        let generators = self.menu(request).generators.iter();
        let priced = generators.filter(|(it, _)| *it != Generator::Pivot).map(|(it, outline)| {
            let time = cost::of_schedule(outline, self.memory, request);
            (outline.most_incoming > MOST_LINKS, time, self.generated(*it, None, request))
        });
        priced
            .filter(|(.., algorithm)| usable(algorithm))
            .min_by(|left, right| left.0.cmp(&right.0).then(left.1.total_cmp(&right.1)))
            .map(|(.., algorithm)| algorithm)
    }

    /// The algorithm of this name, if it can carry out the call.
    fn named(&self, choice: &Choice, request: &Request) -> Option<Algorithm> {
        let menu = self.menu(request);
        match choice {
            Choice::OneShot => self.direct.then_some(Algorithm::OneShot),
            Choice::TwoShot => {
                (self.direct && has_two_shot(request.collective)).then_some(Algorithm::TwoShot)
            }
            Choice::Generated(generator, wire) => {
                let serves = menu.generators.iter().any(|(it, _)| it == generator);
                serves.then(|| self.generated(*generator, *wire, request))
            }
            Choice::File(name) => {
                let file = menu.files.iter().find(|file| file.name() == name && file.fits(request));
                file.cloned().map(Algorithm::File)
            }
        }
    }

    fn generated(&self, generator: Generator, wire: Option<Wire>, request: &Request) -> Algorithm {
        let collective = request.collective;
        let allows = |wire| self.preferences.allows_wire(collective, wire);
        let is_small = self.memory == Memory::Device && request.block_bytes() <= LOW_LATENCY_LIMIT;
        let wire = wire.unwrap_or_else(|| {
            let low_latency = !allows(Wire::Bulk) || is_small && allows(Wire::LowLatency);
            if low_latency { Wire::LowLatency } else { Wire::Bulk }
        });
        let root = if collective.has_root() { request.root } else { 0 };
        Algorithm::Generated(Generated { generator, collective, root, wire })
    }

    fn wire_is_allowed(&self, algorithm: &Algorithm, collective: Collective) -> bool {
        let wire = match algorithm {
            // Where it is the only direct path, it stands for both formats.
            Algorithm::OneShot if !has_two_shot(collective) => return true,
            Algorithm::OneShot => Wire::LowLatency,
            Algorithm::TwoShot => Wire::Bulk,
            Algorithm::File(file) => file.shape().wire,
            Algorithm::Generated(generated) => generated.wire,
        };
        self.preferences.allows_wire(collective, wire)
    }
}

fn why_unusable(name: &str, directories: &[Directory], ranks: u32) -> String {
    let found = directories.iter().flat_map(Directory::headers).find(|file| file.0 == name);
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
