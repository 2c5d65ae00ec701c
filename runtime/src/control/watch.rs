//! Looks into waits that last: is the peer alive, and is it in the same call?

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::failure::{TIME_TO_SETTLE, describe};
use super::request::Standing;
use super::station::MOST_STRETCH;
use super::{Need, Station, Stations, Waiting};
use crate::base::os::lock;
use crate::base::wait::{self, Spawner};
use crate::recorder::Awaited;
use crate::{Error, ErrorKind};

const TICK: Duration = Duration::from_millis(100);
const LONGEST_BETWEEN_QUESTIONS: Duration = Duration::from_secs(1);
const QUESTIONS_PER_TICK: usize = 8;

pub(super) async fn watch(stations: Stations, spawner: Spawner) {
    let mut watchers: HashMap<u64, Watcher> = HashMap::new();
    let mut pause = TICK;
    loop {
        wait::sleep(pause).await;
        let open: Vec<Arc<Station>> = lock(&stations).values().cloned().collect();
        let mut earlier = std::mem::take(&mut watchers);
        for station in open.iter().filter(|it| it.roster.get().is_some() && it.cause().is_none()) {
            let mut watcher = earlier.remove(&station.key_name).unwrap_or_default();
            if let Some(error) = watcher.tick(station, pause, &spawner) {
                let station = Arc::clone(station);
                spawner.spawn(async move { station.while_open(station.fail(error)).await });
            }
            watchers.insert(station.key_name, watcher);
        }
        // Kernels wait unseen, and must be released within a second.
        let is_idle = watchers.values().all(|it| it.wait.is_none())
            && open.iter().all(|it| it.kernels.get().is_none());
        let stretch = open.iter().map(|it| it.stretch()).min().unwrap_or(1);
        pause = TICK * (stretch + u32::from(is_idle)).min(MOST_STRETCH);
    }
}

#[derive(Default)]
struct Watcher {
    wait: Option<LongWait>,
    finished_on_gpu: u64,
}

/// A stretch in which no data has moved.
struct LongWait {
    moves: (u64, u64),
    /// Counted in ticks, so that time spent suspended does not count.
    age: Duration,
    peers: Rc<RefCell<HashMap<u32, Inquiry>>>,
}

#[derive(Clone, Copy)]
enum Inquiry {
    Open,
    Answered(Instant),
    /// With the rank's looks as they stood afterwards.
    Gone(Instant, Option<u64>),
}

impl Watcher {
    fn tick(
        &mut self,
        station: &Arc<Station>,
        pause: Duration,
        spawner: &Spawner,
    ) -> Option<Error> {
        let gpu = station.kernels.get().map(|kernels| kernels.report()).unwrap_or_default();
        if let Some((peer, ours, theirs)) = &gpu.mismatch {
            return Some(station.mismatch(*peer, ours, theirs));
        }
        if std::mem::replace(&mut self.finished_on_gpu, gpu.finished) != gpu.finished {
            station.recorder.finished(gpu.finished);
        }
        let host = lock(&station.host_wait).shown.clone();
        let (moves, waiting) = match host.needs.is_empty() {
            true => ((0, gpu.waiting.moves), gpu.waiting),
            false => ((1, host.moves), host),
        };
        if let Some(wait) =
            self.wait.as_mut().filter(|it| it.moves == moves && !waiting.needs.is_empty())
        {
            wait.age += pause;
            record(station, &waiting.needs);
            station.recorder.looked(waiting.looks);
            wait.inquire(station, &waiting.needs, spawner);
            return wait.verdict(station, &waiting);
        }
        if self.wait.take().is_some() {
            record(station, &[]);
        }
        if !waiting.needs.is_empty() {
            self.wait = Some(LongWait { moves, age: Duration::ZERO, peers: Rc::default() });
        }
        None
    }
}

impl LongWait {
    fn inquire(&self, station: &Arc<Station>, needs: &[Need], spawner: &Spawner) {
        let mut peers = self.peers.borrow_mut();
        let pause = (self.age / 2).min(LONGEST_BETWEEN_QUESTIONS);
        let mut due: Vec<(Option<Instant>, Need)> = needs
            .iter()
            .filter_map(|need| match peers.get(&need.peer) {
                None => Some((None, *need)),
                Some(Inquiry::Answered(at)) if at.elapsed() >= pause => Some((Some(*at), *need)),
                Some(_) => None,
            })
            .collect();
        due.sort_by_key(|&(asked, _)| asked);
        for (_, need) in due.into_iter().take(QUESTIONS_PER_TICK) {
            if !matches!(peers.insert(need.peer, Inquiry::Open), Some(Inquiry::Open)) {
                let (station, peers) = (Arc::clone(station), Rc::clone(&self.peers));
                spawner.spawn(async move { station.while_open(ask(&station, need, &peers)).await });
            }
        }
    }

    fn verdict(&self, station: &Station, waiting: &Waiting) -> Option<Error> {
        let is_given_up = |need: &&Need| {
            let job_rank = station.roster().member(need.peer).job_rank;
            job_rank.is_some_and(|rank| station.recorder.is_declared_lost(rank))
        };
        if let Some(need) = waiting.needs.iter().find(is_given_up) {
            return Some(station.lost(need.peer, need.call.as_ref(), "rcx has lost its host"));
        }
        let mut peers = self.peers.borrow_mut();
        for need in waiting.needs.iter().filter(|need| !need.is_on_socket) {
            // A peer may leave once it has done its part. It is lost only if a whole look that
            // began after it left still found something missing.
            if let Some(Inquiry::Gone(at, looks)) = peers.get_mut(&need.peer)
                && waiting.looks >= *looks.get_or_insert(waiting.looks) + 2
                && at.elapsed() >= TIME_TO_SETTLE
            {
                let how = "it died, or destroyed or aborted the communicator";
                return Some(station.lost(need.peer, need.call.as_ref(), how));
            }
        }
        let limit = station.stall_timeout.filter(|&limit| self.age >= limit)?;
        let (need, roster) = (waiting.needs.first()?, station.roster());
        let message = format!(
            "{} waited {limit:?} for {} in {}; find out what holds that rank up, or raise \
             RCX_STALL_TIMEOUT",
            roster.name(roster.rank),
            roster.name(need.peer),
            describe(need.call.as_ref())
        );
        Some(Error::new(ErrorKind::Stalled, message).caused_by(need.peer))
    }
}

async fn ask(station: &Station, need: Need, peers: &RefCell<HashMap<u32, Inquiry>>) {
    let collective = need.call.filter(|call| !call.is_message());
    let last = collective.map_or(station.recorder.last_entered(), |call| call.number());
    let inquiry = match station.compare(need.peer, station.calls_up_to(last)).await {
        Standing::Fine => Inquiry::Answered(Instant::now()),
        Standing::Gone => Inquiry::Gone(Instant::now(), None),
        Standing::Failed(error) => return station.adopt(error).await,
    };
    peers.borrow_mut().insert(need.peer, inquiry);
}

fn record(station: &Station, needs: &[Need]) {
    let awaited = needs.iter().map(|need| Awaited {
        peer: need.peer,
        job_rank: station.roster().member(need.peer).job_rank,
        call: need.call.filter(|call| call.number() > 0),
    });
    station.recorder.waits_for(&awaited.collect::<Vec<_>>());
}
