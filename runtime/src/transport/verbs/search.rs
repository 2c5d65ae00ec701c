//! The sender's search for a route: when it connects, when its rail fails, and for as long as it is
//! not on the rail that it prefers.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::notes::FromSender;
use super::pairing::Pair;
use super::queue_pair::{Address, PROBE, QueuePair};
use super::socket::NoteSocket;
use super::{Adapters, NO_ANSWER, Route};
use crate::base::log;
use crate::base::os::lock;
use crate::transport::net::NetMemory;

/// With the default timeout, this lets an adapter repeat a lost packet once.
const TIME_TO_PROBE: Duration = Duration::from_secs(5);
const SMALL_PROBE_BYTES: usize = 8;
const BETWEEN_ROUNDS: Duration = Duration::from_millis(500);
/// The bounds on how long a failed pair is left alone. The time doubles with each failure.
const PAUSES: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(64));
/// Where there is no other route, a port that flaps is waited for at least this long.
const LEAST_PATIENCE: Duration = Duration::from_secs(10);
/// Routes that pass their probes and yet carry no message are given up after this many.
const MOST_BREAKS: u32 = 16;
const LARGE_PACKETS_LOST: &str = "its small packets arrive and its large ones do not; give both ports and the switches between them one MTU";

#[derive(Clone, Copy)]
pub(super) enum Side {
    Sender,
    Receiver,
}

/// The pairs that have failed, by their descriptions. All of a process's connections share it, so
/// that one of them tries a pair again, and the user is told once.
#[derive(Default)]
pub(super) struct Outages(Mutex<HashMap<String, Outage>>);

struct Outage {
    problem: String,
    pause: Duration,
    retry_at: Instant,
    is_reported: bool,
}

struct Trial {
    pair: usize,
    queue_pair: QueuePair,
    /// When the probe began, and whether its small part has arrived.
    probe: Option<(Instant, bool)>,
}

pub(super) struct Search {
    adapters: &'static Adapters,
    /// From best to worst.
    pairs: Vec<Pair>,
    may_use_socket: bool,
    /// The pair in use. One past the last means the socket.
    current: Option<usize>,
    /// The pair that this round tries next.
    next: usize,
    next_round: Instant,
    trial: Option<Trial>,
    routes: u32,
    broken_at: Option<Instant>,
    breaks: u32,
    /// The first failure since the last route was found.
    problem: Option<String>,
}

impl Search {
    pub fn new(adapters: &'static Adapters, pairs: Vec<Pair>, may_use_socket: bool) -> Self {
        Self {
            adapters,
            pairs,
            may_use_socket,
            current: None,
            next: 0,
            next_round: Instant::now(),
            trial: None,
            routes: 0,
            broken_at: None,
            breaks: 0,
            problem: None,
        }
    }

    pub fn describe(&self) -> &str {
        self.current.and_then(|it| self.pairs.get(it)).map_or("TCP", |it| &it.description)
    }

    pub fn note_progress(&mut self) {
        self.breaks = 0;
    }

    pub fn note_break(&mut self, side: Side, cause: &str, has_messages: bool) {
        self.problem = None;
        if let Some(pair) = self.current.take() {
            self.note_outage(pair, side, cause);
        }
        self.breaks += u32::from(has_messages);
        (self.next, self.next_round, self.broken_at) = (0, Instant::now(), Some(Instant::now()));
    }

    pub fn take_answer(
        &mut self,
        route: u32,
        answer: Result<Address, String>,
        socket: &mut NoteSocket,
    ) {
        let Some(trial) = self.trial.as_mut().filter(|_| route == self.routes) else { return };
        let config = &self.adapters.config;
        let outcome = answer.map_err(|cause| (Side::Receiver, cause)).and_then(|address| {
            let pair = &mut trial.queue_pair;
            let connected = pair.connect(&address, config.traffic_classes[0], config);
            let small = PROBE.start..PROBE.start + SMALL_PROBE_BYTES;
            connected
                .and_then(|()| pair.write_control(small, None))
                .map_err(|it| (Side::Sender, it))
        });
        match outcome {
            Ok(()) => trial.probe = Some((Instant::now(), false)),
            Err((side, cause)) => self.end_trial(side, &cause, socket),
        }
    }

    /// Returns a route that is better than the one in use, with its number. An error is final.
    pub fn advance(
        &mut self,
        socket: &mut NoteSocket,
        memory: Option<&NetMemory>,
    ) -> Result<Option<(u32, Route)>, String> {
        if let Some(trial) = &mut self.trial {
            match trial.poll() {
                Ok(false) => return Ok(None),
                Ok(true) => {
                    let Trial { pair, queue_pair, .. } = self.trial.take().expect("it was polled");
                    return Ok(Some(self.choose(pair, Route::Rail(queue_pair))));
                }
                Err(cause) => self.end_trial(Side::Sender, &cause, socket),
            }
        }
        if self.current == Some(0) || Instant::now() < self.next_round {
            return Ok(None);
        }
        while self.breaks < MOST_BREAKS && self.next < self.current.unwrap_or(self.pairs.len()) {
            let pair = self.next;
            self.next += 1;
            if self.claim(pair) {
                match self.start_trial(pair, socket, memory) {
                    Ok(()) => return Ok(None),
                    Err(cause) => self.note_outage(pair, Side::Sender, &cause),
                }
            }
        }
        (self.next, self.next_round) = (0, Instant::now() + BETWEEN_ROUNDS);
        let patience = self.adapters.config.retry_time().max(LEAST_PATIENCE);
        match self.current {
            Some(_) => Ok(None),
            None if self.may_use_socket => {
                self.routes += 1;
                Ok(Some(self.choose(self.pairs.len(), Route::Socket)))
            }
            None if self.breaks < MOST_BREAKS
                && self.broken_at.is_some_and(|it| it.elapsed() < patience) =>
            {
                Ok(None)
            }
            None => Err(self.problem.take().expect("there is a pair, and it has failed")),
        }
    }

