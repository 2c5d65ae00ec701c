//! Caches the selector's latest choice of algorithm for the engine, and logs each new choice.

use std::collections::HashSet;

use rcx_algorithms::{Algorithm, Collective, Memory, RdmaSpeed, Request, Selector};

use crate::base::log;
use crate::bootstrap::fingerprint;
use crate::types::call::{Call, CollectiveCall};

pub(super) struct AlgoCache {
    pub(super) selector: Selector,
    memory: Memory,
    /// The algorithm that overrides the selector during tuning, and its fingerprint.
    forced: Option<(Algorithm, u64)>,
    last: Option<(Request, Algorithm)>,
    /// The choices that have been logged. `None` except on rank 0 with verbose logging.
    announced: Option<HashSet<(Collective, Algorithm)>>,
}

pub(super) fn request(call: &Call, collective: &CollectiveCall) -> Request {
    Request {
        collective: collective.collective,
        count: call.count,
        element_size: call.data_type.size(),
        is_float: !call.data_type.is_integer(),
        root: collective.root,
    }
}

impl AlgoCache {
    pub(super) fn new(selector: Selector, memory: Memory, rank: u32) -> Self {
        let announced = (rank == 0 && log::is_verbose()).then(HashSet::new);
        Self { selector, memory, forced: None, last: None, announced }
    }

    pub(super) fn force(&mut self, algorithm: Option<Algorithm>) {
        let identify = |algorithm: &Algorithm| match algorithm {
            Algorithm::File(file) => file.fingerprint(),
            built_in => fingerprint(&[built_in.to_string().as_bytes()]),
        };
        self.forced = algorithm.map(|it| (it.clone(), identify(&it)));
        self.last = None;
    }

    /// `None` leaves it to select for TCP.
    pub(super) fn with_rdma(mut self, speed: Option<RdmaSpeed>) -> Self {
        if let Some(speed) = speed {
            self.selector.use_rdma(speed);
            self.last = None;
        }
        self
    }

    pub(super) fn forced_fingerprint(&self) -> Option<u64> {
        self.forced.as_ref().map(|it| it.1)
    }

    /// Returns the algorithm that such a call would get, without caching or logging it.
    pub(super) fn predict(&self, request: &Request) -> Algorithm {
        let forced =
            self.forced.as_ref().map(|it| &it.0).filter(|it| self.selector.can_run(it, request));
        forced.cloned().unwrap_or_else(|| self.selector.choose(request))
    }

    #[inline]
    pub(super) fn choose(&mut self, request: Request) -> &Algorithm {
        if self.last.as_ref().is_none_or(|(last, _)| *last != request) {
            self.choose_anew(request);
        }
        &self.last.as_ref().expect("it was just set").1
    }

    #[inline(never)]
    fn choose_anew(&mut self, request: Request) {
        let algorithm = self.predict(&request);
        self.announce(&request, &algorithm);
        self.last = Some((request, algorithm));
    }

    pub(super) fn announce(&mut self, request: &Request, algorithm: &Algorithm) {
        let Some(announced) = &mut self.announced else { return };
        let ranks = self.selector.nodes().ranks();
        if ranks > 1 && announced.insert((request.collective, algorithm.clone())) {
            log::line(format_args!(
                "{} of {} bytes in {} memory on {ranks} ranks uses {algorithm}",
                request.collective,
                request.bytes(ranks),
                self.memory
            ));
        }
    }
}
