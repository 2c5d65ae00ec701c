//! The proof cache, a file in which the launcher tells its ranks that it has proven their files.
//!
//! Each line has a checksum of rcx's version, the file's contents and the proof's results, so a
//! line that is stale, damaged or edited is merely unused. The checksum does not authenticate:
//! anyone can compute it. So the file is read only from the launcher's own copy of a directory.

use std::collections::HashMap;

use sha2::{Digest, Sha256};

use crate::file::ProofResult;
use crate::{FileAlgorithm, limits};

pub const FILE_NAME: &str = "rcx-proofs";
const HEADING: &str = concat!("rcx-proofs ", env!("CARGO_PKG_VERSION"));

pub struct ProofCache(HashMap<String, ProofResult>);

impl ProofCache {
    pub fn parse(text: &str) -> Self {
        let mut lines = text.lines();
        let is_current = lines.next() == Some(HEADING);
        Self(lines.filter(|_| is_current).filter_map(parse_line).collect())
    }

    pub fn of(&self, digest: [u8; 32]) -> Option<ProofResult> {
        self.0.get(&hex::encode(digest)).copied()
    }
}

fn parse_line(line: &str) -> Option<(String, ProofResult)> {
    let (claim, _) = line.rsplit_once(' ').filter(|(claim, sum)| checksum(claim) == *sum)?;
    let [digest, root, depth, in_place, same_order] =
        claim.split(' ').collect::<Vec<_>>().try_into().ok()?;
    let depth = depth.parse().ok().filter(|it| (1..=limits::DEPTH as u32).contains(it))?;
    let proof_result = ProofResult {
        root: root.parse().ok()?,
        depth,
        in_place: in_place.parse().ok()?,
        same_order: same_order.parse().ok()?,
    };
    Some((digest.to_owned(), proof_result))
}

pub fn write(files: &[FileAlgorithm]) -> String {
    let lines = files.iter().map(|file| {
        let ProofResult { root, depth, in_place, same_order } = file.proof_result();
        let digest = hex::encode(file.digest());
        let claim = format!("{digest} {root} {depth} {in_place} {same_order}");
        format!("{claim} {}\n", checksum(&claim))
    });
    format!("{HEADING}\n{}", lines.collect::<String>())
}

fn checksum(claim: &str) -> String {
    hex::encode(Sha256::new_with_prefix(HEADING).chain_update(claim).finalize())
}
