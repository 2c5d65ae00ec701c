//! The pinned memory of the FIFOs between a kernel and the proxy.
//!
//! Each CTA's FIFO has its credit, its headers and its slots. The bytes just before a slot take the
//! signature while it travels, so that a message is one range. A sender with the LL protocol has a
//! second set of slots, for LL packets: 4 bytes of data and a 4-byte flag each.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use rcx_kernels::gpu::abi::{DevConn, SlotHeader, VECTOR};

use crate::Result;
use crate::base::os::SharedMemory;
use crate::transport::NetMemory;
use crate::types::channel::NetFifoShape;

const LINE: usize = 128;
pub(super) const SIGNATURE_BYTES: usize = 24;
/// Once in this many messages, all flags of a slot are renewed, so that none is taken for new after
/// the numbers have wrapped.
const RENEWAL_PERIOD: u64 = 1 << 30;

/// One direction of one rank's FIFOs to a peer.
#[derive(Clone)]
pub(crate) struct ProxyFifos {
    pub(crate) memory: Arc<NetMemory>,
    pub(super) shape: NetFifoShape,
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

    fn first_packet_slot(&self) -> usize {
        self.first_slot() + self.depth as usize * self.slot_stride()
    }

    fn packet_slot_bytes(&self) -> usize {
        2 * (self.slot_bytes as usize).next_multiple_of(LINE)
    }
}

impl ProxyFifos {
    pub(crate) fn new(shape: NetFifoShape, is_send: bool) -> Result<Self> {
        let has_packets = shape.is_ll && is_send;
        let packet_slots = if has_packets { shape.depth as usize } else { 0 };
        let stride = shape.first_packet_slot() + packet_slots * shape.packet_slot_bytes();
        let (mapping, file) = SharedMemory::create(c"rcx-proxy", shape.ctas as usize * stride)?;
        let memory = Arc::new(NetMemory { mapping: Arc::new(mapping), file: Some(file) });
        Ok(Self { memory, shape, has_packets, stride })
    }

    /// Fills in the memory of a connection, given where the GPU finds its start.
    pub(crate) fn describe(&self, start: u64, conn: DevConn) -> DevConn {
        let (slots, slot_bytes) = match self.has_packets {
            true => (self.shape.first_packet_slot(), self.shape.packet_slot_bytes()),
            false => (self.shape.first_slot(), self.shape.slot_stride()),
        };
        DevConn {
            released: start,
            headers: start + LINE as u64,
            slots: start + slots as u64,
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

    pub(super) fn header(&self, cta: u32, number: u64) -> &SlotHeader {
        let offset = LINE + self.slot_of(number) * size_of::<SlotHeader>();
        // SAFETY: the header is inside the mapping and aligned, and all of it that the kernel or
        // the proxy changes is atomic.
        unsafe { &*self.memory.mapping.at(cta as usize * self.stride + offset) }
    }

    /// The signature and the first `bytes` of a message's slot.
    pub(super) fn message(&self, cta: u32, number: u64, bytes: u32) -> Range<usize> {
        let shape = &self.shape;
        let slot = cta as usize * self.stride
            + shape.first_slot()
            + self.slot_of(number) * shape.slot_stride();
        slot - SIGNATURE_BYTES..slot + bytes.min(shape.slot_bytes) as usize
    }

    /// Where a message's signature lies while it travels, as the halves of its words.
    pub(super) fn signature(&self, cta: u32, number: u64) -> *mut [u32; 6] {
        self.memory.mapping.at(self.message(cta, number, 0).start)
    }

    /// Returns a message that the kernel has finished, with its signature in place.
    ///
    /// # Safety
    /// No request of the transport has the message's slot, and the message is not released yet.
    pub(super) unsafe fn take_message(&self, cta: u32, number: u64) -> Option<Range<usize>> {
        let header = self.header(cta, number);
        let word = header.bytes.load(Acquire);
        if !has_flag(word, number) {
            return None;
        }
        let (message, signature) = (self.message(cta, number, word as u32), &header.signature);
        let signature = signature.each_ref().map(|it| it.load(Relaxed));
        if self.has_packets {
            let halves = (message.len() - SIGNATURE_BYTES) / size_of::<u32>();
            // SAFETY: the range is inside the data slot. With LL the kernel writes only the packet
            // slots, and no request has this one.
            let data = unsafe {
                let start = self.memory.mapping.at(message.start + SIGNATURE_BYTES);
                std::slice::from_raw_parts_mut(start, halves)
            };
            let is_signed = signature.iter().all(|&it| has_flag(it, number));
            if !is_signed || !self.unpack(cta, number, data) {
                return None;
            }
        }
        // SAFETY: the kernel never touches these bytes, and no request has them.
        unsafe { self.signature(cta, number).write(signature.map(|it| it as u32)) };
        Some(message)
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
