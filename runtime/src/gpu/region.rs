//! A region: the memory for all FIFOs from one CTA to one peer on the same host.
//!
//! It is the same in a peer's arena and in pinned memory. Its size is fixed, and each plan divides
//! it among the FIFOs that it needs. So a sender knows where to write without asking the receiver,
//! and a new plan needs no new memory.

use rcx_kernels::gpu::abi::{DevConn, Protocol, SlotHeader, VECTOR};

const LINE: u32 = 128;
const HEADER_BYTES: u32 = size_of::<SlotHeader>() as u32;

/// It holds the credits, the headers, and the slots of LL, LL128 and Simple, in that order.
#[derive(Clone, Copy, Debug)]
pub(super) struct Region {
    /// The most FIFOs, and the most slots of all of them together.
    pub fifos: u32,
    pub slots: u32,
    pub ll_bytes: u32,
    pub ll128_bytes: u32,
    pub simple_bytes: u32,
}

/// How a plan divides a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Division {
    pub fifos: u32,
    /// A power of two.
    pub depth: u32,
    pub protocol: Protocol,
}

impl Region {
    pub fn bytes(&self) -> u32 {
        (self.simple_offset() + self.simple_bytes).next_multiple_of(LINE)
    }

    /// Returns the bytes that each of a message's chunks may have, or 0 if the division does not
    /// fit. `line` is the size of an LL128 line.
    pub fn largest_slice(&self, division: Division, chunks: u32, line: u32) -> u32 {
        let fits = division.fifos <= self.fifos && division.fifos * division.depth <= self.slots;
        let room = u32::from(fits) * self.slot_bytes(division) / chunks;
        match division.protocol {
            Protocol::Simple => room,
            Protocol::LL => room / 2,
            Protocol::LL128 => room / line * (line - VECTOR),
        }
    }

    /// Fills in the memory of the FIFO with `conn`'s index. The slots lie in the receiver's region
    /// and the credits in the sender's, so that each end polls its own memory.
    pub fn describe(
        &self,
        division: Division,
        [sender, receiver]: [u64; 2],
        conn: DevConn,
    ) -> DevConn {
        let (slot_bytes, first_slot) = (self.slot_bytes(division), conn.index * division.depth);
        let (slots, _) = self.slots_of(division.protocol);
        DevConn {
            slots: receiver + u64::from(slots + first_slot * slot_bytes),
            headers: receiver + u64::from(self.header_offset() + first_slot * HEADER_BYTES),
            drained: sender,
            released: sender + 8 * u64::from(1 + conn.index),
            stride: self.bytes(),
            slot_bytes,
            depth: division.depth,
            layout: division.fifos << 16 | division.depth << 2 | division.protocol as u32,
            flagged_bytes: self.ll128_offset() - self.header_offset(),
            is_ll: division.protocol != Protocol::Simple,
            ..conn
        }
    }

    /// The offset and the bytes of a protocol's slots. They share no memory, since one's data could
    /// pass for another's flags.
    fn slots_of(&self, protocol: Protocol) -> (u32, u32) {
        match protocol {
            Protocol::LL => (self.ll_offset(), self.ll_bytes),
            Protocol::LL128 => (self.ll128_offset(), self.ll128_bytes),
            Protocol::Simple => (self.simple_offset(), self.simple_bytes),
        }
    }

    fn slot_bytes(&self, division: Division) -> u32 {
        let bytes = self.slots_of(division.protocol).1 / (division.fifos * division.depth);
        let unit = match division.protocol {
            Protocol::LL128 => LINE,
            // An LL slot has two halves of whole vectors.
            _ if bytes >= 2 * LINE => 2 * LINE,
            _ => 2 * VECTOR,
        };
        bytes / unit * unit
    }

    fn header_offset(&self) -> u32 {
        (8 * (1 + self.fifos)).next_multiple_of(LINE)
    }

    fn ll_offset(&self) -> u32 {
        (self.header_offset() + self.slots * HEADER_BYTES).next_multiple_of(LINE)
    }

    fn ll128_offset(&self) -> u32 {
        (self.ll_offset() + self.ll_bytes).next_multiple_of(LINE)
    }

    fn simple_offset(&self) -> u32 {
        (self.ll128_offset() + self.ll128_bytes).next_multiple_of(LINE)
    }
}
