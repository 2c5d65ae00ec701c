//! The service thread's watchdog. When a wait lasts, it asks the awaited peer whether it is alive
//! and in the same call.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::peer_table::describe;
use super::request::PeerStatus;
use super::service::SharedByKey;
use super::shared::{MOST_BACKOFF, TIME_TO_SETTLE};
use super::{CommShared, PendingPeer, WaitState};
use crate::base::os::lock;
use crate::base::wait::{self, Spawner};
use crate::recorder::Awaited;
use crate::transport::stuck_copy;
use crate::{Error, ErrorKind};

const TICK: Duration = Duration::from_millis(100);
const LONGEST_BETWEEN_QUESTIONS: Duration = Duration::from_secs(1);
/// A waiting kernel repeats its report more often than this, so a sample that finds a new report
/// counts as time spent waiting.
const BETWEEN_KERNEL_SAMPLES: Duration = Duration::from_millis(5);
/// Once no kernel has waited for this long, as in an idle job, one sample a tick will do. Of the next
/// wait at most that tick is missed, which is 1% of this time.
const KERNELS_AT_REST: Duration = Duration::from_secs(10);
const QUESTIONS_PER_TICK: usize = 8;

pub(super) async fn watch(by_key: SharedByKey, spawner: Spawner) {
    let mut watchdogs: HashMap<u64, Watchdog> = HashMap::new();
    let (mut pause, mut kernels_waited) = (TICK, None);
    loop {
        // Once a wait is long, one sample a tick is as good. The agent must then find this thread
        // asleep, or it would not count the rank as stuck.
        let is_stuck =
            watchdogs.values().any(|it| it.wait.as_ref().is_some_and(|it| it.age > TICK));
        sample_kernels(&by_key, pause, is_stuck || pause > TICK, &mut kernels_waited).await;
        let open: Vec<Arc<CommShared>> = lock(&by_key).values().cloned().collect();
        let mut earlier = std::mem::take(&mut watchdogs);
        for shared in
            open.iter().filter(|it| it.peers.get().is_some() && it.error.cause().is_none())
        {
            let mut watchdog = earlier.remove(&shared.key_name).unwrap_or_default();
            if let Some(error) = watchdog.tick(shared, pause, &spawner) {
                let shared = Arc::clone(shared);
                spawner.spawn(async move { shared.while_open(shared.fail(error)).await });
            }
            watchdogs.insert(shared.key_name, watchdog);
        }
        // A kernel does not announce its wait, and must be released within a second of a failure.
        // So a communicator with kernels never counts as idle.
        let is_idle = watchdogs.values().all(|it| it.wait.is_none())
            && open.iter().all(|it| it.kernels.get().is_none());
        let poll_backoff = open.iter().map(|it| it.poll_backoff()).min().unwrap_or(1);
        pause = TICK * (poll_backoff + u32::from(is_idle)).min(MOST_BACKOFF);
    }
}

/// Lets `pause` pass, and records for how much of it each communicator's kernels wait. Untraced
/// kernels read no clock, since that would slow small calls.
async fn sample_kernels(
    by_key: &SharedByKey,
    pause: Duration,
    is_coarse: bool,
    last_waited: &mut Option<Instant>,
) {
    let is_sampled = |it: &&Arc<CommShared>| it.kernels.get().is_some() && it.recorder.is_read();
    let is_at_rest = last_waited.is_none_or(|it| it.elapsed() > KERNELS_AT_REST);
    let step = if !is_at_rest && !is_coarse { BETWEEN_KERNEL_SAMPLES } else { pause };
    let (began, mut sampled) = (Instant::now(), Duration::ZERO);
    while sampled < pause {
        wait::sleep(step.min(pause - sampled)).await;
        let before = std::mem::replace(&mut sampled, began.elapsed());
        // The thread may have been suspended, and the first wait after a rest may have been short.
        let most = if is_at_rest { BETWEEN_KERNEL_SAMPLES } else { 2 * step };
        let time = (sampled - before).min(most);
        let open: Vec<Arc<CommShared>> =
            lock(by_key).values().filter(is_sampled).cloned().collect();
        for shared in open.iter().filter(|it| it.kernels.get().is_some_and(|it| it.has_waited())) {
            shared.recorder.pace().waited_on_gpu(time);
            *last_waited = Some(Instant::now());
        }
    }
}

#[derive(Default)]
struct Watchdog {
    wait: Option<LongWait>,
    finished_on_gpu: u64,
}

/// A period in which no data has moved.
struct LongWait {
    progress_count: (u64, u64),
    /// Counted in ticks, so that time spent suspended does not count.
    age: Duration,
    peers: Rc<RefCell<HashMap<u32, PeerProbe>>>,
}

#[derive(Clone, Copy)]
enum PeerProbe {
    Open,
    Answered(Instant),
    /// The peer has left: when that was seen, and this rank's `idle_polls` just afterwards.
    Gone(Instant, Option<u64>),
}

