//! Loads an MSCCL file: parses it, lowers it to plans and verifies them. The selector and the
//! executors see only the result, so they never get an unproven file.

use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use sha2::{Digest, Sha256};

use crate::cost::Traffic;
use crate::error::{Defect, Fault};
use crate::generate::CostSummary;
use crate::msccl::Document;
use crate::pipeline::Dataflow;
use crate::schedule::steps;
use crate::verify::{check_structure, timeline, verify};
use crate::{Error, Header, NodeMap, Plan, Request, Schedule, Shape, text};

/// The budget for trying other roots than the likeliest, in units of [`Schedule::weight`].
const ROOT_SEARCH_WEIGHT: usize = 1 << 21;

/// A proven MSCCL file. It is cheap to clone, and two are equal if their names and contents are.
#[derive(Clone)]
pub struct FileAlgorithm(Arc<Proven>);

struct Proven {
    source: Arc<Source>,
    header: Header,
    schedule: Schedule,
    same_order: bool,
    warnings: Vec<String>,
    /// Only GPUs need it.
    dataflow: OnceLock<Dataflow>,
}

/// A file's bytes, and where they came from.
pub(crate) struct Source {
    pub path: String,
    pub name: String,
    pub contents: Cow<'static, [u8]>,
    pub digest: [u8; 32],
}

impl Source {
    pub fn new(path: String, name: String, contents: Cow<'static, [u8]>) -> Arc<Self> {
        Arc::new(Self { digest: Sha256::digest(&contents).into(), path, name, contents })
    }
}

/// The results of a file's proof, with which another process can skip the proof.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ProofResult {
    pub root: u32,
    pub depth: u32,
    pub in_place: bool,
    /// All ranks sum each chunk in the same order.
    pub same_order: bool,
}

impl FileAlgorithm {
    /// Reads and proves a file of any kind, `custom` included.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let contents = text::read_file(path).map_err(|fault| fault.in_file(path.display()))?;
        Self::from_bytes(&path.display().to_string(), contents)
    }

    pub fn from_bytes(path: &str, contents: Vec<u8>) -> Result<Self, Error> {
        let name = path.rsplit('/').next().unwrap_or(path).to_owned();
        Self::new(Source::new(path.to_owned(), name, contents.into()), None)
    }

    pub(crate) fn new(source: Arc<Source>, known: Option<ProofResult>) -> Result<Self, Error> {
        let mut warnings = Vec::new();
        let mut read = || {
            let document = Document::parse(&text::unpack(&source.contents)?)?;
            let (mut schedule, proof_result) = match known {
                Some(proof_result) => {
                    let schedule =
                        document.lower(proof_result.root.min(document.header.ranks - 1))?;
                    check_structure(&schedule)?;
                    (schedule, proof_result)
                }
                None => prove(&document, &mut warnings)?,
            };
            for plan in &mut schedule.plans {
                plan.shape.depth = proof_result.depth;
                plan.shape.in_place &= proof_result.in_place;
            }
            Ok((document.header, schedule, proof_result.same_order))
        };
        let (header, schedule, same_order) =
            read().map_err(|fault: Fault| fault.in_file(&source.path))?;
        let warnings = warnings.iter().map(|it| format!("{}: {it}", source.path)).collect();
        let dataflow = OnceLock::new();
        Ok(Self(Arc::new(Proven { source, header, schedule, same_order, warnings, dataflow })))
    }

    /// Returns the file's name, without its directory.
    pub fn name(&self) -> &str {
        &self.0.source.name
    }

    /// Returns the bytes as they were read, which may be compressed.
    pub fn contents(&self) -> &[u8] {
        &self.0.source.contents
    }

    /// Returns the SHA-256 of the contents, which ranks compare at init.
    pub fn digest(&self) -> [u8; 32] {
        self.0.source.digest
    }

    /// Returns enough of the digest to tell files apart in a call's signature.
    pub fn fingerprint(&self) -> u64 {
        u64::from_le_bytes(*self.digest().first_chunk().expect("a digest has 32 bytes"))
    }

    /// Returns whether the file computes no collective, so that its steps alone say what the
    /// buffers hold.
    pub fn is_custom(&self) -> bool {
        self.header().collective.is_none()
    }

    pub fn header(&self) -> &Header {
        &self.0.header
    }

    pub fn schedule(&self) -> &Schedule {
        &self.0.schedule
    }

    pub fn shape(&self) -> Shape {
        self.schedule().shape()
    }

    pub fn plan(&self, rank: u32) -> &Plan {
        &self.schedule().plans[rank as usize]
    }

    pub(crate) fn dataflow(&self) -> &Dataflow {
        self.0.dataflow.get_or_init(|| Dataflow::new(self.schedule()))
    }

    /// Returns whether this is a custom file that claims both placements, but moves other values in
    /// place than out of place. Ranks that differ in placement could then not agree on a pipeline.
    pub fn depends_on_placement(&self) -> bool {
        self.dataflow().depends_on_placement
    }

    /// Returns the proof's warnings, each starting with the file's path. There are none if another
    /// process did the proof.
    pub fn warnings(&self) -> &[String] {
        &self.0.warnings
    }

    /// Returns whether the file computes this call, at whatever size, and the count divides into
    /// chunks.
    pub fn fits(&self, request: &Request) -> bool {
        let schedule = self.schedule();
        schedule.collective == Some(request.collective)
            && (!request.collective.has_root() || request.root == schedule.root)
            && request.count > 0
            && request.count.is_multiple_of(self.shape().chunks_per_block as usize)
    }

    /// Returns whether selection may choose the file by itself: it fits, and gives all ranks the
    /// same bits.
    pub(crate) fn is_selectable(&self, request: &Request) -> bool {
        self.fits(request) && (self.0.same_order || !request.is_float)
    }

    /// Returns the file's own size range, as sizes of the larger buffer.
    pub fn bytes(&self) -> RangeInclusive<u64> {
        let header = self.header();
        let blocks = header.collective.map_or(1, |it| it.blocks(header.ranks));
        let scale = u64::from(blocks * self.shape().chunks_per_block / header.chunks_per_loop);
        header.bytes.start().saturating_mul(scale)..=header.bytes.end().saturating_mul(scale)
    }

    pub(crate) fn proof_result(&self) -> ProofResult {
        let shape = self.shape();
        ProofResult {
            root: self.schedule().root,
            depth: shape.depth,
            in_place: shape.in_place,
            same_order: self.0.same_order,
        }
    }

    /// Summarises the schedule for the cost model. It assumes that the longest path crosses hosts
    /// as often as an average message does.
    pub(crate) fn summary(&self, nodes: &NodeMap) -> CostSummary {
        let (schedule, shape) = (self.schedule(), self.shape());
        let mut local = vec![(0, 0); schedule.plans.len()];
        let mut remote = vec![(0, 0); nodes.hosts().len()];
        let mut rails = vec![std::collections::HashSet::new(); nodes.hosts().len()];
        for (rank, plan) in (0..).zip(&schedule.plans) {
            for step in steps(&plan.sequences) {
                let Some(to) = step.action.sends_to() else { continue };
                let host = nodes.host_of(rank);
                let is_local = nodes.host_of(to.peer) == host;
                rails[host].extend((!is_local).then_some(rank));
                let sent = if is_local { &mut local[rank as usize] } else { &mut remote[host] };
                *sent = (sent.0 + 1, sent.1 + step.chunks);
            }
        }
        let messages = |senders: &[(u32, u32)]| senders.iter().map(|it| it.0).sum::<u32>();
        let all = (messages(&local) + messages(&remote)).max(1);
        let hops = timeline(schedule).iter().flatten().map(|it| it.hops).max().unwrap_or(0);
        let traffic = |senders: &[(u32, u32)]| {
            let (most, chunks) = senders.iter().copied().max_by_key(|it| it.1).unwrap_or_default();
            let hops = (u64::from(hops) * u64::from(messages(senders))).div_ceil(all.into());
            Traffic::new(hops as u32, most, f64::from(chunks) / f64::from(shape.chunks_per_block))
        };
        CostSummary {
            chunks_per_block: shape.chunks_per_block,
            scratch_chunks: shape.scratch_chunks,
            widest_message: shape.widest_message,
            depth: shape.depth,
            most_incoming: shape.most_incoming,
            most_channels: shape.most_channels,
            most_messages: shape.most_messages,
            rails: rails.into_iter().map(|it| it.len() as u32).max().unwrap_or(0).max(1),
            overlaps: shape.most_sequences > 1,
            local: traffic(&local),
            remote: traffic(&remote),
        }
    }
}

