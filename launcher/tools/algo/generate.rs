//! `rcx algo gen`: a generator's schedule as a file.

use std::path::PathBuf;

use rcx_algorithms::{
    Choice, Collective, Draft, FileAlgorithm, Generated, Generator, NodeMap, Protocol, limits,
    parse_size,
};

use super::{print, save};
use crate::base::error::{Error, Result};

#[derive(clap::Args)]
pub struct Args {
    /// A generator that `rcx algo list` names. Add /ll for the low-latency format, as in ring/ll
    #[arg(value_parser = parse_generator, value_name = "ALGORITHM")]
    generator: (Generator, Protocol),
    /// allreduce, allgather, reducescatter, alltoall, broadcast, reduce, gather or scatter
    #[arg(default_value = "allreduce")]
    collective: Collective,
    /// Ranks
    #[arg(short = 'n', long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=limits::RANKS as i64))]
    ranks: u32,
    /// Consecutive ranks on each host: one number, or one for each host [default: one host]
    #[arg(long, value_name = "K,...", value_delimiter = ',')]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=limits::RANKS as i64))]
    per_host: Vec<u32>,
    /// The root, of a collective that has one [default: 0]
    #[arg(long, value_name = "RANK")]
    root: Option<u32>,
    /// The smallest call that the file is for
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "0")]
    min_bytes: u64,
    /// The largest call that the file is for [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_bytes: Option<u64>,
    /// Write here instead of to standard output
    #[arg(short, long, value_name = "FILE")]
    out: Option<PathBuf>,
}

fn parse_generator(text: &str) -> std::result::Result<(Generator, Protocol), String> {
    match text.parse() {
        Ok(Choice::Generated(generator, protocol)) => {
            Ok((generator, protocol.unwrap_or(Protocol::Simple)))
        }
        _ => Err(format!("use {}", Generator::ALL.map(Generator::name).join(", "))),
    }
}

pub fn main(args: Args) -> Result<()> {
    let nodes = args.nodes()?;
    let generated = args.generated(&nodes)?;
    let bytes = args.min_bytes..=args.max_bytes.filter(|&it| it > 0).unwrap_or(u64::MAX);
    if bytes.is_empty() {
        return Err(Error::usage(
            "--min-bytes is above --max-bytes, so no call could use the file",
        ));
    }
    let steps = generated.plan(&nodes, args.ranks - 1).sequences[0].steps.len() as u64;
    if steps * u64::from(args.ranks) > limits::STEPS {
        return Err(Error::usage(format!(
            "the file would have more than the {} steps that rcx loads; use fewer ranks, or run \
             with RCX_ALGO={} instead",
            limits::STEPS,
            generated.generator
        )));
    }
    let text = Draft::new(&generated, &nodes).for_sizes(bytes).to_string();
    FileAlgorithm::from_bytes("the generated file", text.clone().into()).map_err(Error::usage)?;
    args.out.map_or_else(|| print(&text), |path| save(&path, &text))
}

impl Args {
    fn nodes(&self) -> Result<NodeMap> {
        let counts = match self.per_host[..] {
            [] => vec![self.ranks],
            [each] => {
                (0..self.ranks).step_by(each as usize).map(|it| each.min(self.ranks - it)).collect()
            }
            _ => self.per_host.clone(),
        };
        let total: u32 = counts.iter().sum();
        if total != self.ranks {
            let message = format!("--per-host adds up to {total} ranks, but -n is {}", self.ranks);
            return Err(Error::usage(message));
        }
        let hosts = (0..).zip(counts).flat_map(|(host, count)| vec![host; count as usize]);
        Ok(NodeMap::new(hosts.collect()))
    }

    fn generated(&self, nodes: &NodeMap) -> Result<Generated> {
        let ((generator, protocol), collective) = (self.generator, self.collective);
        if !generator.serves(collective, nodes) {
            let serving = Generator::ALL.into_iter().filter(|it| it.serves(collective, nodes));
            let needs_hosts = generator.serves(collective, &NodeMap::uniform(2, 1))
                && !generator.serves(collective, &NodeMap::uniform(1, 2));
            return Err(Error::usage(format!(
                "{generator} has no {collective} for these {} ranks; {}use {}",
                self.ranks,
                if needs_hosts { "put them on several hosts with --per-host, or " } else { "" },
                serving.map(Generator::name).collect::<Vec<_>>().join(", ")
            )));
        }
        match self.root {
            Some(_) if !collective.has_root() => {
                Err(Error::usage(format!("{collective} has no root; leave out --root")))
            }
            Some(root) if root >= self.ranks => {
                Err(Error::usage(format!("--root must be below {}, not {root}", self.ranks)))
            }
            root => Ok(Generated { generator, collective, root: root.unwrap_or(0), protocol }),
        }
    }
}
