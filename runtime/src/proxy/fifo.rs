//! The memory of the FIFOs between a kernel and the proxy.
//!
//! Each CTA's FIFO has its credit, its headers and its slots. The bytes just before a slot take the
//! signature while it travels, so that a message is one range. A sender with the LL protocol has a
//! second set of slots, for LL packets: 4 bytes of data and a 4-byte flag each.
//!
//! All of that is pinned memory, except that GPUDirect puts the slots in device memory. If either
//! rank may do so, a collective's signature and data travel as two requests. A direct lane carries no
//! signatures.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use rcx_kernels::gpu::abi::{DevConn, SlotHeader, VECTOR};

use crate::Result;
use crate::base::os::SharedMemory;
use crate::transport::{GPU_OFFSET, GpuMemory, NetComm, NetMemory};
use crate::types::channel::{Lane, NetFifoShape};

const LINE: usize = 128;
const SIGNATURE_BYTES: usize = 24;
/// Once in this many messages, all flags of a slot are renewed, so that none is taken for new after
/// the numbers have wrapped.
const RENEWAL_PERIOD: u64 = 1 << 30;

/// Where one end has its slots. Either both ends have `Pinned`, or neither has.
#[derive(Clone)]
pub(crate) enum Slots {
    Pinned,
    /// Pinned too, but the signature travels apart from the data.
    PinnedApart,
    /// It has [`NetFifoShape::gpu_bytes`] from this offset on.
    OnGpu(Arc<GpuMemory>, usize),
}

/// One direction of one rank's FIFOs to a peer.
#[derive(Clone)]
pub(crate) struct ProxyFifos {
    pub(crate) memory: Arc<NetMemory>,
    pub(super) shape: NetFifoShape,
    slots: Slots,
    has_packets: bool,
    /// The bytes from one CTA's FIFO to the next.
    stride: usize,
}

impl NetFifoShape {
    fn first_slot(&self) -> usize {
        LINE + (self.depth as usize * size_of::<SlotHeader>()).next_multiple_of(LINE) + LINE
    }

    fn slot_stride(&self) -> usize {
        (self.slot_bytes as usize).next_multiple_of(LINE) + LINE
    }

    /// The kernel steps through slots and headers by one stride. So device memory has all CTAs'
    /// first slots, then all their second ones, and the pinned memory is only one slot for each CTA.
    fn stride_on_gpu(&self) -> usize {
        (self.slot_bytes as usize)
            .next_multiple_of(LINE)
            .max(self.first_slot() + self.depth as usize * LINE)
    }

    pub(crate) fn gpu_bytes(&self) -> usize {
        (self.depth * self.ctas) as usize * self.stride_on_gpu()
    }

    fn first_packet_slot(&self) -> usize {
        self.first_slot() + self.depth as usize * self.slot_stride()
    }

    fn packet_slot_bytes(&self) -> usize {
        2 * (self.slot_bytes as usize).next_multiple_of(LINE)
    }
}

impl ProxyFifos {
    pub(crate) fn new(shape: NetFifoShape, is_send: bool, slots: Slots) -> Result<Self> {
        let has_packets = shape.is_ll && is_send;
        let packet_slots = if has_packets { shape.depth as usize } else { 0 };
        let stride = match slots {
            Slots::OnGpu(..) => shape.stride_on_gpu(),
            _ => shape.first_packet_slot() + packet_slots * shape.packet_slot_bytes(),
        };
        let (mapping, file) = SharedMemory::create(c"rcx-proxy", shape.ctas as usize * stride)?;
        let memory = Arc::new(NetMemory { mapping: Arc::new(mapping), file: Some(file) });
        Ok(Self { memory, shape, slots, has_packets, stride })
    }

    pub(super) fn register_with(&self, comm: &mut dyn NetComm) -> io::Result<()> {
        comm.register(&self.memory)?;
        let Slots::OnGpu(memory, _) = &self.slots else { return Ok(()) };
        comm.register_gpu(memory).map_err(|cause| {
            io::Error::other(format!("{cause}; NCCL_NET_GDR_LEVEL=LOC turns GPUDirect off"))
        })
    }

    /// Whether a message is two requests: its signature, and then its data.
    pub(super) fn is_in_two_parts(&self) -> bool {
        !matches!(self.slots, Slots::Pinned) && self.signature_bytes() > 0
    }

    pub(super) fn signature_bytes(&self) -> usize {
        if self.shape.lane == Lane::Direct { 0 } else { SIGNATURE_BYTES }
    }

    /// Fills in the memory of a connection, given where the GPU finds its start.
    pub(crate) fn describe(&self, start: u64, conn: DevConn) -> DevConn {
        let shape = &self.shape;
        let (slots, slot_bytes) = match &self.slots {
            Slots::OnGpu(memory, offset) => {
                (memory.address() + *offset as u64, shape.ctas as usize * self.stride)
            }
            _ if self.has_packets => {
                (start + shape.first_packet_slot() as u64, shape.packet_slot_bytes())
            }
            _ => (start + shape.first_slot() as u64, shape.slot_stride()),
        };
        DevConn {
            released: start,
            headers: start + LINE as u64,
            slots,
            stride: self.stride as u32,
            slot_bytes: slot_bytes as u32,
            is_ll: self.has_packets,
            depth: self.shape.depth,
            is_proxied: true,
            ..conn
        }
    }

    pub(super) fn released(&self, cta: u32) -> &AtomicU64 {
        // SAFETY: the word is inside the mapping and aligned, and any bytes are a valid atomic.
        unsafe { &*self.memory.mapping.at(cta as usize * self.stride) }
    }

