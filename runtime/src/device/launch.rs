//! Turns one communicator's part of a group into kernel launches, nearly always one.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use rcx_algorithms::{Algorithm, Collective, Layout, Plan, Schedule};
use rcx_kernels::gpu::{self, StreamRef};

use super::batches::{self, Footprint, Item};
use super::messages::Messages;
use super::open::Opened;
use super::order::Order;
use super::program::{Program, Role};
use super::resources::Resources;
use super::store::Stored;
use super::work;
use crate::comm::Scheduled;
use crate::os::lock;
use crate::progress::Recorder;
use crate::{CollectiveCall, Error, Operation, Result, Stream, log};

/// An algorithm, its collective and root, and whether it is a custom plan run in place.
type Purpose = (Algorithm, Collective, u32, bool);

pub(super) struct Launcher {
    pub opened: Opened,
    rank: u32,
    layout: Layout,
    order: Order,
    /// The number indexes `stored`.
    programs: HashMap<Purpose, Option<(Program, usize)>>,
    stored: Vec<Stored>,
}

impl Launcher {
    pub fn new(opened: Opened, rank: u32, layout: Layout) -> gpu::Result<Self> {
        let order = Order::new(opened.resources.arena.gpu())?;
        Ok(Self { opened, rank, layout, order, programs: HashMap::new(), stored: Vec::new() })
    }

    /// # Safety
    /// The calls are validated, and their buffers and streams stay valid until they have run.
    pub unsafe fn launch(&mut self, calls: &[Scheduled], recorder: &Recorder) -> Result<()> {
        let gpu = self.opened.resources.arena.gpu();
        let _entered = gpu.enter()?;
        let (mut items, mut messages) = (Vec::new(), Messages::new(self.rank));
        let mut streams: Vec<Stream> = Vec::new();
        for scheduled in calls {
            let Scheduled { call, signature, .. } = scheduled;
            match &call.operation {
                Operation::Collective(details) if call.count > 0 => {
                    items.push(self.item(scheduled, details)?)
                }
                Operation::Collective(_) => continue,
                Operation::AllToAllV(pieces) => {
                    let mut own = Messages::new(self.rank);
                    own.add_all_to_all(call, pieces, *signature);
                    let runs = own.ordered(self.opened.geometry.ranks)?;
                    let footprint = Footprint::of_messages(&runs);
                    items.push(Item {
                        work: work::greeting(call, *signature),
                        runs,
                        stored: None,
                        footprint,
                    });
                }
                Operation::Send { peer } => {
                    messages.add(*peer, true, call.input, call.block_bytes(), *signature)
                }
                Operation::Receive { peer } => {
                    messages.add(*peer, false, call.output, call.block_bytes(), *signature)
                }
            }
            if !streams.contains(&call.stream) {
                streams.push(call.stream);
            }
        }
        let runs = messages.ordered(self.opened.geometry.ranks)?;

        // SAFETY: the caller vouches for the streams.
        let streams: Vec<_> =
            streams.iter().map(|it| unsafe { StreamRef::from_raw(gpu, it.0) }).collect();
        let Some((&stream, others)) = streams.split_first() else { return Ok(()) };
        let capture = stream.capture()?;
        for other in others {
            if other.capture()? != capture {
                return Err(Error::usage(
                    "a group's streams must all be in the same graph capture, or in none",
                ));
            }
        }
        let _launching = Resources::hold_off_freeing();
        let Self { opened, order, stored, .. } = self;
        let enqueue = || {
            for index in items.iter().filter_map(|item| item.stored) {
                // SAFETY: the store is freed only after the event that follows this.
                unsafe { stored[index].upload(stream, capture.is_some()) }?;
            }
            // SAFETY: the items were made for this arena, and the caller vouches for the buffers.
            unsafe { batches::enqueue(opened, &items, &runs, stream) }
        };
        order.around(&opened.resources.last_launch, (stream, capture), others, enqueue)?;
        if let Some(stream) = stream.identity().filter(|_| capture.is_none()) {
            items.iter().for_each(|item| recorder.enqueued(item.work.signature[0], stream));
        }
        Ok(())
    }

    fn item(&mut self, scheduled: &Scheduled, details: &CollectiveCall) -> Result<Item> {
        let Scheduled { call, signature, algorithm } = scheduled;
        let (geometry, collective) = (self.opened.geometry, details.collective);
        let mut work = work::describe(call, details, *signature, geometry.ranks);
        let footprint = work::footprint(&work, collective, geometry.ranks);
        let two_shots = match algorithm {
            Some(Algorithm::OneShot) | None => false,
            Some(Algorithm::TwoShot) => true,
            Some(planned) => {
                let in_place = call.is_in_place(self.rank, geometry.ranks);
                if let Some((program, stored)) = self.program(planned, details, in_place)? {
                    program.shape_work(&mut work, in_place, &geometry);
                    // A custom plan may reach past the buffers that its count describes.
                    let is_alone = program.runs_alone() || custom_schedule(planned).is_some();
                    let footprint = if is_alone { Footprint::EVERYTHING } else { footprint };
                    let stored = *stored;
                    work.program = self.stored[stored].address;
                    return Ok(Item { work, runs: Vec::new(), stored: Some(stored), footprint });
                }
                matches!(collective, Collective::AllReduce | Collective::Reduce)
            }
        };
        let is_root = self.rank == details.root;
        if two_shots {
            work::shape_two_shot(&mut work, collective.has_output(is_root), &geometry);
        } else {
            work::shape_one_shot(&mut work, collective, is_root, &geometry);
        }
        Ok(Item { work, runs: Vec::new(), stored: None, footprint })
    }

    /// `None`, on all ranks alike, where the plan is too large and a direct path must stand in.
    fn program(
        &mut self,
        algorithm: &Algorithm,
        details: &CollectiveCall,
        in_place: bool,
    ) -> Result<Option<&(Program, usize)>> {
        let &CollectiveCall { collective, root, .. } = details;
        let (geometry, rank, custom) =
            (&self.opened.geometry, self.rank, custom_schedule(algorithm));
        let custom_in_place = custom.is_some() && in_place;
        let place =
            match self.programs.entry((algorithm.clone(), collective, root, custom_in_place)) {
                Entry::Occupied(known) => return Ok(known.into_mut().as_ref()),
                Entry::Vacant(place) => place,
            };
        let plans: Vec<Plan> =
            (0..geometry.ranks).filter_map(|it| algorithm.plan(&self.layout, it)).collect();
        let role = Role { collective, rank, is_root: rank == root, custom, custom_in_place };
        let program = match Program::new(&plans, role, geometry) {
            Ok(program) => {
                self.stored.push(lock(&self.opened.resources.store).add(&program.image)?);
                Some((program, self.stored.len() - 1))
            }
            Err(size) => {
                let problem = format!("{algorithm} is too large for a GPU: {size}");
                if custom.is_some() || !geometry.has_direct_paths() {
                    return Err(Error::usage(format!("{problem}; use a smaller algorithm")));
                }
                if rank == 0 {
                    log::warn(format_args!("{problem}; a direct path runs instead"));
                }
                None
            }
        };
        Ok(place.insert(program).as_ref())
    }
}

fn custom_schedule(algorithm: &Algorithm) -> Option<&Schedule> {
    let Algorithm::File(file) = algorithm else { return None };
    file.is_custom().then(|| file.schedule())
}