impl Watchdog {
    fn tick(
        &mut self,
        shared: &Arc<CommShared>,
        pause: Duration,
        spawner: &Spawner,
    ) -> Option<Error> {
        let gpu = shared.kernels.get().map(|kernels| kernels.report()).unwrap_or_default();
        if let Some((peer, ours, theirs)) = &gpu.mismatch {
            return Some(shared.checker().mismatch(*peer, ours, theirs));
        }
        if let Some((peer, how)) = &gpu.broken {
            let call = gpu.waiting.needs.iter().find_map(|it| it.call);
            let call = call.or_else(|| shared.recorder.recall(shared.recorder.last_entered()));
            return Some(shared.peers().lost(*peer, call.as_ref(), how));
        }
        if gpu.has_progressed {
            shared.recorder.pace().progressed_on_gpu();
        }
        if std::mem::replace(&mut self.finished_on_gpu, gpu.finished) != gpu.finished {
            shared.recorder.finished_untraced(gpu.finished);
        }
        let host = shared.waits.state();
        let (progress_count, waiting) = match host.needs.is_empty() {
            true => ((0, gpu.waiting.progress_count), gpu.waiting),
            false => ((1, host.progress_count), host),
        };
        if let Some(wait) = self
            .wait
            .as_mut()
            .filter(|it| it.progress_count == progress_count && !waiting.needs.is_empty())
        {
            wait.age += pause;
            record(shared, &waiting.needs);
            if wait::waits_are_evidence() {
                shared.recorder.note_idle_polls(waiting.idle_polls);
            }
            wait.probe_peers(shared, &waiting.needs, spawner);
            return wait.verdict(shared, &waiting);
        }
        if self.wait.take().is_some() {
            record(shared, &[]);
        }
        if !waiting.needs.is_empty() {
            self.wait =
                Some(LongWait { progress_count, age: Duration::ZERO, peers: Rc::default() });
        }
        None
    }
}

impl LongWait {
    fn probe_peers(&self, shared: &Arc<CommShared>, needs: &[PendingPeer], spawner: &Spawner) {
        let mut peers = self.peers.borrow_mut();
        let pause = (self.age / 2).min(LONGEST_BETWEEN_QUESTIONS);
        let mut due: Vec<(Option<Instant>, PendingPeer)> = needs
            .iter()
            .filter_map(|need| match peers.get(&need.peer) {
                None => Some((None, *need)),
                Some(PeerProbe::Answered(at)) if at.elapsed() >= pause => Some((Some(*at), *need)),
                Some(_) => None,
            })
            .collect();
        due.sort_by_key(|&(asked, _)| asked);
        for (_, need) in due.into_iter().take(QUESTIONS_PER_TICK) {
            if !matches!(peers.insert(need.peer, PeerProbe::Open), Some(PeerProbe::Open)) {
                let (shared, peers) = (Arc::clone(shared), Rc::clone(&self.peers));
                spawner.spawn(async move { shared.while_open(ask(&shared, need, &peers)).await });
            }
        }
    }

    fn verdict(&self, shared: &CommShared, waiting: &WaitState) -> Option<Error> {
        let is_given_up = |need: &&PendingPeer| {
            let job_rank = shared.peers().info(need.peer).job_rank;
            job_rank.is_some_and(|rank| shared.recorder.is_declared_lost(rank))
        };
        if let Some(need) = waiting.needs.iter().find(is_given_up) {
            return Some(shared.peers().lost(
                need.peer,
                need.call.as_ref(),
                "rcx has lost its host",
            ));
        }
        let mut peers = self.peers.borrow_mut();
        for need in waiting.needs.iter().filter(|need| !need.is_on_socket) {
            // A peer may leave once it has done its part. It is lost only if a whole poll that
            // began after it left still found something missing.
            if let Some(PeerProbe::Gone(at, idle_polls)) = peers.get_mut(&need.peer)
                && waiting.idle_polls >= *idle_polls.get_or_insert(waiting.idle_polls) + 2
                && at.elapsed() >= TIME_TO_SETTLE
            {
                let how = "it died, or destroyed or aborted the communicator";
                return Some(shared.peers().lost(need.peer, need.call.as_ref(), how));
            }
        }
        let limit = shared.stall_timeout().filter(|&limit| self.age >= limit)?;
        let (need, peers) = (waiting.needs.first()?, shared.peers());
        let advice =
            stuck_copy().unwrap_or("find out what holds that rank up, or raise RCX_STALL_TIMEOUT");
        let message = format!(
            "{} waited {limit:?} for {} in {}; {advice}",
            peers.name(peers.rank),
            peers.name(need.peer),
            describe(need.call.as_ref())
        );
        Some(Error::new(ErrorKind::Stalled, message).caused_by(need.peer))
    }
}

async fn ask(shared: &CommShared, need: PendingPeer, peers: &RefCell<HashMap<u32, PeerProbe>>) {
    let collective = need.call.filter(|call| !call.is_message());
    let last = collective.map_or(shared.recorder.last_entered(), |call| call.number());
    let probe = match shared.checker().compare(need.peer, last).await {
        PeerStatus::Fine => PeerProbe::Answered(Instant::now()),
        PeerStatus::Gone => PeerProbe::Gone(Instant::now(), None),
        PeerStatus::Failed(error) => return shared.broadcast_error(error).await,
    };
    peers.borrow_mut().insert(need.peer, probe);
}

fn record(shared: &CommShared, needs: &[PendingPeer]) {
    let awaited = needs.iter().map(|need| Awaited {
        peer: need.peer,
        job_rank: shared.peers().info(need.peer).job_rank,
        call: need.call.filter(|call| call.number() > 0),
    });
    shared.recorder.waits_for(&awaited.collect::<Vec<_>>());
}
