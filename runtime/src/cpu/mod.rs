//! The CPU executor, which runs calls on host memory on the calling thread. The communicator's
//! engine gives it a call and an algorithm, and it uses shared memory and the transports.

mod arithmetic;
mod one_shot;
mod p2p;
mod passes;
mod rdma_sends;
mod sequences;
mod shm_barrier;
mod shm_coll;
mod store_mode;
mod tiles;
mod two_shot;
mod zero_copy;

pub(crate) use p2p::P2p;

use std::collections::HashMap;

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

pub(crate) struct CpuExecutor {
    shm_coll: Option<ShmColl>,
    connections: Connections,
    programs: HashMap<Algorithm, Program>,
    workspace: Workspace,
}

impl CpuExecutor {
    pub(crate) async fn open(shared: &CommShared) -> Result<Self> {
        Ok(Self {
            shm_coll: ShmColl::open(shared).await?,
            connections: Connections::default(),
            programs: HashMap::new(),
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
        let (rank, ranks) = (ctx.shared.peers().rank, ctx.shared.peers().size());
        let task = Task {
            ctx,
            collective: collective.collective,
            root: collective.root,
            rank,
            ranks,
            input: call.input,
            output: call.output,
            is_in_place: call.is_in_place(rank, ranks),
            block_bytes: call.block_bytes(),
            // SAFETY: a factor's address points at one element in host memory, which stays readable
            // for as long as the call's buffers do.
            arithmetic: unsafe { Arithmetic::new(call.data_type, collective, ranks) },
        };
        // SAFETY: the task describes the call's buffers, which stay valid until the future ends.
        unsafe {
            match (algorithm, &mut self.shm_coll) {
                _ if ranks == 1 && !is_custom(algorithm) => {
                    task.arithmetic.load(task.output, task.input, task.block_bytes)
                }
                (Algorithm::OneShot, Some(shm_coll)) => one_shot::run(shm_coll, &task).await?,
                (Algorithm::TwoShot, Some(shm_coll)) => two_shot::run(shm_coll, &task).await?,
                // The future is boxed so that the direct paths' future stays small.
                _ => Box::pin(self.run_plan(&task, algorithm)).await?,
            }
            if !task.output.is_null() {
                task.arithmetic.finish(task.output, collective.bias, task.block_bytes);
            }
        }
        wait::note_progress();
        Ok(())
    }

    /// # Safety
    /// The task's buffers are valid.
    async unsafe fn run_plan(&mut self, task: &Task<'_>, algorithm: &Algorithm) -> Result<()> {
        let nodes = &task.ctx.shared.peers().nodes;
        if !self.programs.contains_key(algorithm) {
            let plan = algorithm.plan(nodes, task.rank).expect("direct paths need shared memory");
            let program =
                Program::connect(plan, is_custom(algorithm), &mut self.connections, task.ctx)
                    .await?;
            if self.programs.len() >= MOST_PROGRAMS {
                self.programs.clear();
            }
            self.programs.insert(algorithm.clone(), program);
        }
        let program = self.programs.get_mut(algorithm).expect("it was just added");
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
