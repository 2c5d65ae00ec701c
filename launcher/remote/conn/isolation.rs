//! Notices when hosts are lost through this machine's own fault, because it slept or was cut off,
//! so that the error does not blame them.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

use crate::base::error::Error;
use crate::base::format::elapsed;
use crate::protocol::{self, AGENT_KILLED, RECONNECT_FOR};
use crate::spec::Host;

/// How the errors start that blame this machine.
const VERDICT: &str = "this machine";
const REMEDY: &str = "To supervise a job from the cluster, give --detach and --head HOST.";
const HANDED_OVER: &str = "The job ends with its head, so that needs a steady host and network.";

/// What all of a relay's connections have seen. Times are on a clock that runs during sleep too.
pub struct Isolation {
    timeout: Duration,
    remedy: &'static str,
    last_tick: Cell<Duration>,
    /// When this machine last woke, and for how long it had slept.
    slept: Cell<Option<(Duration, Duration)>>,
    /// For each host that is still wanted: when it was last found to have fallen silent.
    silences: RefCell<HashMap<usize, Option<Duration>>>,
}

/// Whether `error` says that this machine slept or was cut off.
pub fn is_heads_fault(error: &Error) -> bool {
    error.to_string().starts_with(VERDICT)
}

pub fn now() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has this clock").into()
}

impl Isolation {
    pub fn new(timeout: Option<Duration>, is_handed_over: bool, now: Duration) -> Self {
        Self {
            remedy: if is_handed_over { HANDED_OVER } else { REMEDY },
            timeout: timeout.unwrap_or(RECONNECT_FOR),
            last_tick: now.into(),
            slept: None.into(),
            silences: RefCell::default(),
        }
    }

    /// Call this at every heartbeat, so that a gap can only be sleep.
    pub fn tick(&self, now: Duration) {
        let gap = now.saturating_sub(self.last_tick.replace(now));
        if gap > self.timeout {
            self.slept.set(Some((now, gap)));
        }
    }

    pub fn connected(&self, host: usize) {
        self.silences.borrow_mut().insert(host, None);
    }

    pub fn fell_silent(&self, host: usize, now: Duration) {
        self.silences.borrow_mut().insert(host, Some(now));
    }

    /// A host that was closed while it answered can no longer fall silent with the others.
    pub fn closed(&self, host: usize, now: Duration) {
        let mut silences = self.silences.borrow_mut();
        if !silences.get(&host).is_some_and(|at| self.is_recent(*at, now)) {
            silences.remove(&host);
        }
    }

    /// Whether a host that is lost now can have been lost to what happened `at`.
    fn is_recent(&self, at: Option<Duration>, now: Duration) -> bool {
        at.is_some_and(|at| now <= at + 2 * protocol::lease(self.timeout))
    }

    /// Returns the error for a host that has just been lost, which is `own` unless this machine is
    /// at fault.
    pub fn explain(&self, host: &Host, own: Error, now: Duration) -> Error {
        self.tick(now);
        if host.is_local() || own.to_string().contains(AGENT_KILLED) {
            return own;
        }
        let remedy = self.remedy;
        if let Some((_, gap)) = self.slept.get().filter(|&(at, _)| self.is_recent(Some(at), now)) {
            return Error::launch(format!(
                "{VERDICT} was asleep or frozen for {}, so the hosts ended their ranks\n{remedy}",
                elapsed(gap)
            ));
        }
        let silences = self.silences.borrow();
        match silences.len() {
            0 => own,
            _ if !silences.values().all(|&at| self.is_recent(at, now)) => own,
            1 => Error::launch(format!("{own}\nOr this machine was offline. {remedy}")),
            count => Error::launch(format!(
                "{VERDICT} seems to have been cut off, since all {count} hosts that it connects \
                 to fell silent at once\nCheck its network, or raise --host-timeout. {remedy}"
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two hosts with a timeout of 30 s. Heartbeats tick except during `sleep`.
    fn error_at(end: u64, silences: &[(usize, u64)], sleep: std::ops::Range<u64>) -> String {
        let at = Duration::from_secs;
        let isolation = Isolation::new(None, false, at(0));
        (0..2).for_each(|host| isolation.connected(host));
        (0..end).filter(|it| !sleep.contains(it)).for_each(|it| isolation.tick(at(it)));
        silences.iter().for_each(|&(host, time)| isolation.fell_silent(host, at(time)));
        isolation.explain(&Host::default(), Error::launch("lost a"), at(end)).to_string()
    }

    #[test]
    fn a_head_in_the_cluster_is_not_told_to_move_there() {
        for is_handed_over in [false, true] {
            let isolation = Isolation::new(None, is_handed_over, Duration::ZERO);
            let error =
                isolation.explain(&Host::default(), Error::launch("a"), Duration::from_secs(99));
            assert_eq!(error.to_string().contains("--head"), !is_handed_over);
        }
    }

    #[test]
    fn only_a_recent_sleep_or_silence_of_all_hosts_is_this_machines_fault() {
        assert!(error_at(1000, &[(0, 980), (1, 981)], 0..0).contains("all 2 hosts"));
        assert!(error_at(1000, &[], 400..1000).contains("asleep or frozen for 10m"));
        assert_eq!(error_at(1000, &[(0, 980)], 0..0), "lost a");
        assert_eq!(error_at(1000, &[(0, 980), (1, 500)], 0..0), "lost a");
        assert_eq!(error_at(1000, &[], 100..500), "lost a");
    }
}
