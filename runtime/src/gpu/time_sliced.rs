//! For ranks that time-slice a GPU: cuts a call into launches that end where a kernel would spin,
//! and has the stream wait between them. `kernels/device/time_sliced.h` says why.

use std::sync::atomic::AtomicU64;

use rcx_kernels::gpu::Result;
use rcx_kernels::gpu::abi::{DevWork, P2pArgs, Path, Queue, StreamWaitFlags, Suspends};

use super::launches::Packer;

/// Bounds the relaunches, since a needless one costs some microseconds. The last launch spins
/// instead.
const MOST_RETRIES: u64 = 128;

pub(super) fn launch_work(packer: &mut Packer, work: &DevWork) -> Result<()> {
    let rounds = work.rounds.div_ceil(work.ctas);
    let barriers = match work.path {
        Path::OneShot => rounds,
        Path::TwoShot => rounds + 1,
        // Where a plan waits depends on all of its stages, so it spins.
        Path::Plan | Path::OneShotLL | Path::TwoShotLL => {
            packer.args.push_work(*work);
            return packer.flush();
        }
    };
    for step in 0..barriers {
        packer.args.push_work(DevWork { step, ends_call: false, ..*work });
        packer.args.suspends = Suspends::AtBarrier;
        launch_and_wait(packer, |flags| &flags.after_barrier, Packer::flush)?;
    }
    packer.args.push_work(DevWork { step: barriers, ..*work });
    packer.flush()
}

/// Launches the packer's messages as often as they may block. The caller makes the last launch.
pub(super) fn launch_messages(packer: &mut Packer, p2p: &P2pArgs) -> Result<()> {
    // Each time that a peer fills or empties a FIFO, it sets the flag.
    let laps = |queue: &Queue| {
        let messages = &p2p.messages[queue.first_message as usize..queue.end_message as usize];
        let pieces = messages
            .iter()
            .map(|it| it.bytes.div_ceil((it.piece_bytes * queue.fifos).into()).max(1));
        pieces.sum::<u64>().div_ceil(queue.conn.depth.into())
    };
    packer.args.suspends = Suspends::WhenBlocked;
    for _ in 0..p2p.queues.iter().map(laps).sum::<u64>().min(MOST_RETRIES) {
        launch_and_wait(packer, |flags| &flags.after_messages, Packer::launch)?;
        packer.args.resumes = 1;
    }
    packer.args.suspends = Suspends::Never;
    Ok(())
}

/// Clears a flag, launches, and has the stream wait for the flag.
fn launch_and_wait<'a>(
    packer: &mut Packer<'a>,
    which: impl Fn(&StreamWaitFlags) -> &AtomicU64,
    launch: impl FnOnce(&mut Packer<'a>) -> Result<()>,
) -> Result<()> {
    let page = packer.comm.resources.node_page.as_ref().expect("time-sliced ranks share a page");
    let flag =
        page.0.on_gpu(which(&page.contents().wait_flags[packer.comm.rank as usize])) as *mut u64;
    // SAFETY: the flag is an aligned word of the pinned node page, which is freed only after the
    // launch that follows the wait.
    unsafe {
        packer.stream.write_value(flag, 0)?;
        launch(packer)?;
        packer.stream.wait_value(flag, 1)
    }
}
