//! Parses a whole file into sequences, one for each thread block, without checking its meaning.

use quick_xml::events::BytesStart;

use super::Header;
use super::xml::{Attribute, Elements, attributes, is_named};
use crate::error::{Defect, Fault};
use crate::{Action, Buffer, Dependency, PeerChannel, Place, Sequence, Step, limits};

pub(crate) struct Document {
    pub header: Header,
    pub(super) ranks: Vec<Gpu>,
}

pub(super) struct Gpu {
    /// The chunks that the file declares for input, output and scratch.
    pub declared: [u32; 3],
    /// TACCL's copies, which come before everything else.
    pub copies: Vec<Step>,
    pub sequences: Vec<Sequence>,
}

impl Document {
    pub fn parse(text: &str) -> Result<Self, Fault> {
        let mut parser = Parser { elements: Elements::new(text), steps: 0, moved_chunks: 0 };
        parser.document().map_err(|fault| parser.elements.locate(fault))
    }
}

struct Parser<'a> {
    elements: Elements<'a>,
    steps: u64,
    moved_chunks: u64,
}

impl Parser<'_> {
    fn document(&mut self) -> Result<Document, Fault> {
        let header = Header::read(&mut self.elements)?;
        let mut ranks = Numbered::new("rank", limits::RANKS);
        while let Some(tag) = self.elements.child(&["gpu"])? {
            let [id] = attributes(&tag, ["id"])?;
            if id.number()? >= header.ranks.into() {
                return Err(id.is_not(&format!("below ngpus, which is {}", header.ranks)));
            }
            ranks.read(&id, |_| self.gpu(&tag))?;
        }
        let ranks = ranks.finish(header.ranks as usize)?;
        self.elements.child(&[])?;
        Ok(Document { header, ranks })
    }

    fn gpu(&mut self, tag: &BytesStart) -> Result<Gpu, Fault> {
        let mut declared = [0; 3];
        let sizes = attributes(tag, ["i_chunks", "o_chunks", "s_chunks"])?;
        for (chunks, size) in declared.iter_mut().zip(sizes) {
            *chunks = size.optional(limits::CHUNKS_PER_BUFFER)?.unwrap_or(0);
        }
        let mut copies = Vec::new();
        let mut sequences = Numbered::new("thread block", limits::SEQUENCES_PER_RANK);
        while let Some(tag) = self.elements.child(&["tb", "copy"])? {
            if is_named(&tag, "tb") {
                let [id] = attributes(&tag, ["id"])?;
                sequences.read(&id, |id| self.sequence(&tag, id))?;
                continue;
            }
            let [from, to] = attributes(&tag, ["i_off", "o_off"])?;
            let (source, target) = (place(Buffer::Input, &from)?, place(Buffer::Output, &to)?);
            let copy = Step { action: Action::Copy { source, target }, chunks: 1, after: None };
            copies.push(self.admit(copy)?);
            limits::check(copies.len() as u64, limits::STEPS_PER_SEQUENCE, "copies")?;
        }
        Ok(Gpu { declared, copies, sequences: sequences.finish(0)? })
    }

    fn sequence(&mut self, tag: &BytesStart, sequence: u32) -> Result<Sequence, Fault> {
        let [send, receive, channel] = attributes(tag, ["send", "recv", "chan"])?;
        let channel = channel.optional(limits::CHANNELS - 1)?.unwrap_or(0) as u16;
        let end = |peer: &Attribute| {
            Ok(peer.optional(limits::RANKS)?.map(|peer| PeerChannel { peer, channel }))
        };
        let peers = BlockPeers { to: end(&send)?, from: end(&receive)? };
        let mut steps = Numbered::new("step", limits::STEPS_PER_SEQUENCE);
        while let Some(tag) = self.elements.child(&["step"])? {
            let names =
                ["s", "type", "srcbuf", "srcoff", "dstbuf", "dstoff", "cnt", "depid", "deps"];
            let [index, fields @ ..] = attributes(&tag, names)?;
            steps.read(&index, |index| {
                let mut step = step(fields, peers)?;
                // The order within a sequence already implies this dependency.
                step.after.take_if(|it| it.sequence == sequence && it.step < index);
                self.admit(step)
            })?;
        }
        Ok(Sequence { steps: steps.finish(0)? })
    }

    /// Counts the step against the limits, and leaves its element.
    fn admit(&mut self, step: Step) -> Result<Step, Fault> {
        self.steps += 1;
        self.moved_chunks += u64::from(step.chunks);
        limits::check(self.steps, limits::STEPS, "steps or more")?;
        limits::check(self.moved_chunks, limits::CHUNKS, "chunks or more are moved")?;
        self.elements.child(&[])?;
        Ok(step)
    }
}

