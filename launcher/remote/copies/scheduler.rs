//! Decides where each host's copy of the binary comes from, and for how long a host serves others.
//!
//! A host that has its copy becomes a *source* while others may want one, so the number of sources
//! grows geometrically. Where hosts cannot reach each other, the head serves them all.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rcx_loader::Secret;
use tokio::sync::{Notify, OwnedSemaphorePermit};
use tokio::time::{Instant, timeout};

/// How many hosts fetch from one source at a time.
const FAN_OUT: usize = 4;
/// After a copy from the head has not moved for this long, another host gets one.
const STALLED_AFTER: Duration = Duration::from_secs(3);
/// Limits those further copies, since the head's own link may be what is slow.
const MOST_HEAD_COPIES: usize = 3;
/// A source's agent starts after this long without a caller, even if some host has not answered.
const IDLE_AFTER: Duration = Duration::from_secs(2);
/// How often a wait looks at the two limits above.
const POLL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Scheduler {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// The hosts that are being connected to and are not known to have the binary.
    wanting: usize,
    /// By age, so that the oldest are kept busy and the others leave.
    sources: BTreeMap<u64, SourceState>,
    next_source: u64,
    head_copies: usize,
    /// `None` until the newest copy starts to move, since the head first has to compress it.
    head_progress: Option<Instant>,
    successes: usize,
    failures: usize,
}

struct SourceState {
    token: Secret,
    addresses: Vec<SocketAddr>,
    callers: usize,
    last_used: Instant,
    has_failed: bool,
}

/// One host's count among those that may want the binary, and its place among the set-ups that run
/// at once. The default has neither.
#[derive(Clone, Default)]
pub struct Turn(Arc<Mutex<Option<Waiting>>>);

struct Waiting {
    scheduler: Arc<Scheduler>,
    permit: Option<OwnedSemaphorePermit>,
}

pub enum Supplier {
    Head(HeadCopy),
    Host(Fetch),
}

/// A copy that the head is sending.
pub struct HeadCopy(Arc<Scheduler>);

/// One of a source's places for callers.
pub struct Fetch {
    scheduler: Arc<Scheduler>,
    source: u64,
    pub token: Secret,
    pub addresses: Vec<SocketAddr>,
}

/// Hosts are sent to a source until this is dropped.
pub struct Source {
    scheduler: Arc<Scheduler>,
    number: u64,
}

impl State {
    /// One bad source can fail all of its callers, which does not yet condemn the network.
    fn is_flat(&self) -> bool {
        self.failures > FAN_OUT + self.successes
    }

    fn working_sources(&self) -> usize {
        self.sources.values().filter(|it| !it.has_failed).count()
    }

    fn head_may_send(&self) -> bool {
        let is_stalled = self.head_progress.is_some_and(|it| it.elapsed() > STALLED_AFTER);
        let has_room = self.head_copies == 0 || is_stalled && self.head_copies < MOST_HEAD_COPIES;
        self.is_flat() || self.working_sources() == 0 && has_room
    }
}

impl Scheduler {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state());
        self.changed.notify_waiters();
        result
    }

    async fn until<T>(&self, mut look: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = look(&mut self.state()) {
                return found;
            }
            let _ = timeout(POLL, changed).await;
        }
    }

    pub fn begin_turn(self: &Arc<Self>) -> Turn {
        self.state().wanting += 1;
        let waiting = Waiting { scheduler: Arc::clone(self), permit: None };
        Turn(Arc::new(Mutex::new(Some(waiting))))
    }

    /// Waits until the head or a source has room for one more host.
    pub async fn supplier(self: &Arc<Self>) -> Supplier {
        self.until(|state| {
            if state.head_may_send() {
                return Some(Supplier::Head(HeadCopy::begin(self, state)));
            }
            let mut sources = state.sources.iter_mut();
            let (&source, found) =
                sources.find(|(_, it)| !it.has_failed && it.callers < FAN_OUT)?;
            found.callers += 1;
            let (token, addresses) = (found.token, found.addresses.clone());
            Some(Supplier::Host(Fetch { scheduler: Arc::clone(self), source, token, addresses }))
        })
        .await
    }

    pub fn needs_source(&self) -> bool {
        let state = self.state();
        !state.is_flat() && state.wanting > FAN_OUT * state.working_sources()
    }

    pub fn add_source(self: &Arc<Self>, token: Secret, addresses: Vec<SocketAddr>) -> Source {
        self.change(|state| {
            let (number, last_used) = (state.next_source, Instant::now());
            let source = SourceState { token, addresses, callers: 0, last_used, has_failed: false };
            state.sources.insert(number, source);
            state.next_source += 1;
            Source { scheduler: Arc::clone(self), number }
        })
    }
}

