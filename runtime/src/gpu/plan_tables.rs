//! Writes a pipeline as the tables that the kernel reads.

use bytemuck::{NoUninit, bytes_of, cast_slice};
use rcx_algorithms::Buffer;
use rcx_algorithms::pipeline::{self, Operand, Pipeline};
use rcx_kernels::gpu::abi::{
    self, BATCH_MOVES, BATCH_OPERANDS, Batch, DevConn, DevPlan, KIND_SHIFT, OperandKind, Span,
};
use rcx_kernels::{average_divisor, average_weight};

const _: () = assert!(abi::WINDOW == pipeline::WINDOW && abi::INTERLEAVED == pipeline::INTERLEAVED);
const _: () = assert!(abi::MAX_STAGES as usize == pipeline::MOST_STAGES);
const _: () = assert!(pipeline::MOST_SOURCES + pipeline::MOST_TARGETS <= BATCH_OPERANDS as usize);

#[derive(Default)]
struct Tables<'a> {
    conns: &'a [DevConn],
    chunks_per_block: u32,
    ranks: u32,
    ops: Vec<abi::Op>,
    messages: Vec<abi::OpMessage>,
    batches: Vec<Batch>,
    moves: Vec<abi::Move>,
    operands: Vec<abi::Operand>,
}

/// Returns the [`DevPlan`] with its tables, in whole words. `conns` are the pipeline's FIFOs.
pub(super) fn encode(pipeline: &Pipeline, conns: &[DevConn], ranks: u32) -> Vec<u8> {
    let chunks_per_block = pipeline.shape.chunks_per_block;
    let mut tables = Tables { conns, chunks_per_block, ranks, ..Tables::default() };
    let stages = Vec::from_iter(pipeline.stages.iter().map(|stage| {
        let ops = Vec::from_iter(stage.iter().map(|op| tables.add_op(op)));
        append(&mut tables.ops, ops)
    }));

    let mut bytes = vec![0; size_of::<DevPlan>()];
    let header = DevPlan {
        stage_table: add_table(&mut bytes, &stages),
        op_table: add_table(&mut bytes, &tables.ops),
        message_table: add_table(&mut bytes, &tables.messages),
        batch_table: add_table(&mut bytes, &tables.batches),
        move_table: add_table(&mut bytes, &tables.moves),
        operand_table: add_table(&mut bytes, &tables.operands),
        stages: stages.len() as u32,
        ops: tables.ops.len() as u32,
        moves: tables.moves.len() as u32,
        operands: tables.operands.len() as u32,
        chunks_per_block,
        scratch_chunks: pipeline.shape.scratch_chunks,
    };
    bytes[..size_of::<DevPlan>()].copy_from_slice(bytes_of(&header));
    bytes.resize(bytes.len().next_multiple_of(8), 0);
    bytes
}

impl Tables<'_> {
    fn add_op(&mut self, op: &pipeline::Op) -> abi::Op {
        let (mut batches, mut batch) = (Vec::new(), self.empty_batch());
        for it in &op.moves {
            let operands = it.operands().count() as u32;
            if batch.moves.count == BATCH_MOVES || batch.operands.count + operands > BATCH_OPERANDS
            {
                batches.push(std::mem::replace(&mut batch, self.empty_batch()));
            }
            self.add_move(op, it);
            batch.moves.count += 1;
            batch.operands.count += operands;
        }
        batches.push(batch);
        let messages = op.messages.iter().map(|it| abi::OpMessage {
            fifo: it.fifo,
            ordinal: it.ordinal,
            chunks: it.chunks,
        });
        abi::Op {
            messages: append(&mut self.messages, messages),
            batches: append(&mut self.batches, batches),
        }
    }

    fn empty_batch(&self) -> Batch {
        Batch {
            moves: Span { first: self.moves.len() as u32, count: 0 },
            operands: Span { first: self.operands.len() as u32, count: 0 },
        }
    }

    fn add_move(&mut self, op: &pipeline::Op, it: &pipeline::Move) {
        let first_operand = self.operands.len() as u32;
        let all = it.sources.iter().fold(0, |all: u32, source| all.saturating_add(source.1));
        let weights = it.sources.iter().map(|source| average_weight(source.1, all));
        for (operand, weight) in it.operands().zip(weights.chain(std::iter::repeat(1.0))) {
            self.operands.push(self.encode_operand(op, operand, weight));
        }
        let is_flagged = |operand| matches!(operand, Operand::Fifo { fifo, .. } if self.conns[fifo as usize].is_ll);
        self.moves.push(abi::Move {
            chunks: it.chunks as u16,
            divisor: if it.sources.len() > 1 { average_divisor(all, self.ranks) } else { 1.0 },
            first_operand,
            sources: it.sources.len() as u8,
            targets: it.targets.len() as u8,
            is_flagged: it.operands().any(is_flagged),
            scales: it.operands().any(|operand| matches!(operand, Operand::Scaled(_))),
            finishes: it.finishes,
            padding: 0,
        });
    }

    fn encode_operand(&self, op: &pipeline::Op, operand: Operand, weight: f32) -> abi::Operand {
        let in_block =
            |kind, chunk| (kind, chunk / self.chunks_per_block, chunk % self.chunks_per_block);
        let mut ordinal = 0;
        let (kind, index, chunk) = match operand {
            Operand::Fifo { fifo, chunk } => {
                let message = op.messages.iter().find(|it| it.fifo == fifo);
                ordinal = message.expect("an op lists the messages of its moves").ordinal;
                (OperandKind::Fifo, fifo, chunk)
            }
            Operand::Scaled(place) => in_block(OperandKind::ScaledInput, place.chunk),
            Operand::Place(place) => match place.buffer {
                Buffer::Input => in_block(OperandKind::Input, place.chunk),
                Buffer::Output => in_block(OperandKind::Output, place.chunk),
                Buffer::Scratch => (OperandKind::Scratch, 0, place.chunk),
            },
        };
        abi::Operand { kind_and_index: (kind as u32) << KIND_SHIFT | index, chunk, ordinal, weight }
    }
}

fn append<T>(table: &mut Vec<T>, entries: impl IntoIterator<Item = T>) -> Span {
    let first = table.len();
    table.extend(entries);
    Span { first: first as u32, count: (table.len() - first) as u32 }
}

/// Returns the table's offset.
fn add_table<T: NoUninit>(bytes: &mut Vec<u8>, table: &[T]) -> u32 {
    append(bytes, cast_slice(table).iter().copied()).first
}
