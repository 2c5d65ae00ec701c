//! The recipes from which the bundled directories are generated: their files, and the sizes for
//! each.

use crate::Collective::{AllGather, AllReduce, AllToAll, ReduceScatter};
use crate::generate::Task;
use crate::{
    Basis, Choice, Collective, Draft, Generator, Index, Memory, NodeMap, Preferences, Protocol,
    Request, Rule, Selector, cost,
};

pub const TOPOLOGIES: [Topology; 13] = [
    Topology::new("cpu-2x2", 2, 2, Fabric::Network(Memory::Host)),
    Topology::new("cpu-2x4", 2, 4, Fabric::Network(Memory::Host)),
    Topology::new("cpu-2x8", 2, 8, Fabric::Network(Memory::Host)),
    Topology::new("cpu-4x2", 4, 2, Fabric::Network(Memory::Host)),
    Topology::new("cpu-4x4", 4, 4, Fabric::Network(Memory::Host)),
    Topology::new("gpu-2x8", 2, 8, Fabric::Network(Memory::Device)),
    Topology::new("gpu-full-2", 1, 2, Fabric::Full),
    Topology::new("gpu-full-4", 1, 4, Fabric::Full),
    Topology::new("gpu-full-8", 1, 8, Fabric::Full),
    Topology::new("gpu-mi250-16", 1, 16, Fabric::Mi250),
    Topology::new("gpu-pcie-2", 1, 2, Fabric::Pcie),
    Topology::new("gpu-pcie-4", 1, 4, Fabric::Pcie),
    Topology::new("gpu-pcie-8", 1, 8, Fabric::Pcie),
];

/// Two rings that together use all 28 linked pairs of dies, and share only pairs with several
/// links.
const MI250_CYCLES: [[u32; 16]; 2] = [
    [0, 1, 2, 3, 7, 6, 13, 5, 14, 15, 11, 10, 9, 8, 12, 4],
    [0, 2, 6, 14, 10, 8, 12, 13, 9, 11, 15, 7, 3, 1, 5, 4],
];

/// Longer files are stored compressed, since every copy of rcx carries them.
const LONGEST_PLAIN_FILE: usize = 96 * 1024;

pub struct Topology {
    pub name: &'static str,
    hosts: u32,
    per_host: u32,
    fabric: Fabric,
}

#[derive(Clone, Copy, PartialEq)]
enum Fabric {
    /// Several hosts, each fully connected inside.
    Network(Memory),
    Full,
    Pcie,
    Mi250,
}

impl Topology {
    const fn new(name: &'static str, hosts: u32, per_host: u32, fabric: Fabric) -> Self {
        Self { name, hosts, per_host, fabric }
    }

    pub fn cycles(&self) -> &'static [[u32; 16]] {
        if self.fabric == Fabric::Mi250 { &MI250_CYCLES } else { &[] }
    }

    fn memory(&self) -> Memory {
        if let Fabric::Network(memory) = self.fabric { memory } else { Memory::Device }
    }

    fn schedules(&self) -> Vec<(Collective, Generator)> {
        let with = |generator| [AllReduce, AllGather, ReduceScatter].map(|it| (it, generator));
        match self.fabric {
            Fabric::Network(_) => vec![(AllReduce, Generator::Hierarchical)],
            Fabric::Full => {
                [&with(Generator::Pairwise)[..], &[(AllToAll, Generator::Pairwise)]].concat()
            }
            Fabric::Pcie => with(Generator::Ring).to_vec(),
            Fabric::Mi250 => [&with(Generator::Ring)[..], &[(AllToAll, Generator::Pivot)]].concat(),
        }
    }

    /// Each file's name and text.
    pub fn files(&self) -> Vec<(String, String)> {
        let nodes = NodeMap::uniform(self.hosts, self.per_host);
        let mut files = Vec::new();
        let mut index = Index::default();
        for (collective, generator) in self.schedules() {
            let task = self.task(collective, generator, &nodes);
            let text = Draft::for_task(generator, &task, Protocol::Simple).to_string();
            let suffix = if text.len() > LONGEST_PLAIN_FILE { "xml.gz" } else { "xml" };
            let name = format!("{collective}-{generator}.{suffix}");
            index.rules.extend(self.rules(&task, generator, &name));
            files.push((name, text));
        }
        files.push((Index::FILE_NAME.to_owned(), index.to_string()));
        files
    }

    fn task<'a>(
        &self,
        collective: Collective,
        generator: Generator,
        nodes: &'a NodeMap,
    ) -> Task<'a> {
        let mut task = Task::new(collective, nodes, 0);
        if !self.cycles().is_empty() {
            task.rings = self.cycles().iter().map(|cycle| cycle.to_vec()).collect();
            // The pivot alltoall already uses both directions of a ring.
            if generator == Generator::Ring {
                let reversed = self.cycles().iter().map(|it| it.iter().rev().copied().collect());
                task.rings.extend(reversed);
            }
        }
        task
    }

    /// Asks the model at each power of two, and gives the file the sizes where its schedule wins.
    fn rules(&self, task: &Task, generator: Generator, file: &str) -> Vec<Rule> {
        let (nodes, collective, memory) = (task.nodes, task.collective, self.memory());
        let ranks = nodes.ranks();
        let is_direct = self.hosts == 1;
        let model = Selector::new(nodes.clone(), memory, is_direct, vec![], Preferences::default())
            .expect("there is no file to fail");
        let mut rules: Vec<Rule> = Vec::new();
        for bytes in (6..=30).map(|exponent| 1u64 << exponent) {
            let count = (bytes / u64::from(collective.blocks(ranks))) as usize;
            let request = Request { collective, count, element_size: 1, is_float: true, root: 0 };
            let built_in = model.choose(&request).choice();
            let file_wins = match self.fabric {
                // A GPU runs the generator's own plan faster, since it can fuse more of its steps.
                Fabric::Network(Memory::Device) | Fabric::Full => false,
                Fabric::Network(Memory::Host) => {
                    built_in == Choice::Generated(generator, Some(Protocol::Simple))
                }
                Fabric::Pcie | Fabric::Mi250 => cost::rings_beat_direct_paths(task, &request),
            };
            let choice = match built_in {
                _ if file_wins => Choice::File(file.to_owned()),
                Choice::Generated(generator, _) => Choice::Generated(generator, None),
                direct => direct,
            };
            // Each rule ends at the last size for which it was asked.
            let start = rules.last().map_or(0, |last| last.bytes.end() + 1);
            let end = if bytes == 1 << 30 { u64::MAX } else { bytes };
            match rules.last_mut().filter(|last| last.choice == choice) {
                Some(last) => last.bytes = *last.bytes.start()..=end,
                None => {
                    let (bytes, basis) = (start..=end, Basis::Model);
                    rules.push(Rule { collective, ranks, memory, bytes, choice, basis });
                }
            }
        }
        rules
    }
}
