//! Spreads a generator's single sequence over MSCCL thread blocks, each of which has one peer to
//! send to and one to receive from. The writer calls it.
//!
//! Steps keep their order only where they share a thread block or a chunk. Dropping the other waits
//! cannot cause a deadlock.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use crate::schedule::Addresses;
use crate::{Action, Buffer, Dependency, PeerChannel, Place, Sequence, Step};

/// `free_scratch` is the first scratch chunk that the steps leave unused.
pub fn spread(steps: &[Step], in_place: Addresses, free_scratch: u32) -> Vec<Sequence> {
    let owners = Owners::new(steps);
    let mut sequences = vec![Sequence::default(); owners.sequences.max(1) as usize];
    let mut hazards = Hazards::default();
    let mut sequence = 0;
    for &(mut step) in steps {
        // A local step goes to the same sequence as the step before it.
        sequence = owners.sequence_of(&step.action).unwrap_or(sequence);
        let own_steps = &mut sequences[sequence as usize].steps;
        let mut waits = hazards.before(&step, sequence, in_place);
        step.after = waits.pop();
        let wait = |after| Step { action: Action::Wait, chunks: 0, after: Some(after) };
        own_steps.extend(waits.into_iter().map(wait));
        hazards.record(&step, Dependency { sequence, step: own_steps.len() as u32 }, in_place);
        // MSCCL has no step that only forwards a message, so it is stored in scratch too.
        if let Action::Receive { operand: None, target: target @ None, .. } = &mut step.action {
            *target = Some(Place { buffer: Buffer::Scratch, chunk: free_scratch + sequence });
        }
        own_steps.push(step);
    }
    sequences
}

/// The sequence that owns each end of a connection.
#[derive(Default)]
struct Owners {
    incoming: HashMap<PeerChannel, u32>,
    outgoing: HashMap<PeerChannel, u32>,
    sequences: u32,
}

impl Owners {
    fn new(steps: &[Step]) -> Self {
        let mut owners = Self::default();
        let ends = steps.iter().map(|it| (it.action.receives_from(), it.action.sends_to()));
        // Generators relay from a peer to only one other peer, so these claims never conflict.
        for (from, to) in ends.clone().filter_map(|(from, to)| from.zip(to)) {
            owners.claim(from, to);
        }
        // Any other end shares a sequence with the opposite direction, if that is still free.
        for (from, to) in ends {
            let from = from.filter(|end| !owners.incoming.contains_key(end));
            let to = to.filter(|end| !owners.outgoing.contains_key(end));
            if let Some(end) = from.or(to) {
                owners.claim(end, end);
            }
        }
        owners
    }

    /// Starts a sequence for whichever of the two ends has none.
    fn claim(&mut self, from: PeerChannel, to: PeerChannel) {
        let fresh = self.sequences;
        let sequences = [
            *self.incoming.entry(from).or_insert(fresh),
            *self.outgoing.entry(to).or_insert(fresh),
        ];
        self.sequences += u32::from(sequences.contains(&fresh));
    }

    fn sequence_of(&self, action: &Action) -> Option<u32> {
        let receiving = action.receives_from().map(|end| self.incoming[&end]);
        receiving.or_else(|| action.sends_to().map(|end| self.outgoing[&end]))
    }
}

/// The last writer of each chunk, its readers since then, and what each sequence has already waited
/// for.
#[derive(Default)]
struct Hazards {
    writes: HashMap<usize, Dependency>,
    reads: HashMap<usize, Vec<Dependency>>,
    waited: HashMap<(u32, u32), u32>,
}

impl Hazards {
    /// Returns the steps of other sequences that `step` must wait for.
    fn before(&mut self, step: &Step, sequence: u32, addresses: Addresses) -> Vec<Dependency> {
        let (read, written) = touched(step, addresses);
        let writes = read.chain(written.clone()).filter_map(|chunk| self.writes.get(&chunk));
        let reads = written.filter_map(|chunk| self.reads.get(&chunk)).flatten();
        let mut latest = BTreeMap::new();
        for earlier in writes.chain(reads).filter(|it| it.sequence != sequence) {
            let step = latest.entry(earlier.sequence).or_insert(0);
            *step = earlier.step.max(*step);
        }
        latest
            .retain(|&other, step| self.waited.get(&(sequence, other)).is_none_or(|it| it < step));
        self.waited.extend(latest.iter().map(|(&other, &step)| ((sequence, other), step)));
        latest.into_iter().map(|(sequence, step)| Dependency { sequence, step }).collect()
    }

    fn record(&mut self, step: &Step, position: Dependency, addresses: Addresses) {
        let (read, written) = touched(step, addresses);
        for chunk in read {
            self.reads.entry(chunk).or_default().push(position);
        }
        for chunk in written {
            self.reads.remove(&chunk);
            self.writes.insert(chunk, position);
        }
    }
}

/// Returns the chunks that a step reads and those that it writes.
fn touched(step: &Step, addresses: Addresses) -> (Range<usize>, Range<usize>) {
    let chunks = |place: Option<Place>| {
        place.map_or(0..0, |it| addresses.of(it)..addresses.of(it.plus(step.chunks)))
    };
    (chunks(step.action.source()), chunks(step.action.target()))
}
