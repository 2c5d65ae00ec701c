//! The control messages ("notes") that the two ends of a verbs connection exchange on their socket.
//!
//! The sender chooses the route. It offers a queue pair, gets the receiver's, and probes them. Then
//! it leaves the old route and says `Use`. The receiver closes the old route too, and answers how
//! many messages have arrived. The sender goes on from there, so none is lost or arrives twice.
//! Each route has a number, by which late notes about earlier ones are known.

use serde::{Deserialize, Serialize};

use super::queue_pair::Address;

#[derive(Serialize, Deserialize)]
pub(super) enum FromSender {
    /// `rail` is one of the receiver's.
    Offer { route: u32, rail: usize, address: Address },
    /// The offer has failed its probe.
    Withdraw,
    /// A route that was not offered is the socket itself.
    Use { route: u32 },
    /// The payload is the next message.
    Message,
}

#[derive(Serialize, Deserialize)]
pub(super) enum FromReceiver {
    Answer {
        route: u32,
        address: Result<Address, String>,
    },
    Resume {
        route: u32,
        arrived: u64,
    },
    Broken {
        route: u32,
        cause: String,
    },
    /// Stands in for credits and completions while the socket is the route.
    Counts {
        posted: u64,
        arrived: u64,
    },
    /// The receiver's final count, since its adapter may never acknowledge the last messages.
    Closing {
        arrived: u64,
    },
}
