//! How a relay gathers its agents' heartbeats, so that the head does no work for an idle host.
//!
//! While an agent's heartbeats come on time, its relay drops them, and the link's one heartbeat in
//! each direction stands for them all. Once they are late the relay says so, and the head and that
//! agent exchange their own again.
//!
//! A relay renews a lease only when the head's heartbeat arrives, and only for an agent that the head
//! has named with `Renew`. So no lease is renewed for an agent that the head counts as silent.

use std::future::pending;
use std::io;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;

use super::link::Queued;
use super::uplink::Urgency;
use super::{ChannelId, ToRelay};
use crate::protocol::frame::{self, Decoder};
use crate::protocol::mpi::ToCoordinator;
use crate::protocol::resume::{Liveness, PROMPT_ACK};
use crate::protocol::{ConnReport, RunReport, ToHead};

/// The relay's part: reads one agent's frames, and chooses those that the head needs.
pub(super) struct Filter {
    decoder: Decoder,
    liveness: Liveness,
    is_gathering: bool,
    /// What the agent's last heartbeat acknowledged.
    acknowledged: u64,
}

/// Whole frames for the head.
#[derive(Default)]
pub(super) struct Passed {
    pub bytes: Vec<u8>,
    pub urgency: Urgency,
}

/// The head's part, for one channel. Dropping it stops the renewals.
pub struct Gathering {
    pub(super) id: ChannelId,
    pub(super) queue: UnboundedSender<Queued>,
    /// Each is the length of a silence when it was noticed, or `None` while heartbeats are on time.
    pub(super) link_silence: watch::Receiver<Option<Duration>>,
    pub(super) agent_silence: Option<Duration>,
}

impl Filter {
    pub fn new(interval: Duration) -> Self {
        let liveness = Liveness::new(interval);
        Self { decoder: Decoder::default(), liveness, is_gathering: false, acknowledged: 0 }
    }

    pub fn is_gathering(&self) -> bool {
        self.is_gathering
    }

    /// Returns a buffer to read into. Report how much was used with [`Self::filled`].
    pub fn space(&mut self) -> &mut [u8] {
        self.decoder.space()
    }

    pub fn filled(&mut self, length: usize) -> io::Result<Passed> {
        self.decoder.filled(length);
        let (mut passed, mut is_heard) = (Passed::default(), None);
        while let Some(bytes) = self.decoder.frame()? {
            match frame::decode(bytes)? {
                ToHead::Conn(ConnReport::Heartbeat(heartbeat)) => {
                    is_heard = Some(heartbeat.hears_peer);
                    let before = std::mem::replace(&mut self.acknowledged, heartbeat.received);
                    let is_routine = self.is_gathering && heartbeat.hears_peer;
                    if is_routine && heartbeat.received == before {
                        continue;
                    }
                    if !is_routine || heartbeat.received >= before + PROMPT_ACK {
                        passed.urgency = Urgency::Urgent;
                    }
                }
                message => passed.urgency = passed.urgency.max(urgency(&message)),
            }
            passed.bytes.extend_from_slice(bytes);
        }
        self.liveness.received(is_heard);
        if let Some(is_heard) = is_heard {
            self.set_gathering(is_heard, &mut passed);
        }
        Ok(passed)
    }

    /// Call this once in each interval.
    pub fn check_silence(&mut self) -> Passed {
        let mut passed = Passed::default();
        if self.liveness.late_by().is_some() {
            self.set_gathering(false, &mut passed);
        }
        passed
    }

    fn set_gathering(&mut self, is_gathering: bool, passed: &mut Passed) {
        if std::mem::replace(&mut self.is_gathering, is_gathering) != is_gathering {
            let silence = (!is_gathering).then(|| self.liveness.silence());
            frame::encode(&ToHead::Conn(ConnReport::SilenceAtRelay(silence)), &mut passed.bytes);
            passed.urgency = Urgency::Urgent;
        }
    }
}

