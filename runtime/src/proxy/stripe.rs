//! A stripe: one connection of the transport, which carries every nth message of one FIFO. The
//! proxy's threads poll it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::ProxyStatus;
use super::fifo::ProxyFifos;
use super::large::{LargeMessages, Piece, Pieces};
use crate::transport::{Completion, NetComm};
use crate::types::channel::Lane;

/// Returns the connection once the sender has made it.
pub(super) type Accept = Box<dyn FnMut() -> Option<Box<dyn NetComm>> + Send>;

enum End {
    /// With the oldest unfinished send of each of the FIFO's stripes. The kernel gets credit only
    /// for the messages before the least of those.
    Sending(Box<dyn NetComm>, Arc<[AtomicU64]>),
    Accepting(Accept),
    Receiving(Box<dyn NetComm>),
    Ended,
}

/// What a stripe has to do with large messages.
enum Role {
    None,
    Announces(Arc<LargeMessages>),
    Carries(Pieces),
}

pub(super) struct Stripe {
    end: End,
    role: Role,
    pub peer: u32,
    fifos: ProxyFifos,
    cta: u32,
    /// The number of the next message to post, and of the oldest whose request has not ended.
    next: u64,
    oldest: u64,
    /// Whether that one is in two parts, of which the signature's has ended.
    has_first_part: bool,
    status: Arc<ProxyStatus>,
}

impl Stripe {
    /// Returns the stripes of all CTAs. There is a connection for each.
    pub fn senders(
        fifos: &ProxyFifos,
        peer: u32,
        comms: Vec<Box<dyn NetComm>>,
        status: &Arc<ProxyStatus>,
    ) -> io::Result<Vec<Self>> {
        let (shape, mut unsent) = (fifos.shape, Arc::default());
        let stripe = |(index, mut comm): (u32, Box<dyn NetComm>)| {
            if index % shape.stripes == 0 {
                unsent = (1..=shape.stripes.into()).map(AtomicU64::new).collect();
            }
            fifos.register_with(&mut *comm)?;
            Ok(Self::new(End::Sending(comm, Arc::clone(&unsent)), fifos, peer, index, status))
        };
        (0..).zip(comms).map(stripe).collect()
    }

    /// `index` counts the stripes of all CTAs.
    pub fn receiver(
        fifos: &ProxyFifos,
        peer: u32,
        index: u32,
        accept: Accept,
        status: &Arc<ProxyStatus>,
    ) -> Self {
        Self::new(End::Accepting(accept), fifos, peer, index, status)
    }

    fn new(end: End, fifos: &ProxyFifos, peer: u32, index: u32, status: &Arc<ProxyStatus>) -> Self {
        let (cta, first) =
            (index / fifos.shape.stripes, u64::from(index % fifos.shape.stripes) + 1);
        Self {
            end,
            role: Role::None,
            peer,
            fifos: fifos.clone(),
            cta,
            next: first,
            oldest: first,
            has_first_part: false,
            status: Arc::clone(status),
        }
    }

    /// Makes it part of an eager lane or a direct one, before it is first polled.
    pub fn join(&mut self, large: &Arc<LargeMessages>) {
        self.role = match self.fifos.shape.lane {
            Lane::Direct => Role::Carries(large.add_stripe(self.fifos.shape)),
            _ => Role::Announces(Arc::clone(large)),
        };
    }

    /// Returns `None` if nothing happened, and otherwise about how many bytes it moved.
    pub fn progress(&mut self) -> Option<usize> {
        let moved = match self.try_progress() {
            Ok(Completion::Pending(0)) => return None,
            Ok(Completion::Pending(bytes) | Completion::Done(bytes)) => bytes,
            Ok(Completion::Closed) => {
                self.status.note_closed(self.peer);
                self.close();
                0
            }
            Err(cause) => {
                self.status.note_failure(self.peer, &cause);
                self.close();
                0
            }
        };
        self.status.note_progress();
        Some(moved)
    }

    pub fn close(&mut self) {
        self.end = End::Ended;
        self.role = Role::None;
    }

    /// Closes it if its adapter may be using the program's memory.
    pub fn withdraw(&mut self) {
        if matches!(&self.role, Role::Carries(pieces) if pieces.has_open_in_buffer()) {
            self.close();
        }
    }

    pub fn close_unless_sending(&mut self) {
        if !matches!(self.end, End::Sending(..)) {
            self.close();
        }
    }

    pub fn has_unsent(&self) -> bool {
        matches!(&self.end, End::Sending(comm, _) if comm.has_unsent())
    }