fn prove(
    document: &Document,
    warnings: &mut Vec<String>,
) -> Result<(Schedule, ProofResult), Fault> {
    let attempt = |root: u32| {
        let schedule = document.lower(root)?;
        verify(&schedule).map(|proof| (schedule, proof))
    };
    let roots = document.possible_roots();
    let (schedule, proof) = attempt(roots[0]).or_else(|fault| {
        if fault.kind != Defect::WrongResult || roots.len() == 1 {
            return Err(fault);
        }
        let affordable = ROOT_SEARCH_WEIGHT / document.lower(roots[0])?.weight();
        let found = roots[1..].iter().take(affordable).find_map(|&root| attempt(root).ok());
        let caveat =
            if affordable < roots.len() - 1 { " (too large to try every rank)" } else { "" };
        found.ok_or_else(|| fault.at(format_args!("taking rank {} as the root{caveat}", roots[0])))
    })?;
    if let Some((chunk, rank)) = proof.differing_order {
        warnings.push(format!(
            "ranks 0 and {rank} sum chunk {chunk} in different orders, which would give them \
             different floats, so it is chosen only for integers"
        ));
    }
    if document.header.bytes.is_empty() {
        let most = document.header.bytes.end();
        warnings.push(format!("minBytes is above maxBytes, which is {most}, so no size matches"));
    }
    let proof_result = ProofResult {
        root: schedule.root,
        depth: proof.depth,
        in_place: proof.placements_mix,
        same_order: proof.differing_order.is_none(),
    };
    Ok((schedule, proof_result))
}

impl PartialEq for FileAlgorithm {
    fn eq(&self, other: &Self) -> bool {
        self.0.source.digest == other.0.source.digest && self.name() == other.name()
    }
}

impl Eq for FileAlgorithm {}

impl Hash for FileAlgorithm {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(&self.0.source.digest[..8]);
    }
}

impl fmt::Display for FileAlgorithm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.source.path)
    }
}

impl fmt::Debug for FileAlgorithm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}
