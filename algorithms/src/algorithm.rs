//! The selector's input and output: a call's request, the algorithms that can serve it, and their
//! names.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::directory::is_algorithm_file;
use crate::{Collective, FileAlgorithm, Generated, Generator, NodeMap, Plan, Protocol};

/// The part of a call that selection may look at. All ranks have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    pub collective: Collective,
    /// Elements in one block.
    pub count: usize,
    pub element_size: usize,
    /// Sums of floats depend on their order, so not every proven file may serve them.
    pub is_float: bool,
    /// Ignored where the collective has none.
    pub root: u32,
}

impl Request {
    pub fn block_bytes(&self) -> u64 {
        (self.count as u64).saturating_mul(self.element_size as u64)
    }

    /// The size of the call: the bytes of its larger buffer.
    pub fn bytes(&self, ranks: u32) -> u64 {
        self.block_bytes().saturating_mul(self.collective.blocks(ranks).into())
    }
}

/// A way to carry out a call.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// The direct path in which each rank takes what it needs straight from its peers.
    OneShot,
    /// The direct path in which each rank reduces a share, for allreduce and reduce.
    TwoShot,
    File(FileAlgorithm),
    Generated(Generated),
}

impl Algorithm {
    /// One rank's plan. A direct path has none.
    pub fn plan(&self, nodes: &NodeMap, rank: u32) -> Option<Plan> {
        match self {
            Self::OneShot | Self::TwoShot => None,
            Self::File(file) => Some(file.plan(rank).clone()),
            Self::Generated(generated) => Some(generated.plan(nodes, rank)),
        }
    }

    /// The name that selects this algorithm, in `RCX_ALGO` or in an index.
    pub fn choice(&self) -> Choice {
        match self {
            Self::OneShot => Choice::OneShot,
            Self::TwoShot => Choice::TwoShot,
            Self::File(file) => Choice::File(file.name().to_owned()),
            Self::Generated(it) => Choice::Generated(it.generator, Some(it.protocol)),
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(file) => write!(formatter, "MSCCL file {file}"),
            Self::Generated(Generated { generator, protocol: Protocol::Simple, .. }) => {
                generator.fmt(formatter)
            }
            _ => self.choice().fmt(formatter),
        }
    }
}

/// The name of an algorithm: `one-shot`, `two-shot`, `ring`, `ring/ll`, `ring/simple`, `my.xml`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Choice {
    OneShot,
    TwoShot,
    /// Without a protocol, the size of the call picks one.
    Generated(Generator, Option<Protocol>),
    File(String),
}

impl FromStr for Choice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if is_algorithm_file(text) {
            return Ok(Self::File(text.to_owned()));
        }
        let generated = Generator::ALL.into_iter().flat_map(|generator| {
            let protocols = Protocol::ALL.map(Some).into_iter().chain([None]);
            protocols.map(move |protocol| Self::Generated(generator, protocol))
        });
        let mut built_in = [Self::OneShot, Self::TwoShot].into_iter().chain(generated);
        built_in.find(|choice| choice.to_string().eq_ignore_ascii_case(text)).ok_or_else(|| {
            let generators = Generator::ALL.map(Generator::name).join(", ");
            format!(
                "{text:?} is not an algorithm; use one-shot, two-shot, {generators} or the name \
                 of an .xml file"
            )
        })
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OneShot => formatter.write_str("one-shot"),
            Self::TwoShot => formatter.write_str("two-shot"),
            Self::Generated(generator, None) => generator.fmt(formatter),
            Self::Generated(name, Some(protocol)) => {
                write!(formatter, "{name}/{}", protocol.name().to_ascii_lowercase())
            }
            Self::File(name) => formatter.write_str(name),
        }
    }
}
