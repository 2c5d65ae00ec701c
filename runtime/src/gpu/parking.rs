//! Cuts a call into launches that end where they would wait, with a gate between each two.
//! `kernels/device/gates.h` says why.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;

use rcx_kernels::gpu::Result;
use rcx_kernels::gpu::layout::{Gate, Message, PAIR_DEPTH, Parks, Path, Work};

use super::batches::Packer;

/// Those that turn out to be needless cost some microseconds each. The last launch spins instead.
const MOST_RETRIES: u64 = 128;

pub(super) fn launch_work(packer: &mut Packer, work: &Work) -> Result<()> {
    let (slot_bytes, blocks) = (1 << work.slice_shift, u64::from(work.blocks));
    let meetings = match work.path {
        Path::Greeting => 1,
        Path::OneShot => work.bytes.div_ceil(blocks * slot_bytes),
        Path::TwoShot => {
            work.bytes.div_ceil(blocks * slot_bytes * u64::from(packer.opened.geometry.ranks)) + 1
        }
        // Where a plan waits depends on all of its lanes, so it spins.
        Path::Plan | Path::Packets => {
            packer.batch.push_work(*work);
            return packer.flush();
        }
    } as u32;
    for round in 0..meetings {
        packer.batch.push_work(Work { round, ends_call: false, ..*work });
        packer.batch.parks = Parks::AtMeeting;
        before_gate(packer, |gate| &gate.to_meeting, Packer::flush)?;
    }
    packer.batch.push_work(Work { round: meetings, ..*work });
    packer.flush()
}

/// Launches the packer's messages as often as they may block, and leaves it the last launch.
pub(super) fn launch_messages(packer: &mut Packer, messages: &[Message]) -> Result<()> {
    let geometry = &packer.opened.geometry;
    let stride = geometry.pair_blocks * geometry.pair_crews * geometry.pair_slot_bytes;
    let mut pieces: HashMap<(u32, u32), u64> = HashMap::new();
    for message in messages.iter().filter(|it| it.peer != packer.opened.rank) {
        *pieces.entry((message.peer, message.is_send)).or_default() +=
            message.bytes.div_ceil(stride.into()).max(1);
    }
    // Each time that a peer fills or empties a FIFO, it opens the gate.
    let retries: u64 = pieces.values().map(|it| it.div_ceil(PAIR_DEPTH.into())).sum();
    packer.batch.parks = Parks::WhenBlocked;
    for _ in 0..retries.min(MOST_RETRIES) {
        before_gate(packer, |gate| &gate.to_messages, Packer::launch)?;
        packer.batch.resumes = 1;
    }
    packer.batch.parks = Parks::Never;
    Ok(())
}

/// Shuts a gate, launches, and waits for the gate.
fn before_gate<'a>(
    packer: &mut Packer<'a>,
    which: impl Fn(&Gate) -> &AtomicU64,
    launch: impl FnOnce(&mut Packer<'a>) -> Result<()>,
) -> Result<()> {
    let commons = packer.opened.resources.commons.as_ref().expect("a team that parks has gates");
    let gate = which(&commons.contents().gates[packer.opened.rank as usize]);
    let gate = commons.0.on_gpu(gate) as *mut u64;
    // SAFETY: the commons are freed only after the launch that follows the wait.
    unsafe {
        packer.stream.write_value(gate, 0)?;
        launch(packer)?;
        packer.stream.wait_value(gate, 1)
    }
}