    /// Of an eager lane: the bytes that adapters have moved from or into the program's buffers.
    pub(super) fn zero_copy_bytes(&self) -> &AtomicU64 {
        // SAFETY: the word follows the first credit in its line, and any bytes are a valid atomic.
        unsafe { &*self.memory.mapping.at(size_of::<u64>()) }
    }

    /// Clears and returns the announcement in an eager lane's header, which the kernel is done with.
    pub(super) fn take_announcement(&self, number: u64) -> Option<u64> {
        let word = &self.header(0, number).announcement;
        Some(word.load(Relaxed)).filter(|&it| it != 0).inspect(|_| word.store(0, Relaxed))
    }

    pub(super) fn header(&self, cta: u32, number: u64) -> &SlotHeader {
        let offset = LINE + self.slot_of(number) * size_of::<SlotHeader>();
        // SAFETY: the header is inside the mapping and aligned, and all of it that the kernel or
        // the proxy changes is atomic.
        unsafe { &*self.memory.mapping.at(cta as usize * self.stride + offset) }
    }

    /// Returns where a message's signature ends. A pinned slot starts there.
    fn after_signature(&self, cta: u32, number: u64) -> usize {
        let step = if let Slots::OnGpu(..) = self.slots { LINE } else { self.shape.slot_stride() };
        cta as usize * self.stride + self.shape.first_slot() + self.slot_of(number) * step
    }

    /// Posts a message's signature and the first `bytes` of its slot.
    ///
    /// # Safety
    /// Until the requests end, nothing else writes the slot, or reads it if they are receives.
    pub(super) unsafe fn post(&self, comm: &mut dyn NetComm, cta: u32, number: u64, bytes: u32) {
        let (slot, bytes) = (self.after_signature(cta, number), bytes.min(self.shape.slot_bytes));
        let data = |start: usize| -> Range<usize> { start..start + bytes as usize };
        let (first, second) = match self.slots {
            Slots::Pinned => (data(slot).end, None),
            Slots::PinnedApart => (slot, Some(data(slot))),
            Slots::OnGpu(_, offset) => {
                let index = self.slot_of(number) * self.shape.ctas as usize + cta as usize;
                (slot, Some(data(GPU_OFFSET + offset + index * self.stride)))
            }
        };
        let first = (self.signature_bytes() > 0).then(|| slot - SIGNATURE_BYTES..first);
        for range in first.into_iter().chain(second) {
            // SAFETY: the caller has the slot to itself, and the signature's bytes go with it.
            unsafe { comm.post(range) };
        }
    }

    /// Where a message's signature lies while it travels, as the halves of its words.
    pub(super) fn signature(&self, cta: u32, number: u64) -> *mut [u32; 6] {
        self.memory.mapping.at(self.after_signature(cta, number) - SIGNATURE_BYTES)
    }

    /// Returns the size of a message that the kernel has finished, with its signature in place.
    ///
    /// # Safety
    /// No request of the transport has the message's slot, and the message is not released yet.
    pub(super) unsafe fn take_message(&self, cta: u32, number: u64) -> Option<u32> {
        let header = self.header(cta, number);
        let word = header.bytes.load(Acquire);
        if !has_flag(word, number) {
            return None;
        }
        let bytes = (word as u32).min(self.shape.slot_bytes);
        let signature = header.signature.each_ref().map(|it| it.load(Relaxed));
        if self.has_packets {
            let halves = bytes as usize / size_of::<u32>();
            // SAFETY: the range is inside the data slot. With LL the kernel writes only the packet
            // slots, and no request has this one.
            let data = unsafe {
                let start = self.memory.mapping.at(self.after_signature(cta, number));
                std::slice::from_raw_parts_mut(start, halves)
            };
            let is_signed = signature.iter().all(|&it| has_flag(it, number));
            if !is_signed || !self.unpack(cta, number, data) {
                return None;
            }
        }
        // SAFETY: the kernel never touches these bytes, and no request has them.
        unsafe { self.signature(cta, number).write(signature.map(|it| it as u32)) };
        Some(bytes)
    }

    /// Copies the data out of a slot's LL packets, and returns whether all have arrived. A vector's
    /// two halves lie half a slot apart.
    fn unpack(&self, cta: u32, number: u64, data: &mut [u32]) -> bool {
        let bytes = self.shape.packet_slot_bytes();
        let start = cta as usize * self.stride
            + self.shape.first_packet_slot()
            + self.slot_of(number) * bytes;
        // SAFETY: the slot is inside the mapping and aligned, and any bytes are valid atomics.
        let words: &[AtomicU64] =
            unsafe { std::slice::from_raw_parts(self.memory.mapping.at(start), bytes / 8) };
        let (low, high) = words.split_at(words.len() / 2);
        let vectors = data.as_chunks_mut::<{ VECTOR as usize / 4 }>().0.iter_mut();
        for ((vector, low), high) in vectors.zip(low.chunks_exact(2)).zip(high.chunks_exact(2)) {
            let packets = [&low[0], &low[1], &high[0], &high[1]].map(|it| it.load(Relaxed));
            if !packets.iter().all(|&it| has_flag(it, number)) {
                return false;
            }
            *vector = packets.map(|it| it as u32);
        }
        if number % RENEWAL_PERIOD < self.shape.depth.into() {
            words.iter().for_each(|it| it.store(number << 32, Relaxed));
        }
        true
    }

    fn slot_of(&self, number: u64) -> usize {
        (number % u64::from(self.shape.depth)) as usize
    }
}

fn has_flag(word: u64, number: u64) -> bool {
    (word >> 32) as u32 == number as u32
}