impl Turn {
    fn waiting(&self) -> MutexGuard<'_, Option<Waiting>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn hold(&self, permit: Option<OwnedSemaphorePermit>) {
        if let Some(waiting) = &mut *self.waiting() {
            waiting.permit = permit;
        }
    }

    /// Dropping the last clone does this too.
    pub fn end(&self) {
        self.waiting().take();
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.scheduler.change(|state| state.wanting -= 1);
    }
}

impl HeadCopy {
    fn begin(scheduler: &Arc<Scheduler>, state: &mut State) -> Self {
        (state.head_copies, state.head_progress) = (state.head_copies + 1, None);
        Self(Arc::clone(scheduler))
    }

    pub fn note_progress(&self) {
        self.0.state().head_progress = Some(Instant::now());
    }
}

impl Drop for HeadCopy {
    fn drop(&mut self) {
        self.0.change(|state| state.head_copies -= 1);
    }
}

impl Fetch {
    pub fn succeeded(self) {
        self.scheduler.state().successes += 1;
    }

    /// The source gets no more callers. This host may be the one at fault, so it does not try
    /// another.
    pub fn failed(self) -> HeadCopy {
        self.scheduler.change(|state| {
            state.failures += 1;
            state.sources.entry(self.source).and_modify(|it| it.has_failed = true);
            HeadCopy::begin(&self.scheduler, state)
        })
    }
}

impl Drop for Fetch {
    fn drop(&mut self) {
        let leave =
            |it: &mut SourceState| (it.callers, it.last_used) = (it.callers - 1, Instant::now());
        self.scheduler.change(|state| _ = state.sources.entry(self.source).and_modify(leave));
    }
}

impl Source {
    /// Returns once the source has no caller, and is unlikely to get one.
    pub async fn serve(self) {
        let is_done = |state: &mut State| {
            let own = &state.sources[&self.number];
            let is_idle = own.has_failed || own.last_used.elapsed() > IDLE_AFTER;
            (own.callers == 0 && (is_idle || state.wanting == 0 || state.is_flat())).then_some(())
        };
        self.scheduler.until(is_done).await;
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        self.scheduler.change(|state| state.sources.remove(&self.number));
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use tokio::task::{JoinSet, LocalSet};
    use tokio::time::sleep;

    use super::*;

    const COPY: Duration = Duration::from_millis(100);

    /// Returns how many copies the head sends, and how many copies' time the last host waits.
    /// `works` says whether a host can fetch from a source. The first host's copy takes `first`.
    async fn spread(hosts: u8, first: Duration, works: fn(u8, u8) -> bool) -> (usize, u128) {
        let (scheduler, start) = (Arc::<Scheduler>::default(), Instant::now());
        let (counts, mut tasks) = (std::rc::Rc::new(Cell::new((0, 0))), JoinSet::new());
        let local = LocalSet::new();
        for host in 0..hosts {
            let (turn, scheduler) = (scheduler.begin_turn(), Arc::clone(&scheduler));
            let counts = counts.clone();
            let install = async move {
                let copy = match scheduler.supplier().await {
                    Supplier::Head(copy) => Some(copy),
                    Supplier::Host(fetch) => {
                        sleep(COPY).await;
                        match works(host, fetch.token[0]) {
                            true => (fetch.succeeded(), None).1,
                            false => Some(fetch.failed()),
                        }
                    }
                };
                if let Some(copy) = &copy {
                    copy.note_progress();
                    sleep(if host == 0 { first } else { COPY }).await;
                }
                let (sent, waited) = counts.get();
                let own = start.elapsed().as_millis() / COPY.as_millis();
                counts.set((
                    sent + usize::from(copy.is_some()),
                    if host == 0 { waited } else { own },
                ));
                turn.end();
                if scheduler.needs_source() {
                    let source = scheduler.add_source([host; 32], Vec::new());
                    drop(copy);
                    source.serve().await;
                }
            };
            tasks.spawn_local_on(install, &local);
        }
        local.run_until(tasks.join_all()).await;
        counts.get()
    }

    #[tokio::test(start_paused = true)]
    async fn the_head_sends_one_copy_and_the_time_grows_with_the_logarithm() {
        for (hosts, rounds) in [(2, 2), (5, 2), (6, 3), (25, 3), (125, 4), (250, 5)] {
            assert_eq!(spread(hosts, COPY, |_, _| true).await, (1, rounds), "{hosts} hosts");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn one_bad_host_costs_the_head_only_a_few_copies() {
        assert_eq!(spread(250, COPY, |_, source| source != 0).await.0, 1 + FAN_OUT);
        assert_eq!(spread(250, COPY, |caller, _| caller != 1).await.0, 2);
        let (sent, rounds) = spread(250, Duration::from_secs(600), |_, _| true).await;
        assert!(sent == 2 && rounds < 40, "{sent} copies in {rounds} rounds");
    }

    #[tokio::test(start_paused = true)]
    async fn hosts_that_cannot_reach_each_other_soon_stop_trying() {
        assert_eq!(spread(250, COPY, |_, _| false).await, (250, 5));
    }
}
