//! The CPU executor, which runs calls on host memory on the calling thread. The communicator's
//! engine gives it a call and an algorithm, and it uses shared memory and the transports.

mod arithmetic;
mod broadcast_queue;
mod one_shot;
mod p2p;
mod passes;
mod rdma_sends;
mod sequences;
mod shm_barrier;
mod shm_coll;
mod small_broadcast;
mod store_choice;
mod store_mode;
mod tiles;
mod two_shot;
mod zero_copy;

pub(crate) use p2p::P2p;

use rcx_algorithms::{Algorithm, Collective};

use crate::Result;
use crate::base::wait;
use crate::control::CallCtx;
use crate::control::CommShared;
use crate::transport::Connection;
use crate::types::call::{Call, CollectiveCall};
use arithmetic::Arithmetic;
use passes::Workspace;
use sequences::{Connections, Program};
use shm_coll::ShmColl;

/// Bounds the cache of plans. Programs make few kinds of call, but a broadcast has a plan for every
/// root.
const MOST_PROGRAMS: usize = 256;

/// A validated collective, as this rank sees it.
///
/// A task's buffers are *valid* if each that is not null holds the collective's blocks, and nothing
/// else writes to them or reads the output until the call ends.
struct Task<'a> {
    ctx: CallCtx<'a>,
    collective: Collective,
    root: u32,
    rank: u32,
    ranks: u32,
    /// A buffer is null where this rank has none.
    input: *const u8,
    output: *mut u8,
    is_in_place: bool,
    block_bytes: usize,
    arithmetic: Arithmetic,
}

impl<'a> Task<'a> {
    /// # Safety
    /// A factor's address points at one element in host memory.
    #[inline(always)]
    unsafe fn new(ctx: CallCtx<'a>, call: &Call, collective: &CollectiveCall) -> Self {
        let (rank, ranks) = (ctx.shared.peers().rank, ctx.shared.peers().size());
        Self {
            ctx,
            collective: collective.collective,
            root: collective.root,
            rank,
            ranks,
            input: call.input,
            output: call.output,
            is_in_place: call.is_in_place(rank, ranks),
            block_bytes: call.block_bytes(),
            // SAFETY: a factor's address is valid for one element.
            arithmetic: unsafe { Arithmetic::new(call.data_type, collective, ranks) },
        }
    }

    /// Ends a call whose algorithm has run.
    ///
    /// # Safety
    /// The task's buffers are valid, and the bias is null or holds a block.
    #[inline]
    unsafe fn finish(&self, bias: *const u8) {
        if !self.output.is_null() {
            // SAFETY: the output holds a block, and validation keeps the bias apart from it.
            unsafe { self.arithmetic.finish(self.output, bias, self.block_bytes) };
        }
    }
}

pub(crate) struct CpuExecutor {
    shm_coll: Option<ShmColl>,
    connections: Connections,
    /// The latest comes first. Comparing a few algorithms is quicker than hashing one.
    programs: Vec<(Algorithm, Program)>,
    workspace: Workspace,
}

impl CpuExecutor {
    pub(crate) async fn open(shared: &CommShared) -> Result<Self> {
        Ok(Self {
            shm_coll: ShmColl::open(shared).await?,
            connections: Connections::default(),
            programs: Vec::new(),
            workspace: Workspace::default(),
        })
    }

    pub(crate) fn connections(&self) -> &[Connection] {
        &self.connections.open
    }

    /// Makes sure that no adapter uses the buffers of a call that has failed.
    pub(crate) fn withdraw(&mut self) {
        self.connections.open.iter_mut().for_each(Connection::withdraw);
    }

    pub(crate) fn has_direct_paths(&self) -> bool {
        self.shm_coll.is_some()
    }

    /// Returns whether [`Self::try_at_once`] serves the call.
    #[inline]
    pub(crate) fn is_small(&self, call: &Call, algorithm: &Algorithm) -> bool {
        matches!(algorithm, Algorithm::OneShot)
            && self.shm_coll.as_ref().is_some_and(|it| one_shot::is_small(it, call.block_bytes()))
    }

    /// Runs a call without a future and returns true, unless it fails or must wait for a peer.
    /// [`Self::run`] must then follow with the same call, and goes on from there.
    ///
    /// # Safety
    /// As for [`Self::run`], and the call [is small](Self::is_small).
    #[inline]
    pub(crate) unsafe fn try_at_once(
        &mut self,
        ctx: CallCtx<'_>,
        call: &Call,
        collective: &CollectiveCall,
    ) -> bool {
        let shm_coll = self.shm_coll.as_mut().expect("a small call has a direct path");
        // SAFETY: the task describes the call's buffers and factor, which are valid, and is small.
        unsafe {
            let task = Task::new(ctx, call, collective);
            let has_ended = one_shot::try_at_once(shm_coll, &task);
            if has_ended {
                task.finish(collective.bias);
            }
            has_ended
        }
    }

    /// # Safety
    /// The call is validated and not empty. Its buffers stay valid, and nothing else writes to them
    /// or reads the output, until the future succeeds, or else until [`Self::withdraw`].
    pub(crate) async unsafe fn run(
        &mut self,
        ctx: CallCtx<'_>,
        call: &Call,
        collective: &CollectiveCall,
        algorithm: &Algorithm,
    ) -> Result<()> {
        // SAFETY: the task describes the call's buffers and factor, which stay valid until the
        // future ends.
        unsafe {
            let task = Task::new(ctx, call, collective);
            match (algorithm, &mut self.shm_coll) {
                _ if task.ranks == 1 && !is_custom(algorithm) => {
                    task.arithmetic.load(task.output, task.input, task.block_bytes)
                }
                (Algorithm::OneShot, Some(shm_coll)) => one_shot::run(shm_coll, &task).await?,
                (Algorithm::TwoShot, Some(shm_coll)) => two_shot::run(shm_coll, &task).await?,
                // The future is boxed so that the direct paths' future stays small.
                _ => Box::pin(self.run_plan(&task, algorithm)).await?,
            }
            task.finish(collective.bias);
        }
        wait::note_progress();
        Ok(())
    }

    /// # Safety
    /// The task's buffers are valid.
    async unsafe fn run_plan(&mut self, task: &Task<'_>, algorithm: &Algorithm) -> Result<()> {
        let nodes = &task.ctx.shared.peers().nodes;
        if let Some(index) = self.programs.iter().position(|it| it.0 == *algorithm) {
            self.programs[..=index].rotate_right(1);
        } else {
            let plan = algorithm.plan(nodes, task.rank).expect("direct paths need shared memory");
            let connect =
                Program::connect(plan, is_custom(algorithm), &mut self.connections, task.ctx);
            let program = Box::pin(connect).await?;
            self.programs.truncate(MOST_PROGRAMS - 1);
            self.programs.insert(0, (algorithm.clone(), program));
        }
        let program = &mut self.programs[0].1;
        if task.arithmetic.needs_terms() && !program.has_terms {
            program.set_terms(algorithm.terms(nodes, task.rank));
        }
        // SAFETY: the task's buffers are valid, and selection gives only plans proven for its
        // collective.
        unsafe { passes::run(task, program, &mut self.connections, &mut self.workspace) }.await
    }
}

/// Returns whether the algorithm is a file that computes no collective.
fn is_custom(algorithm: &Algorithm) -> bool {
    matches!(algorithm, Algorithm::File(file) if file.is_custom())
}
