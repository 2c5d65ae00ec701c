//! The Rust API's ways to create communicators. Each builds the same init operations as the C ABI,
//! and runs them on the calling thread or in the background.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use super::{Comm, Communicator, Config, GroupOp, InFlight, InitKind, run_group};
use crate::base::settings;
use crate::bootstrap::{InitArgs, pm};
use crate::gpu::Gpu;
use crate::{Error, Result, UniqueId};

/// The options of a new communicator. [`Communicator`]'s own constructors use the default.
///
/// ```
/// use rcx_runtime::CommConfig;
///
/// let world = CommConfig::default().max_ctas(16.try_into()?).world().run()?;
/// assert_eq!(world.rank(), 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct CommConfig {
    gpu: Option<u32>,
    is_without_gpu: bool,
    max_ctas: Option<NonZeroU32>,
    timeout: Option<Duration>,
}

/// An init that has not started. `T` is the communicator, or several, or an optional one.
#[must_use = "an init does nothing until it is run or started"]
pub struct PendingInit<T> {
    inits: Result<Vec<(Arc<Comm>, InitKind)>>,
    finish: fn(Vec<Arc<Comm>>) -> Result<T>,
}

impl CommConfig {
    /// Uses this GPU, as CUDA or HIP numbers them, instead of the calling thread's. A split or a
    /// shrink always keeps its parent's.
    #[must_use]
    pub fn gpu(self, ordinal: u32) -> Self {
        Self { gpu: Some(ordinal), ..self }
    }

    /// Uses no GPU, even if the calling thread has selected one.
    #[must_use]
    pub fn without_gpu(self) -> Self {
        Self { gpu: None, is_without_gpu: true, ..self }
    }

    /// Fails the communicator when its init or a call has waited this long for a peer.
    /// `RCX_STALL_TIMEOUT` overrides it.
    #[must_use]
    pub fn timeout(self, limit: Duration) -> Self {
        Self { timeout: Some(limit), ..self }
    }

    /// Limits the CTAs of each GPU kernel. `NCCL_MAX_CTAS` overrides it, and without either a split
    /// or a shrink keeps its parent's limit.
    #[must_use]
    pub fn max_ctas(self, limit: NonZeroU32) -> Self {
        Self { max_ctas: Some(limit), ..self }
    }

    /// Joins all ranks of the job. A program that no launcher started is a job of one rank.
    pub fn world(self) -> PendingInit<Communicator> {
        PendingInit::one(self.new_comm().and_then(|comm| Ok((comm, InitKind::Given(pm::world()?)))))
    }

    /// Joins the `size` ranks that pass the same ID.
    pub fn join(self, id: &UniqueId, rank: u32, size: u32) -> PendingInit<Communicator> {
        PendingInit::one(self.rank_of(id, rank, size))
    }

    /// Creates a rank for each configuration, for one process to drive.
    pub fn all(
        ranks: impl IntoIterator<Item = Self, IntoIter: ExactSizeIterator>,
    ) -> PendingInit<Vec<Communicator>> {
        let ranks = ranks.into_iter();
        let inits = UniqueId::new().and_then(|id| {
            let size = ranks.len() as u32;
            let inits = (0..).zip(ranks).map(|(rank, config)| config.rank_of(&id, rank, size));
            // The size is checked first, since an empty list has no rank that would check it.
            InitArgs::new(id, 0, 0, size)
                .and_then(|_| inits.collect::<Result<_>>())
                .inspect_err(|_| id.close_if_made_here())
        });
        PendingInit { inits, finish: |comms| comms.into_iter().map(Communicator::wrap).collect() }
    }

    /// Joins the ranks of `parent` that pass the same colour, ordered by key and then by their
    /// present ranks. All of the parent's ranks must call it, and those without a colour get
    /// `None`.
    pub fn split(
        self,
        parent: &Communicator,
        color: Option<i32>,
        key: i32,
    ) -> PendingInit<Option<Communicator>> {
        let init = InitKind::split(&parent.comm, color, key).and_then(|it| self.child(parent, it));
        let inits = init.map(|init| vec![init]);
        match color {
            Some(_) => PendingInit { inits, finish: |comms| only(comms).map(Some) },
            None => PendingInit { inits, finish: |_| Ok(None) },
        }
    }

    /// Joins all ranks of `parent` but the excluded, which do not call it. It also works after the
    /// parent has failed.
    pub fn shrink(self, parent: &Communicator, excluded: &[u32]) -> PendingInit<Communicator> {
        let kind = InitKind::shrink(&parent.comm, excluded);
        PendingInit::one(kind.and_then(|kind| self.child(parent, kind)))
    }

    fn rank_of(self, id: &UniqueId, rank: u32, size: u32) -> Result<(Arc<Comm>, InitKind)> {
        let args = InitArgs::new(*id, 0, rank, size)?;
        Ok((self.new_comm()?, InitKind::Given(args)))
    }

    fn new_comm(self) -> Result<Arc<Comm>> {
        let gpu = match self.gpu {
            None if self.is_without_gpu => None,
            None => Gpu::current()?,
            Some(ordinal) => Some(Gpu::with_ordinal(ordinal as i32)?.ok_or_else(|| {
                Error::argument(format!("there is no GPU {ordinal}; this process sees none"))
            })?),
        };
        self.comm_on(gpu, Config::default())
    }

    fn child(self, parent: &Communicator, kind: InitKind) -> Result<(Arc<Comm>, InitKind)> {
        Ok((self.comm_on(parent.comm.gpu.clone(), parent.comm.config)?, kind))
    }

    /// The result always blocks, because the safe calls end their borrows when they return.
    fn comm_on(self, gpu: Option<Gpu>, inherited: Config) -> Result<Arc<Comm>> {
        let limit = settings::max_ctas()?.or(self.max_ctas.map(NonZeroU32::get));
        let config = Config { is_blocking: true, most_blocks: limit.or(inherited.most_blocks) };
        let comm = Comm::new(gpu, config)?;
        self.timeout.inspect(|&limit| comm.shared().set_stall_timeout(limit));
        Ok(comm)
    }
}

fn only(mut comms: Vec<Arc<Comm>>) -> Result<Communicator> {
    Communicator::wrap(comms.remove(0))
}

impl PendingInit<Communicator> {
    fn one(init: Result<(Arc<Comm>, InitKind)>) -> Self {
        Self { inits: init.map(|init| vec![init]), finish: only }
    }
}

impl<T> PendingInit<T> {
    /// Waits until all ranks have joined.
    pub fn run(self) -> Result<T> {
        let (comms, work) = operations(self.inits?);
        // SAFETY: an init uses no buffers.
        unsafe { run_group(work) }?;
        (self.finish)(comms)
    }

    /// Runs the init in the background, so that the caller can give up on a rank that never joins.
    pub fn start(self) -> Result<InFlight<'static, T>> {
        let (comms, work) = operations(self.inits?);
        // SAFETY: an init uses no buffers.
        unsafe { InFlight::start(work, comms, self.finish) }
    }
}

fn operations(inits: Vec<(Arc<Comm>, InitKind)>) -> (Vec<Arc<Comm>>, Vec<GroupOp>) {
    inits.into_iter().map(|(comm, kind)| (Arc::clone(&comm), GroupOp::Init(comm, kind))).unzip()
}
