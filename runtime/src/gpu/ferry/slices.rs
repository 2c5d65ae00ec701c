//! Runs a collective on the host executor, a slice at a time.
//!
//! A buffer is a stack of *rows*: its blocks, or the chunks of a custom file. A slice is the same
//! columns of every row, and so a smaller call of the same kind. While one is exchanged, the kernel
//! takes the last one's result away and brings the next.

use rcx_algorithms::{Algorithm, Buffer};
use rcx_kernels::gpu::layout::{Direction, VECTOR};

use super::dock::{Dock, Rows};
use crate::control::CallCtx;
use crate::cpu::CpuExecutor;
use crate::gpu::programs::custom_schedule;
use crate::{Call, CollectiveCall, Error, Factor, Reduction, Result, Stream};

struct Slicing {
    /// This rank's rows.
    inputs: usize,
    outputs: usize,
    rows_per_block: usize,
    row_bytes: usize,
    /// Of a slice, and alike on all ranks.
    width: usize,
    /// A custom file may read its output, or leave some of it alone.
    is_custom: bool,
    /// Only a custom file can tell the difference.
    is_in_place: bool,
}

impl Slicing {
    fn new(
        call: &Call,
        details: &CollectiveCall,
        algorithm: &Algorithm,
        ctx: CallCtx,
        stage: usize,
    ) -> Result<Self> {
        let (rank, ranks) = (ctx.shared.peers().rank, ctx.shared.peers().size());
        let custom = custom_schedule(algorithm);
        let is_in_place = custom.is_some() && std::ptr::eq(call.input, call.output);
        let (own, most, rows_per_block) = match custom {
            Some(schedule) => {
                let rows =
                    |rank| [Buffer::Input, Buffer::Output].map(|it| schedule.chunks_in(rank, it));
                let most = (0..ranks).flat_map(rows).max().unwrap_or(0);
                (rows(rank), most, schedule.plans[rank as usize].shape.chunks_per_block as usize)
            }
            None => {
                let [inputs, outputs] = [
                    details.collective.input_blocks(ranks),
                    details.collective.output_blocks(ranks),
                ];
                let own = [
                    inputs * u32::from(!call.input.is_null()),
                    outputs * u32::from(!call.output.is_null()),
                ];
                (own, outputs.max(inputs + u32::from(!details.bias.is_null())), 1)
            }
        };
        let [inputs, outputs] = own.map(|it| it as usize);
        let width = stage / most.max(1) as usize / VECTOR as usize * VECTOR as usize;
        if width == 0 {
            return Err(Error::usage(format!(
                "{algorithm} has too many chunks to go through host memory; use a smaller algorithm"
            )));
        }
        Ok(Self {
            inputs: if is_in_place { 0 } else { inputs },
            outputs: if is_in_place { inputs.max(outputs) } else { outputs },
            rows_per_block,
            row_bytes: call.block_bytes() / rows_per_block,
            width,
            is_custom: custom.is_some(),
            is_in_place,
        })
    }

    fn bytes(&self, slice: usize) -> usize {
        self.width.min(self.row_bytes - slice * self.width)
    }

    fn rows(&self, buffer: *const u8, count: usize, slice: usize) -> Rows {
        let device = (buffer.addr() + slice * self.width) as u64;
        Rows { device, stride: self.row_bytes, bytes: self.bytes(slice), count }
    }
}

/// `call` is validated and not empty, and the launch that serves the dock may use its buffers.
pub(super) async fn run(
    dock: &Dock<'_>,
    executor: &mut CpuExecutor,
    ctx: CallCtx<'_>,
    (call, details): (&Call, &CollectiveCall),
    algorithm: &Algorithm,
) -> Result<()> {
    let slicing = Slicing::new(call, details, algorithm, ctx, dock.sizes.stage)?;
    let mut on_host = *details;
    if let Reduction::PreMulSum(Factor::At(address)) = &mut on_host.reduction {
        dock.post(
            Direction::ToHost,
            Rows::one(*address as u64, call.data_type.size()),
            dock.scalar(),
        )
        .await;
        *address = dock.scalar() as usize;
    }
    let has_bias = !details.bias.is_null();
    let bias_of = |slice| dock.stages(slice)[0].wrapping_add(slicing.inputs * slicing.bytes(slice));
    let fetch = async |slice: usize| {
        let [input, output] = dock.stages(slice);
        let preloaded = if slicing.is_custom { slicing.outputs } else { 0 };
        dock.post(Direction::ToHost, slicing.rows(call.output, preloaded, slice), output).await;
        dock.post(
            Direction::ToHost,
            slicing.rows(details.bias, has_bias.into(), slice),
            bias_of(slice),
        )
        .await;
        dock.post(Direction::ToHost, slicing.rows(call.input, slicing.inputs, slice), input).await
    };

    let slices = slicing.row_bytes.div_ceil(slicing.width);
    let (mut fetched, mut returned) = (fetch(0).await, 0);
    for slice in 0..slices {
        // That includes the return of the slice that last had these stages.
        dock.finish(fetched).await;
        if slice + 1 < slices {
            if slicing.is_custom {
                dock.finish(returned).await;
            }
            fetched = fetch(slice + 1).await;
        }
        let [input, output] = dock.stages(slice);
        let or_null = |stage: *mut u8, rows: usize| {
            if rows > 0 || slicing.is_custom { stage } else { std::ptr::null_mut() }
        };
        let part = Call {
            input: if slicing.is_in_place { output } else { or_null(input, slicing.inputs) },
            output: or_null(output, slicing.outputs),
            count: slicing.bytes(slice) * slicing.rows_per_block / call.data_type.size(),
            stream: Stream::NULL,
            ..call.clone()
        };
        if has_bias {
            on_host.bias = bias_of(slice);
        }
        // SAFETY: the stages hold these rows, and the kernel touches only the other two meanwhile.
        unsafe { executor.run(ctx, &part, &on_host, algorithm) }.await?;
        returned = dock
            .post(Direction::ToDevice, slicing.rows(call.output, slicing.outputs, slice), output)
            .await;
    }
    dock.finish(returned).await;
    Ok(())
}
