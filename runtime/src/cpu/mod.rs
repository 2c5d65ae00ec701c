//! Runs calls on host memory, on the calling thread.

mod arithmetic;
mod board;
mod lanes;
mod loans;
mod one_shot;
mod pairs;
mod passes;
mod rounds;
mod scope;
mod stores;
mod tiles;
mod two_shot;

pub(crate) use pairs::Pairs;
pub(crate) use scope::Scope;

use std::collections::HashMap;

use rcx_algorithms::{Algorithm, Collective};

use crate::Result;
use crate::base::wait;
use crate::control::Station;
use crate::transport::{Errand, Link};
use crate::types::call::{Call, CollectiveCall};
use arithmetic::Arithmetic;
use board::Board;
use lanes::{Links, Program};
use passes::Workspace;

/// Programs make few kinds of call, but a broadcast has a plan for every root.
const MOST_PROGRAMS: usize = 256;

/// A validated collective, as this rank sees it.
struct Task<'a> {
    errand: Errand<'a>,
    collective: Collective,
    root: u32,
    rank: u32,
    ranks: u32,
    /// Null where the rank has none.
    input: *const u8,
    output: *mut u8,
    is_in_place: bool,
    block_bytes: usize,
    arithmetic: Arithmetic,
}

pub(crate) struct HostExecutor {
    board: Option<Board>,
    links: Links,
    programs: HashMap<Algorithm, Program>,
    workspace: Workspace,
}

impl HostExecutor {
    pub(crate) async fn open(station: &Station, scope: Scope) -> Result<Self> {
        Ok(Self {
            board: Board::open(station, &scope).await?,
            links: Links::new(scope),
            programs: HashMap::new(),
            workspace: Workspace::default(),
        })
    }

    pub(crate) fn links(&self) -> &[Link] {
        &self.links.open
    }

    pub(crate) fn has_direct_paths(&self) -> bool {
        self.board.is_some()
    }

    /// # Safety
    /// The call is validated and not empty, and its buffers stay valid and are left alone until the
    /// future ends or is dropped.
    pub(crate) async unsafe fn run(
        &mut self,
        errand: Errand<'_>,
        call: &Call,
        collective: &CollectiveCall,
        algorithm: &Algorithm,
    ) -> Result<()> {
        let (rank, ranks) = self.links.scope.place(errand.station.roster());
        let task = Task {
            errand,
            collective: collective.collective,
            root: collective.root,
            rank,
            ranks,
            input: call.input,
            output: call.output,
            is_in_place: call.is_in_place(rank, ranks),
            block_bytes: call.block_bytes(),
            // SAFETY: the caller vouches for a factor's address as for the buffers.
            arithmetic: unsafe { Arithmetic::new(call.data_type, collective, ranks) },
        };
        // SAFETY: the task describes the buffers that the caller vouches for.
        unsafe {
            match (algorithm, &mut self.board) {
                _ if ranks == 1 && !is_custom(algorithm) => {
                    task.arithmetic.load(task.output, task.input, task.block_bytes)
                }
                (Algorithm::OneShot, Some(board)) => one_shot::run(board, &task).await?,
                (Algorithm::TwoShot, Some(board)) => two_shot::run(board, &task).await?,
                // Boxed, so that the direct paths' future stays small.
                _ => Box::pin(self.run_plan(&task, algorithm)).await?,
            }
            if !task.output.is_null() {
                task.arithmetic.finish(task.output, collective.bias, task.block_bytes);
            }
        }
        wait::advanced();
        Ok(())
    }

    /// # Safety
    /// The task's buffers are valid.
    async unsafe fn run_plan(&mut self, task: &Task<'_>, algorithm: &Algorithm) -> Result<()> {
        if !self.programs.contains_key(algorithm) {
            let layout = self.links.scope.layout(task.errand.station.roster());
            let plan = algorithm.plan(&layout, task.rank).expect("direct paths need a board");
            let program =
                Program::connect(plan, is_custom(algorithm), &mut self.links, task.errand).await?;
            if self.programs.len() >= MOST_PROGRAMS {
                self.programs.clear();
            }
            self.programs.insert(algorithm.clone(), program);
        }
        // SAFETY: as the caller promises.
        unsafe {
            passes::run(task, &self.programs[algorithm], &mut self.links, &mut self.workspace)
        }
        .await
    }
}

/// Whether the algorithm is a file that computes no collective.
fn is_custom(algorithm: &Algorithm) -> bool {
    matches!(algorithm, Algorithm::File(file) if file.is_custom())
}
