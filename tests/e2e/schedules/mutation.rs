//! Whatever the verifier accepts must be right when it is really run.
//!
//! Each walk starts at a generated file and keeps every random edit that is still accepted, so it
//! drifts far from what any generator writes.

use std::collections::HashSet;

use fastrand::Rng;
use rcx_algorithms::{
    Collective, Defect, Draft, FileAlgorithm, Generated, Generator, NodeMap, Protocol,
};

use super::ranks::Ranks;

const TYPES: [&str; 9] = ["s", "r", "rcs", "rrs", "rrc", "rrcs", "cpy", "re", "nop"];

#[test]
fn every_accepted_mutant_computes_its_collective() {
    walk_from_every_generator(1, 120);
}

#[test]
#[ignore = "a soak of some minutes"]
fn every_accepted_mutant_of_many_long_walks_computes_its_collective() {
    (2..12).for_each(|seed| walk_from_every_generator(seed, 1500));
}

fn walk_from_every_generator(seed: u64, edits: usize) {
    let mut random = Rng::with_seed(seed);
    let (mut accepted, mut defects) = (0, HashSet::new());
    for nodes in [NodeMap::uniform(2, 1), NodeMap::new(vec![0, 1, 0])] {
        let ranks = Ranks::new(nodes.ranks());
        for (generator, collective) in
            Generator::ALL.iter().flat_map(|&it| Collective::ALL.map(|of| (it, of)))
        {
            if !generator.serves(collective, &nodes) {
                continue;
            }
            let root = if collective.has_root() { random.u32(..nodes.ranks()) } else { 0 };
            let generated = Generated { generator, collective, root, protocol: Protocol::Simple };
            let mut text =
                Draft::new(&generated, &nodes).to_string().replace("s_chunks=\"0", "s_chunks=\"2");
            for _ in 0..edits {
                let mutant = mutate(&text, &mut random);
                match FileAlgorithm::from_bytes("mutant.xml", mutant.clone().into()) {
                    Ok(file) if mutant != text => {
                        let count = file.shape().chunks_per_block as usize * random.usize(1..9);
                        ranks.check(&file, count, &mut random);
                        (text, accepted) = (mutant, accepted + 1);
                    }
                    Ok(_) => {}
                    Err(error) => drop(defects.insert(error.kind)),
                }
            }
        }
    }
    assert!(accepted > 5 * edits, "only {accepted} mutants ran");
    let kinds = [Defect::Malformed, Defect::Deadlock, Defect::Race, Defect::WrongResult];
    assert!(kinds.iter().all(|kind| defects.contains(kind)), "the mutants had only {defects:?}");
}

/// One or two edits of a file that has a tag on each line.
fn mutate(text: &str, random: &mut Rng) -> String {
    let mut lines: Vec<String> = text.lines().map(str::to_owned).collect();
    for _ in 0..random.usize(1..=2) {
        let steps = (0..lines.len()).filter(|&at| lines[at].contains("<step"));
        let Some(at) = random.choice(steps.collect::<Vec<_>>()) else { break };
        let is_followed = lines[at + 1].contains("<step");
        match random.u8(..16) {
            0 => drop(lines.remove(at)),
            1 | 2 if is_followed => lines.swap(at, at + 1),
            3 | 4 => {
                let mut local = lines[at].clone();
                set(&mut local, "type", random.choice(["cpy", "re"]).unwrap());
                set_place(&mut local, "src", random);
                set_place(&mut local, "dst", random);
                lines.insert(at + random.usize(..2), local);
            }
            5 => set(
                &mut lines[0],
                random.choice(["inplace", "outofplace"]).unwrap(),
                random.u8(..2),
            ),
            6 => set(&mut lines[at], "type", random.choice(TYPES).unwrap()),
            7 => set(&mut lines[at], "cnt", random.u8(1..3)),
            8 | 9 => set_place(&mut lines[at], "src", random),
            10 | 11 => set_place(&mut lines[at], "dst", random),
            12 | 13 => set(&mut lines[at], "depid", -1),
            _ => {
                set(&mut lines[at], "depid", random.u8(..3));
                set(&mut lines[at], "deps", random.u8(..4));
            }
        }
    }
    let mut index = 0;
    for line in &mut lines {
        if line.contains("<step") {
            set(line, "s", index);
        }
        index = if line.contains("<step") { index + 1 } else { 0 };
    }
    lines.join("\n") + "\n"
}

fn set_place(step: &mut String, operand: &str, random: &mut Rng) {
    set(step, &format!("{operand}buf"), random.choice(["i", "o", "s"]).unwrap());
    set(step, &format!("{operand}off"), random.u8(..3));
}

fn set(tag: &mut String, attribute: &str, value: impl ToString) {
    let key = format!(" {attribute}=\"");
    let start = tag.find(&key).unwrap() + key.len();
    tag.replace_range(start..start + tag[start..].find('"').unwrap(), &value.to_string());
}