#[derive(Clone, Copy)]
struct BlockPeers {
    to: Option<PeerChannel>,
    from: Option<PeerChannel>,
}

/// Parses a step. Operands that its type does not use are never read, because files put anything
/// there.
fn step(fields: [Attribute; 8], peers: BlockPeers) -> Result<Step, Fault> {
    let [kind, source_buffer, source_chunk, target_buffer, target_chunk, chunks, sequence, step] =
        fields;
    let source = || place(buffer(&source_buffer)?, &source_chunk);
    let target = || place(buffer(&target_buffer)?, &target_chunk);
    let no_peer = |does: &str, attribute: &str| {
        Defect::Malformed.because(format!("it {does}, but its thread block has {attribute}=\"-1\""))
    };
    let to = || peers.to.ok_or_else(|| no_peer("sends", "send"));
    let receive = |reduces: bool, stores: bool, forwards: bool| -> Result<Action, Fault> {
        Ok(Action::Receive {
            from: peers.from.ok_or_else(|| no_peer("receives", "recv"))?,
            operand: reduces.then(source).transpose()?,
            target: stores.then(target).transpose()?,
            forward: forwards.then(to).transpose()?,
        })
    };
    let action = match kind.text()? {
        "s" => Action::Send { source: source()?, to: to()? },
        "r" => receive(false, true, false)?,
        "rcs" => receive(false, true, true)?,
        "rrs" => receive(true, false, true)?,
        "rrc" => receive(true, true, false)?,
        "rrcs" => receive(true, true, true)?,
        "cpy" => Action::Copy { source: source()?, target: target()? },
        "re" => Action::Reduce { source: source()?, target: target()? },
        "nop" => Action::Wait,
        _ => return Err(kind.is_not("s, r, rcs, rrs, rrc, rrcs, cpy, re or nop")),
    };
    let after = match sequence.optional(limits::SEQUENCES_PER_RANK)? {
        Some(sequence) => {
            Some(Dependency { sequence, step: step.up_to(limits::STEPS_PER_SEQUENCE)? })
        }
        None => None,
    };
    let chunks =
        if action == Action::Wait { 0 } else { chunks.positive(limits::CHUNKS_PER_STEP)? };
    Ok(Step { action, chunks, after })
}

fn buffer(name: &Attribute) -> Result<Buffer, Fault> {
    match name.text()? {
        "i" => Ok(Buffer::Input),
        "o" => Ok(Buffer::Output),
        "s" => Ok(Buffer::Scratch),
        _ => Err(name.is_not("i, o or s")),
    }
}

fn place(buffer: Buffer, chunk: &Attribute) -> Result<Place, Fault> {
    Ok(Place { buffer, chunk: chunk.up_to(limits::CHUNKS_PER_BUFFER)? })
}

/// Elements that carry their own numbers, which may come in any order but must have no gaps.
struct Numbered<T> {
    noun: &'static str,
    limit: u64,
    items: Vec<(u32, T)>,
}

impl<T> Numbered<T> {
    fn new(noun: &'static str, limit: u64) -> Self {
        Self { noun, limit, items: Vec::new() }
    }

    fn read(
        &mut self,
        number: &Attribute,
        read: impl FnOnce(u32) -> Result<T, Fault>,
    ) -> Result<(), Fault> {
        let number = number.number()?;
        let count = number.max(self.items.len() as u64).saturating_add(1);
        limits::check(count, self.limit, format_args!("{}s or more", self.noun))?;
        let number = number as u32;
        let item = read(number).map_err(|it| it.at(format_args!("{} {number}", self.noun)))?;
        self.items.push((number, item));
        Ok(())
    }

    fn finish(mut self, at_least: usize) -> Result<Vec<T>, Fault> {
        self.items.sort_by_key(|item| item.0);
        for index in 0..self.items.len().max(at_least) {
            let flaw = match self.items.get(index).map(|item| item.0 as usize) {
                Some(number) if number == index => continue,
                Some(number) if number < index => format!("{number} appears twice"),
                _ => format!("{index} is missing"),
            };
            return Err(Defect::Malformed.because(format!("{} {flaw}", self.noun)));
        }
        Ok(self.items.into_iter().map(|item| item.1).collect())
    }
}
