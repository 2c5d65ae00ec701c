//! Cuts a call into passes that stay in cache, and runs a plan on each.
//!
//! A pass covers the same range of every block. It runs on the caller's buffers where it can, and
//! on staging buffers where the range does not divide into chunks, the input must be scaled, or the
//! plan was written for the other placement.

use std::future::poll_fn;
use std::task::Poll;

use rcx_algorithms::Shape;

use super::Task;
use super::arithmetic::copy;
use super::sequences::{Connections, Pass, Program, View};
use crate::base::os::registered::{HostRegistration, Owner};
use crate::transport::largest_message;
use crate::types::call::in_place_blocks;
use crate::{Error, Result};

const LINE: usize = 64;
/// Limits scratch and staging memory, whatever the size of the call.
const MOST_WORKSPACE: usize = 4 << 20;
/// Below this size, padding an uneven remainder in staging costs less than another pass for its
/// last elements.
const SMALL_PASS: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Workspace {
    scratch: Area,
    input: Area,
    output: Area,
}

#[derive(Default)]
struct Area {
    /// It comes first, so that it is dropped before the memory.
    registration: Option<HostRegistration>,
    lines: Vec<Line>,
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line {
    _bytes: [u8; LINE],
}

impl Area {
    fn at_least(&mut self, bytes: usize) -> *mut u8 {
        if bytes > self.lines.len() * LINE {
            self.registration = None;
            self.lines.resize(bytes.div_ceil(LINE), Line { _bytes: [0; LINE] });
            let start = self.lines.as_ptr().cast();
            let whole = self.lines.len() * LINE;
            self.registration = Some(HostRegistration::new(start, whole, Owner::Heap));
        }
        self.lines.as_mut_ptr().cast()
    }

    fn addresses(&self) -> std::ops::Range<usize> {
        let lines = self.lines.as_ptr_range();
        lines.start as usize..lines.end as usize
    }
}

/// # Safety
/// The task's buffers are valid, and the program is proven for its collective.
pub(super) async unsafe fn run(
    task: &Task<'_>,
    program: &Program,
    connections: &mut Connections,
    workspace: &mut Workspace,
) -> Result<()> {
    let shape = &program.shape;
    let longest = longest_slice(task, shape)?;
    // A custom plan may move a chunk within its block, so each chunk counts as a block.
    let (chunks, block_bytes) = match shape.chunks_per_block as usize {
        chunks if program.is_custom => (1, task.block_bytes / chunks),
        chunks => (chunks, task.block_bytes),
    };
    let first_slice_bytes = next_slice(task, block_bytes, chunks, longest);
    let buffers = [
        (task.input, task.collective.input_blocks(task.ranks)),
        (task.output.cast_const(), task.collective.output_blocks(task.ranks)),
    ];
    let _lent = buffers.map(|(start, blocks)| {
        task.ctx.lend_to_adapters(start, blocks as usize * task.block_bytes)
    });
    let mut offset = 0;
    while offset < block_bytes {
        let slice_bytes = next_slice(task, block_bytes - offset, chunks, longest);
        let padded = slice_bytes * chunks;
        let range =
            Range { offset, bytes: padded.min(block_bytes - offset), padded, stride: block_bytes };
        let scratch = workspace.scratch.at_least(shape.scratch_chunks as usize * slice_bytes);
        // SAFETY: the range lies within a block, and the views are the caller's buffers or staging
        // of the padded size.
        unsafe {
            let (input, output) = match program.is_custom {
                true => (range.of(task.input), range.of(task.output)),
                false => range.stage(task, shape, workspace),
            };
            let pass = Pass {
                input,
                output,
                scratch,
                slice_bytes,
                first_slice_bytes,
                chunks_per_block: chunks,
                reduces: task.collective.reduces(),
            };
            program.run_pass(&pass, &task.arithmetic, connections, task.ctx).await?;
            range.unstage(task, output);
        }
        // The next pass uses the workspace again.
        for area in [&workspace.scratch, &workspace.input, &workspace.output] {
            let addresses = area.addresses();
            until(|| {
                let is_free = program.flush_range(&mut connections.open, task.ctx, &addresses)?;
                // The peer may take those messages only after others, which move only when polled.
                if !is_free {
                    program.flush(connections, task.ctx)?;
                }
                Ok(is_free)
            })
            .await?;
        }
        offset += range.bytes;
    }
    until(|| program.flush(connections, task.ctx)).await
}

async fn until(mut is_flushed: impl FnMut() -> Result<bool>) -> Result<()> {
    poll_fn(|_| match is_flushed() {
        Ok(false) => Poll::Pending,
        flushed => Poll::Ready(flushed.map(drop)),
    })
    .await
}

/// Returns the slice size that covers most of the `remaining` bytes of a block, or all of them with
/// padding.
fn next_slice(task: &Task<'_>, remaining: usize, chunks: usize, longest: usize) -> usize {
    let element = task.arithmetic.element_bytes();
    let even = (remaining / chunks / element * element).min(longest);
    let padded = remaining.div_ceil(chunks).next_multiple_of(element);
    let is_small = remaining * task.collective.blocks(task.ranks) as usize <= SMALL_PASS;
    if even == 0 || (padded <= longest && is_small) { padded } else { even }
}

/// Returns the largest slice size. It depends only on what all ranks share, since they must cut the
/// call alike.
fn longest_slice(task: &Task<'_>, shape: &Shape) -> Result<usize> {
    let element = task.arithmetic.element_bytes();
    // A depth of 1 would allow messages of half a connection's buffer, which are slower over TCP.
    let in_message = largest_message(shape.depth.max(2)) / shape.widest_message.max(1) as usize;
    if in_message < element {
        return Err(Error::usage(format!(
            "the schedule needs {} messages of {} chunks in flight, more than a connection holds; use \
             one with smaller steps",
            shape.depth, shape.widest_message
        )));
    }
    let may_stage = task.arithmetic.scales() || !(shape.in_place && shape.out_of_place);
    let staged = task.collective.blocks(task.ranks) as usize * shape.chunks_per_block as usize;
    let in_workspace = (shape.scratch_chunks as usize).max(if may_stage { staged } else { 1 });
    let bytes = in_message.min((MOST_WORKSPACE / in_workspace).max(element));
    let unit = if bytes >= LINE { LINE } else { element };
    Ok(bytes / unit * unit)
}

/// The bytes of each block that one pass covers.
struct Range {
    offset: usize,
    bytes: usize,
    /// `bytes`, rounded up to whole chunks.
    padded: usize,
    /// The distance between blocks in the caller's buffers.
    stride: usize,
}

impl Range {
    fn of(&self, buffer: *const u8) -> View {
        View { start: buffer.cast_mut().wrapping_add(self.offset), stride: self.stride }
    }

