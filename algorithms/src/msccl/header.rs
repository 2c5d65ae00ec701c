//! Parses the `<algo>` tag, which says what a file is for. Loading a directory reads only this.

use std::ops::RangeInclusive;

use super::xml::{Elements, attributes, excerpt_of};
use crate::error::{Defect, Fault};
use crate::{Collective, Protocol, limits};

/// The `maxBytes` that Microsoft's executor assumes if a file has none.
const DEFAULT_MAX_BYTES: u64 = 128 << 20;

const WITHOUT_RESULT: [&str; 4] = ["custom", "send", "recv", "alltoallv"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    pub name: String,
    /// This is `None` where there is no result to prove.
    pub collective: Option<Collective>,
    /// The collective's name, or `custom`, `send`, `recv` or `alltoallv`.
    pub purpose: &'static str,
    pub ranks: u32,
    pub channels: u32,
    pub chunks_per_loop: u32,
    pub in_place: bool,
    pub out_of_place: bool,
    pub protocol: Protocol,
    /// The sizes for which the file asks to be selected.
    pub bytes: RangeInclusive<u64>,
}

impl Header {
    /// Parses the first tag, and reads no further.
    pub(crate) fn parse(text: &str) -> Result<Self, Fault> {
        let mut elements = Elements::new(text);
        Self::read(&mut elements).map_err(|fault| elements.locate(fault))
    }

    pub(super) fn read(elements: &mut Elements) -> Result<Self, Fault> {
        let tag = elements.child(&["algo"])?;
        let tag = tag.ok_or_else(|| Defect::Malformed.because("there is no <algo> element"))?;
        let [name, coll, proto] = attributes(&tag, ["name", "coll", "proto"])?;
        let [ranks, channels, chunks] = attributes(&tag, ["ngpus", "nchannels", "nchunksperloop"])?;
        let [in_place, out_of_place] = attributes(&tag, ["inplace", "outofplace"])?;
        let [least, most] = attributes(&tag, ["minBytes", "maxBytes"])?;

        let spelling = coll.text()?;
        let collective = spelling.parse().ok();
        let other = WITHOUT_RESULT.into_iter().find(|&it| it == spelling);
        let in_place = in_place.flag()?;
        let least = if least.is_present() { least.number()? } else { 0 };
        let most = if most.is_present() { most.number()? } else { DEFAULT_MAX_BYTES };
        let header = Self {
            name: excerpt_of(name.text().unwrap_or_default().as_bytes(), 200),
            collective,
            purpose: (collective.map(Collective::name).or(other))
                .ok_or_else(|| coll.is_not("a collective, custom, send, recv or alltoallv"))?,
            ranks: ranks.positive(limits::RANKS)?,
            channels: channels.optional(limits::CHANNELS)?.unwrap_or(1),
            chunks_per_loop: chunks.positive(limits::CHUNKS_PER_BUFFER)?,
            in_place,
            out_of_place: if out_of_place.is_present() { out_of_place.flag()? } else { !in_place },
            protocol: match proto.text().unwrap_or("Simple").to_ascii_lowercase().as_str() {
                "ll" => Protocol::LL,
                "ll128" => Protocol::LL128,
                "simple" => Protocol::Simple,
                _ => return Err(proto.is_not("Simple, LL or LL128")),
            },
            bytes: least..=if most == 0 { u64::MAX } else { most },
        };
        header.check()?;
        Ok(header)
    }

    fn check(&self) -> Result<(), Fault> {
        if !self.in_place && !self.out_of_place {
            return Err(
                Defect::Malformed.because("inplace and outofplace are both 0; set one to 1")
            );
        }
        if !self.chunks_per_loop.is_multiple_of(blocks_per_loop(self.collective, self.ranks)) {
            return Err(Defect::Malformed.because(format!(
                "nchunksperloop is {}, but {} needs a multiple of the {} ranks",
                self.chunks_per_loop, self.purpose, self.ranks
            )));
        }
        Ok(())
    }
}

/// Returns the number of blocks that `nchunksperloop`, `minBytes` and `maxBytes` count in RCCL.
pub(super) fn blocks_per_loop(collective: Option<Collective>, ranks: u32) -> u32 {
    collective.filter(|it| !it.has_root()).map_or(1, |it| it.blocks(ranks))
}