    /// Returns whether to try the pair now. If so, other connections leave it alone meanwhile.
    fn claim(&mut self, pair: usize) -> bool {
        let mut outages = lock(&self.adapters.outages.0);
        let is_last_hope = self.current.is_none()
            && !self.may_use_socket
            && self.pairs.iter().all(|it| outages.contains_key(&it.description));
        let Some(outage) = outages.get_mut(&self.pairs[pair].description) else { return true };
        // A connection without a route first looks for one that is not known to have failed.
        let is_due = is_last_hope || (self.current.is_some() && Instant::now() >= outage.retry_at);
        if is_due {
            outage.retry_at = Instant::now() + TIME_TO_PROBE + outage.pause;
        } else {
            self.problem.get_or_insert_with(|| outage.problem.clone());
        }
        is_due
    }

    fn start_trial(
        &mut self,
        pair: usize,
        socket: &mut NoteSocket,
        memory: Option<&NetMemory>,
    ) -> Result<(), String> {
        let (Adapters { rails, config, .. }, Pair { own, theirs, .. }) =
            (self.adapters, &self.pairs[pair]);
        let mut queue_pair = QueuePair::new(&rails[*own], config)?;
        if let Some(memory) = memory {
            queue_pair.register(&memory.mapping, 0, config)?;
        }
        self.routes += 1;
        socket.send(
            &FromSender::Offer { route: self.routes, rail: *theirs, address: queue_pair.address },
            &[],
        );
        self.trial = Some(Trial { pair, queue_pair, probe: None });
        Ok(())
    }

    fn end_trial(&mut self, side: Side, cause: &str, socket: &mut NoteSocket) {
        if let Some(trial) = self.trial.take() {
            socket.send(&FromSender::Withdraw, &[]);
            self.note_outage(trial.pair, side, cause);
        }
    }

    fn note_outage(&mut self, pair: usize, side: Side, cause: &str) {
        let Pair { description, ends, .. } = &self.pairs[pair];
        let problem = format!("{description} fails at {}: {cause}", ends[side as usize]);
        let (mut outages, now) = (lock(&self.adapters.outages.0), Instant::now());
        let first = || Outage {
            problem: String::new(),
            pause: PAUSES.0,
            retry_at: now,
            is_reported: false,
        };
        let outage = outages.entry(description.clone()).or_insert_with(first);
        // Only a failed retry lengthens the pause: many connections see the same first failure.
        if self.current.is_some() {
            outage.pause = (2 * outage.pause).min(PAUSES.1);
        }
        outage.retry_at = now + outage.pause;
        outage.problem.clone_from(&problem);
        self.problem.get_or_insert(problem);
    }

    fn choose(&mut self, pair: usize, route: Route) -> (u32, Route) {
        (self.current, self.next, self.problem) = (Some(pair), 0, None);
        self.next_round = Instant::now() + BETWEEN_ROUNDS;
        let (mut outages, chosen) = (lock(&self.adapters.outages.0), self.describe());
        if outages.remove(chosen).is_some_and(|it| it.is_reported) {
            log::line(format_args!("{chosen} works again"));
        }
        for better in &self.pairs[..pair] {
            if let Some(outage) = outages.get_mut(&better.description).filter(|it| !it.is_reported)
            {
                outage.is_reported = true;
                log::warn(format_args!(
                    "{}. Until it works, {chosen} takes its traffic",
                    outage.problem
                ));
            }
        }
        (self.routes, route)
    }
}

impl Trial {
    /// Returns whether the probe has arrived. Its small part comes first, to tell a wrong MTU from
    /// a wrong address.
    fn poll(&mut self) -> Result<bool, String> {
        let Some((start, is_large)) = &mut self.probe else { return Ok(false) };
        let silence = if *is_large { LARGE_PACKETS_LOST } else { NO_ANSWER };
        match self.queue_pair.poll() {
            Ok(Some(_)) if *is_large => {
                self.queue_pair.work_requests = 0;
                Ok(true)
            }
            Ok(Some(_)) => {
                (*start, *is_large) = (Instant::now(), true);
                self.queue_pair.write_control(PROBE, None).map(|()| false)
            }
            Ok(None) if start.elapsed() < TIME_TO_PROBE => Ok(false),
            Err(cause) if cause != NO_ANSWER => Err(cause),
            _ => Err(silence.into()),
        }
    }
}