    /// Returns the input and output that the plan runs on, and copies the input if it is staged.
    ///
    /// # Safety
    /// The task's buffers are valid.
    unsafe fn stage(
        &self,
        task: &Task<'_>,
        shape: &Shape,
        workspace: &mut Workspace,
    ) -> (View, View) {
        let input_blocks = task.collective.input_blocks(task.ranks) as usize;
        let output_blocks = task.collective.output_blocks(task.ranks) as usize;
        let (own_input, own_output) = (self.of(task.input), self.of(task.output));
        let (has_input, has_output) = (!task.input.is_null(), !task.output.is_null());
        let (is_even, scales) = (self.bytes == self.padded, task.arithmetic.scales());
        let staging = |area: &mut Area, blocks: usize| View {
            start: area.at_least(blocks * self.padded),
            stride: self.padded,
        };

        let runs_in_place = if task.is_in_place { shape.in_place } else { !shape.out_of_place };
        let (input, output) = if runs_in_place {
            let (input_at, output_at) = in_place_blocks(task.collective, task.rank, task.ranks);
            let both = if is_even && has_output && output_blocks >= input_blocks {
                own_output
            } else if is_even && task.is_in_place && !scales {
                own_input
            } else {
                staging(&mut workspace.input, input_blocks.max(output_blocks))
            };
            (
                View { start: both.block(output_at), ..both },
                View { start: both.block(input_at), ..both },
            )
        } else {
            let input_serves = is_even && !scales && !task.is_in_place;
            let input = match input_serves || !has_input {
                true => own_input,
                false => staging(&mut workspace.input, input_blocks),
            };
            let output = match is_even || !has_output {
                true => own_output,
                false => staging(&mut workspace.output, output_blocks),
            };
            (input, output)
        };
        if has_input && (scales || input.start != own_input.start) {
            for block in 0..input_blocks {
                // SAFETY: both views hold the range, and are the same memory or disjoint.
                unsafe {
                    task.arithmetic.load(input.block(block), own_input.block(block), self.bytes)
                };
            }
        }
        (input, output)
    }

    /// Copies a staged output to the caller's buffer.
    ///
    /// # Safety
    /// `output` came from [`Self::stage`], and the task's buffers are valid.
    unsafe fn unstage(&self, task: &Task<'_>, output: View) {
        let own = self.of(task.output);
        if !task.output.is_null() && output.start != own.start {
            for block in 0..task.collective.output_blocks(task.ranks) as usize {
                // SAFETY: both views hold the range, and staging memory is disjoint from the
                // caller's.
                unsafe { copy(own.block(block), output.block(block), self.bytes) };
            }
        }
    }
}