    /// Posts all that the kernel has made ready.
    fn post(&mut self) {
        let Self { end, role, fifos, cta, next, status, .. } = self;
        let (comm, is_send) = match end {
            End::Sending(comm, _) => (&mut **comm, true),
            End::Receiving(comm) => (&mut **comm, false),
            _ => return,
        };
        // Returns the message's number, unless its slot is not ready.
        let mut post_slot = |comm: &mut dyn NetComm| {
            let bytes = if is_send {
                // SAFETY: the kernel hands a slot over only after its last message was released.
                unsafe { fifos.take_message(*cta, *next) }?
            } else {
                let released = fifos.released(*cta).load(Acquire);
                (*next <= released + u64::from(fifos.shape.depth)).then_some(u32::MAX)?
            };
            // SAFETY: a sending kernel leaves the slot alone until the message is released. A
            // receiving one has released the slot, and reads it only after its header.
            unsafe { fifos.post(comm, *cta, *next, bytes) };
            Some(std::mem::replace(next, *next + u64::from(fifos.shape.stripes)))
        };
        match role {
            Role::None => while post_slot(comm).is_some() {},
            // At a receiver, the header is still that of the slot's last message.
            Role::Announces(large) => {
                std::iter::from_fn(|| post_slot(comm)).for_each(|it| large.take_announcement(it))
            }
            Role::Carries(pieces) => {
                while let Some(piece) = pieces.peek() {
                    match &piece {
                        Piece::InSlot if post_slot(comm).is_some() => {}
                        Piece::InBuffer(buffer, range) if !status.is_withdrawn() => {
                            // SAFETY: the kernel holds its stream until the request has ended, or
                            // until `withdraw` has closed the connection.
                            unsafe { comm.post_on_gpu(&buffer.memory, range.clone()) }
                        }
                        _ => return,
                    }
                    pieces.note_posted(piece);
                }
            }
        }
    }

    fn try_progress(&mut self) -> io::Result<Completion> {
        self.post();
        let Self { end, role, fifos, cta, next, oldest, has_first_part, .. } = self;
        let has_open = oldest < next || matches!(role, Role::Carries(it) if it.has_open());
        let mut had_slot = || match role {
            Role::Carries(pieces) => pieces.end_oldest(),
            _ => true,
        };
        let (cta, step) = (*cta, u64::from(fifos.shape.stripes));
        // A message is done when its last part is, and then has the size of both.
        let mut test = |comm: &mut dyn NetComm| -> io::Result<Completion> {
            let mut completion = comm.test()?;
            if fifos.is_in_two_parts()
                && !*has_first_part
                && matches!(completion, Completion::Done(_))
            {
                *has_first_part = true;
                completion = comm.test()?;
            }
            Ok(match completion {
                Completion::Done(bytes) if std::mem::take(has_first_part) => {
                    Completion::Done(fifos.signature_bytes() + bytes)
                }
                other => other,
            })
        };
        match end {
            End::Sending(comm, unsent) => {
                let completion = if has_open { test(&mut **comm)? } else { Completion::Pending(0) };
                if matches!(completion, Completion::Done(_)) && had_slot() {
                    *oldest += step;
                    // Of two stripes that end a request at once, at least one sees both stores.
                    unsent[((*oldest - 1) % step) as usize].store(*oldest, SeqCst);
                    let first = unsent.iter().fold(*oldest, |first, it| first.min(it.load(SeqCst)));
                    fifos.released(cta).fetch_max(first - 1, Release);
                }
                Ok(completion)
            }
            End::Accepting(accept) => {
                let Some(mut comm) = accept() else { return Ok(Completion::Pending(0)) };
                fifos.register_with(&mut *comm)?;
                self.status.note_accepted(self.peer);
                self.end = End::Receiving(comm);
                Ok(Completion::Done(0))
            }
            End::Receiving(comm) => {
                let completion = test(&mut **comm)?;
                if let Completion::Done(bytes) = completion
                    && had_slot()
                {
                    let (header, flag) = (fifos.header(cta, *oldest), *oldest << 32);
                    // SAFETY: the request has ended, and the kernel never touches these bytes.
                    let signature = unsafe { fifos.signature(cta, *oldest).read() };
                    for (word, half) in header.signature.iter().zip(signature) {
                        word.store(flag | u64::from(half), Relaxed);
                    }
                    header.bytes.store(
                        flag | bytes.saturating_sub(fifos.signature_bytes()) as u64,
                        Release,
                    );
                    *oldest += step;
                }
                Ok(completion)
            }
            End::Ended => Ok(Completion::Pending(0)),
        }
    }
}
