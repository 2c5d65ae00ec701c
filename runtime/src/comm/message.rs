//! The Rust API's tagged messages on host memory, which are matched as in MPI.

use std::sync::Arc;
use std::time::Duration;

use rcx_kernels::DataType;

use super::outcome::Outcome;
use super::{Communicator, Element, InFlight};
use crate::recorder::GroupShape;
use crate::{Error, Result};

/// Untyped arguments for [`Communicator::post`].
#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub direction: Direction,
    pub tag: u32,
    pub data_type: DataType,
    /// In host memory. A send only reads it.
    pub buffer: *mut u8,
    pub count: usize,
}

// SAFETY: a message holds an address, which belongs to no thread, and never dereferences it.
unsafe impl Send for Message {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Send {
        peer: u32,
    },
    /// Takes the oldest message with the tag, from `peer` or, if that is `None`, from any rank.
    /// The message has the same type, and the same count unless it `may_be_shorter`.
    Receive {
        peer: Option<u32>,
        may_be_shorter: bool,
    },
}

/// What a tagged receive got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Received {
    pub source: u32,
    pub count: usize,
}

impl Message {
    pub(super) fn peer(&self) -> Option<u32> {
        match self.direction {
            Direction::Send { peer } => Some(peer),
            Direction::Receive { peer, .. } => peer,
        }
    }

    fn validate(&self, ranks: u32) -> Result<()> {
        let bytes = self.count.checked_mul(self.data_type.size());
        let problem = match self.peer().filter(|&it| it >= ranks) {
            Some(peer) => format!("peer {} is no rank; use 0 to {}", peer as i32, ranks - 1),
            None if bytes.is_none_or(|it| it > isize::MAX as usize) => {
                "the buffer is larger than memory; is the count negative?".into()
            }
            None if self.buffer.is_null() && self.count > 0 => "the buffer is null".into(),
            None => return Ok(()),
        };
        Err(Error::argument(format!("message: {problem}")))
    }
}

/// Tagged messages never match [`Communicator::send`] or [`Communicator::receive`]. They keep their
/// order for each sender and tag, and no order with any other call.
impl Communicator {
    /// # Safety
    /// The result is waited for or dropped, and not leaked: until then the send reads `input`.
    pub unsafe fn start_send<'a, T: Element>(
        &'a self,
        input: &'a [T],
        peer: u32,
        tag: u32,
    ) -> Result<InFlight<'a, ()>> {
        let (direction, buffer) = (Direction::Send { peer }, input.as_ptr().cast_mut().cast());
        let message =
            Message { direction, tag, data_type: T::DATA_TYPE, buffer, count: input.len() };
        // SAFETY: the result borrows `input`, and is not leaked.
        unsafe { self.post(message, Duration::ZERO) }
    }

    /// Receives from `peer`, or from any rank. [`InFlight::received`] tells from which.
    ///
    /// # Safety
    /// The result is waited for or dropped, and not leaked: until then the receive writes `output`.
    pub unsafe fn start_receive<'a, T: Element>(
        &'a self,
        output: &'a mut [T],
        peer: Option<u32>,
        tag: u32,
    ) -> Result<InFlight<'a, ()>> {
        let direction = Direction::Receive { peer, may_be_shorter: false };
        let (buffer, count) = (output.as_mut_ptr().cast(), output.len());
        let message = Message { direction, tag, data_type: T::DATA_TYPE, buffer, count };
        // SAFETY: the result borrows `output`, and is not leaked.
        unsafe { self.post(message, Duration::ZERO) }
    }

    /// Starts a message. The calling thread works on it for up to `linger`, which spares a caller
    /// that is about to wait the switch to the request thread and back.
    ///
    /// # Safety
    /// The buffer holds the count, and stays valid and reserved for the message until it has ended.
    pub unsafe fn post<'a>(&self, message: Message, linger: Duration) -> Result<InFlight<'a, ()>> {
        let comm = &self.comm;
        message.validate(comm.place()?.1)?;
        comm.check()?;
        comm.start_request_thread()?;
        if let Some(peer) = message.peer() {
            // Tagged messages have no groups, so each goes one way.
            let mut shape = GroupShape::default();
            shape.add(comm.place()?.0, peer, true);
            comm.shared().recorder.pace().grouped(shape);
        }
        let outcome = Arc::<Outcome>::default();
        // SAFETY: the message is validated, and its buffer is valid and reserved until it has ended.
        unsafe { comm.mailbox.post(message, Arc::clone(&outcome)) };
        comm.serve_messages(linger, Some(&outcome));
        comm.hand_over_messages();
        Ok(InFlight::new(outcome, vec![Arc::clone(comm)], |_| Ok(())).of_message())
    }
}
