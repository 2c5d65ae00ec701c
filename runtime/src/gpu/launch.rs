//! Turns one communicator's part of a group into kernel launches, nearly always one.

use std::sync::atomic::Ordering;

use rcx_algorithms::{Algorithm, Collective, NodeMap};
use rcx_kernels::gpu::layout::Message;
use rcx_kernels::gpu::{self, StreamRef};

use super::batches::{self, Footprint, Item};
use super::ferry::Ferry;
use super::open::Opened;
use super::order::Order;
use super::programs::Programs;
use super::resources::Resources;
use super::{messages, work, zero_copy};
use crate::base::os::lock;
use crate::comm::Scheduled;
use crate::recorder::Recorder;
use crate::{CollectiveCall, Error, Operation, Pieces, Result, Stream};

pub(super) struct Launcher {
    pub ferry: Option<Ferry>,
    pub opened: Opened,
    order: Order,
    programs: Programs,
}

impl Launcher {
    pub fn new(opened: Opened, ferry: Option<Ferry>, layout: NodeMap) -> gpu::Result<Self> {
        Ok(Self {
            order: Order::new(opened.gpu())?,
            programs: Programs::new(layout),
            opened,
            ferry,
        })
    }

    /// # Safety
    /// The calls are validated, and their buffers and streams stay valid until they have run.
    pub unsafe fn launch(&mut self, calls: &[Scheduled], recorder: &Recorder) -> Result<()> {
        let gpu = self.opened.gpu();
        let _entered = gpu.enter()?;
        let mut streams: Vec<Stream> = Vec::new();
        for Scheduled { call, .. } in calls.iter().filter(|it| !it.is_empty()) {
            if !streams.contains(&call.stream) {
                streams.push(call.stream);
            }
        }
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
        if capture.is_some() && !self.opened.neighbours.is_empty() {
            self.opened.resources.may_replay_with_neighbours.store(true, Ordering::Relaxed);
        }
        self.opened.resources.follow_listings();
        let items = match &mut self.ferry {
            Some(ferry) => ferry.items(&self.opened, calls, capture.is_some())?,
            None => self.items(calls, capture.is_some())?,
        };

        let _launching = Resources::hold_off_freeing();
        let Self { opened, order, programs, .. } = self;
        let enqueue = || {
            for item in &items {
                if let Item::Work { stored: Some(index), .. } = item {
                    // SAFETY: the store is freed only after the launch that follows this.
                    unsafe { programs.stored[*index].upload(stream, capture.is_some()) }?;
                }
            }
            // SAFETY: the items were made for this arena, and the caller vouches for the buffers.
            unsafe { batches::enqueue(opened, &items, stream) }
        };
        order.around(&opened.resources, (stream, capture), others, enqueue)?;
        if let Some(stream) = stream.identity().filter(|_| capture.is_none()) {
            let collectives =
                calls.iter().filter(|it| !it.is_empty() && !it.signature.is_message());
            collectives.for_each(|it| recorder.enqueued(it.signature.number(), stream));
        }
        Ok(())
    }

    /// The collectives in order, and the sends and receives beside the last of them.
    fn items(&mut self, calls: &[Scheduled], is_captured: bool) -> Result<Vec<Item>> {
        let (mut items, mut beside) = (Vec::new(), Vec::new());
        for scheduled in calls.iter().filter(|it| !it.is_empty()) {
            let Scheduled { call, signature, .. } = scheduled;
            match &call.operation {
                Operation::Collective(details) => {
                    let mut item = self.collective(scheduled, details)?;
                    // By the time of a replay, the same addresses may be other memory.
                    if let (Item::Work { work, footprint, .. }, false) = (&mut item, is_captured) {
                        zero_copy::offer(&self.opened, work, details, footprint);
                    }
                    items.push(item);
                }
                Operation::AllToAllV(pieces) => {
                    let (saving, mut list, footprint) = uneven(&self.opened, scheduled, pieces)?;
                    messages::pair_own(&mut list, self.opened.rank)?;
                    let work = work::greeting(call, *signature);
                    items.extend(saving);
                    items.extend([
                        Item::Work { work, stored: None, footprint },
                        Item::Messages(list),
                    ]);
                }
                _ => beside.extend(messages::of_call(call, *signature)),
            }
        }
        messages::pair_own(&mut beside, self.opened.rank)?;
        match items.last_mut() {
            Some(Item::Messages(pieces)) => pieces.append(&mut beside),
            _ if beside.is_empty() => {}
            _ => items.push(Item::Messages(beside)),
        }
        Ok(items)
    }

    fn collective(&mut self, scheduled: &Scheduled, details: &CollectiveCall) -> Result<Item> {
        let Scheduled { call, signature, algorithm } = scheduled;
        let (&Opened { geometry, rank, .. }, collective) = (&self.opened, details.collective);
        let mut work = work::describe(call, details, *signature, geometry.ranks);
        let footprint = work::footprint(&work, collective, geometry.ranks);
        let two_shots = match algorithm {
            Some(Algorithm::OneShot) | None => false,
            Some(Algorithm::TwoShot) => true,
            Some(planned) => {
                let in_place = call.is_in_place(rank, geometry.ranks);
                if let Some((program, stored)) =
                    self.programs.find(&self.opened, planned, details, in_place)?
                {
                    program.shape_work(&mut work, in_place, &geometry);
                    let footprint =
                        if program.runs_alone() { Footprint::EVERYTHING } else { footprint };
                    let stored = *stored;
                    work.program = self.programs.stored[stored].address;
                    return Ok(Item::Work { work, stored: Some(stored), footprint });
                }
                matches!(collective, Collective::AllReduce | Collective::Reduce)
            }
        };
        let is_root = rank == details.root;
        if two_shots {
            work::shape_two_shot(&mut work, collective.has_output(is_root), &geometry);
        } else {
            work::shape_one_shot(&mut work, collective, is_root, &geometry);
        }
        Ok(Item::Work { work, stored: None, footprint })
    }
}

/// The messages of an `AllToAllV`. In place, a piece could arrive before the one at its address
/// has left, so they are sent from a copy, which the item makes.
pub(super) fn uneven(
    opened: &Opened,
    scheduled: &Scheduled,
    pieces: &[Pieces],
) -> Result<(Option<Item>, Vec<Message>, Footprint)> {
    let mut list = messages::of_pieces(scheduled.call, pieces, scheduled.signature);
    let from = messages::extent(&list, true);
    let footprint =
        Footprint { reads: [from.clone(), 0..0, 0..0], writes: messages::extent(&list, false) };
    if !footprint.overwrites_input() {
        return Ok((None, list, footprint));
    }
    let to =
        lock(&opened.resources.saved_input).room(opened.gpu(), (from.end - from.start) as usize)?;
    for send in list.iter_mut().filter(|it| it.is_send == 1 && it.bytes > 0) {
        send.data = send.data - from.start + to;
    }
    Ok((Some(Item::Copy { from, to }), list, footprint))
}