fn urgency(message: &ToHead) -> Urgency {
    match message {
        ToHead::Run(RunReport::Mpi(ToCoordinator::Fence(fence))) if fence.members.is_empty() => {
            Urgency::Fence
        }
        ToHead::Run(
            RunReport::RankStatuses(..)
            | RunReport::Stacks(_)
            | RunReport::Summary(_)
            | RunReport::Pace(_),
        ) => Urgency::Routine,
        _ => Urgency::Urgent,
    }
}

impl Gathering {
    /// `None` while the link's heartbeats stand for the agent's.
    pub fn silence(&self) -> Option<Duration> {
        self.agent_silence.max(*self.link_silence.borrow())
    }

    pub fn is_link_silent(&self) -> bool {
        self.link_silence.borrow().is_some()
    }

    /// Returns when the link falls silent or recovers. It is cancel-safe.
    pub async fn link_changed(&mut self) {
        if self.link_silence.changed().await.is_err() {
            // The channel's reader reports the link's end.
            pending().await
        }
    }

    /// Takes the relay's `SilenceAtRelay`.
    pub fn set_agent_silence(&mut self, silence: Option<Duration>) {
        self.agent_silence = silence;
        let _ = self.queue.send(Queued::Message(ToRelay::Renew(self.id, silence.is_none())));
    }
}

impl Drop for Gathering {
    fn drop(&mut self) {
        self.set_agent_silence(Some(Duration::ZERO));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Heartbeat;

    fn heartbeat(received: u64, hears_peer: bool) -> ToHead {
        ConnReport::Heartbeat(Heartbeat { received, hears_peer }).into()
    }

    fn messages(passed: &Passed) -> Vec<ToHead> {
        let mut unread = &passed.bytes[..];
        std::iter::from_fn(|| frame::read(&mut unread).ok()).collect()
    }

    fn feed(filter: &mut Filter, message: &ToHead) -> (Vec<ToHead>, bool) {
        let mut bytes = Vec::new();
        frame::encode(message, &mut bytes);
        filter.space()[..bytes.len()].copy_from_slice(&bytes);
        let passed = filter.filled(bytes.len()).unwrap();
        (messages(&passed), passed.urgency == Urgency::Urgent)
    }

    fn is_silence(message: &ToHead) -> bool {
        matches!(message, ToHead::Conn(ConnReport::SilenceAtRelay(Some(_))))
    }

    #[test]
    fn the_head_gets_only_the_heartbeats_that_say_something_new() {
        let mut filter = Filter::new(Duration::from_secs(3600));
        let gathered = ToHead::from(ConnReport::SilenceAtRelay(None));
        let (usual, deaf) = (heartbeat(0, true), heartbeat(0, false));
        for _ in 0..2 {
            assert_eq!(feed(&mut filter, &usual), (vec![usual.clone(), gathered.clone()], true));
            assert!((0..100).all(|_| feed(&mut filter, &usual).0.is_empty()));
            assert!(filter.check_silence().bytes.is_empty());
            let (passed, is_urgent) = feed(&mut filter, &deaf);
            assert!(is_urgent && passed[0] == deaf && is_silence(&passed[1]));
            assert_eq!(feed(&mut filter, &deaf), (vec![deaf.clone()], true));
        }
        feed(&mut filter, &usual);
        for (message, is_urgent) in [
            (heartbeat(10, true), false),
            (heartbeat(10 + PROMPT_ACK, true), true),
            (RunReport::RankStatuses(Duration::ZERO, Vec::new()).into(), false),
            (RunReport::Done.into(), true),
        ] {
            assert_eq!(feed(&mut filter, &message), (vec![message], is_urgent));
        }
    }

    #[test]
    fn an_agent_that_falls_silent_is_reported_once() {
        // With no interval, the next heartbeat is late at once.
        let mut filter = Filter::new(Duration::ZERO);
        feed(&mut filter, &heartbeat(0, true));
        assert!(matches!(&messages(&filter.check_silence())[..], [it] if is_silence(it)));
        assert!(!filter.is_gathering() && filter.check_silence().bytes.is_empty());
    }
}
