//! Writes a pipeline as the tables that the kernel reads.

use bytemuck::{NoUninit, bytes_of, cast_slice};
use rcx_algorithms::Buffer;
use rcx_algorithms::pipeline::{self, Operand, Pipeline};
use rcx_kernels::gpu::abi::{self, DevConn, DevPlan, KIND_SHIFT, OperandKind, Span};

const _: () = assert!(abi::WINDOW == pipeline::WINDOW);
const _: () = assert!(abi::MAX_SOURCES as usize == pipeline::MOST_SOURCES);
const _: () = assert!(abi::MAX_STAGES as u64 == rcx_algorithms::limits::SEQUENCES_PER_RANK + 2);

/// Returns the [`DevPlan`] with its tables, in whole words. `conns` are the pipeline's FIFOs.
pub(super) fn encode(pipeline: &Pipeline, conns: &[DevConn], rounds_each: bool) -> Vec<u8> {
    let (mut ops, mut after, mut messages, mut moves, mut operands) = Default::default();
    let mut encode_move = |it: &pipeline::Move| {
        let all = || it.sources.iter().chain(&it.targets);
        abi::Move {
            chunks: it.chunks,
            first_operand: append(&mut operands, all().map(|&it| encode_operand(it))).first,
            sources: it.sources.len() as u8,
            targets: it.targets.len().try_into().expect("fusion limits them"),
            has_ll: all()
                .any(|it| matches!(*it, Operand::Fifo(fifo) if conns[fifo as usize].is_ll)),
            finishes: it.finishes,
        }
    };
    let mut encode_op = |op: &pipeline::Op| abi::Op {
        after: append(
            &mut after,
            op.after.iter().map(|it| abi::After { stage: it.stage, ops: it.ops, lag: it.lag }),
        ),
        messages: append(
            &mut messages,
            op.messages.iter().map(|it| abi::OpMessage {
                fifo: it.fifo,
                ordinal: it.ordinal,
                chunks: it.chunks,
            }),
        ),
        moves: append(&mut moves, op.moves.iter().map(&mut encode_move)),
    };
    let stages: Vec<Span> = pipeline
        .stages
        .iter()
        .map(|stage| append(&mut ops, stage.iter().map(&mut encode_op)))
        .collect();

    let mut bytes = vec![0; size_of::<DevPlan>()];
    let header = DevPlan {
        stage_table: add_table(&mut bytes, &stages),
        op_table: add_table(&mut bytes, &ops),
        after_table: add_table(&mut bytes, &after),
        message_table: add_table(&mut bytes, &messages),
        move_table: add_table(&mut bytes, &moves),
        operand_table: add_table(&mut bytes, &operands),
        chunks_per_block: pipeline.shape.chunks_per_block,
        scratch_chunks: pipeline.scratch_chunks,
        rounds_each: rounds_each.into(),
    };
    bytes[..size_of::<DevPlan>()].copy_from_slice(bytes_of(&header));
    bytes.resize(bytes.len().next_multiple_of(8), 0);
    bytes
}

fn append<T>(table: &mut Vec<T>, entries: impl Iterator<Item = T>) -> Span {
    let first = table.len();
    table.extend(entries);
    Span { first: first as u32, count: (table.len() - first) as u32 }
}

/// Returns the table's offset.
fn add_table<T: NoUninit>(bytes: &mut Vec<u8>, table: &[T]) -> u32 {
    append(bytes, cast_slice(table).iter().copied()).first
}

fn encode_operand(operand: Operand) -> u32 {
    let (kind, index) = match operand {
        Operand::Fifo(fifo) => (OperandKind::Fifo, fifo),
        Operand::Scaled(place) => (OperandKind::ScaledInput, place.chunk),
        Operand::Place(place) => match place.buffer {
            Buffer::Input => (OperandKind::Input, place.chunk),
            Buffer::Output => (OperandKind::Output, place.chunk),
            Buffer::Scratch => (OperandKind::Scratch, place.chunk),
        },
    };
    (kind as u32) << KIND_SHIFT | index
}
