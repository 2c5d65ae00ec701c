//! Gets a rank's registered memory mapped by its peers, at the first call on it.
//!
//! The owner connects to each peer's service thread. That never calls the driver, so it hands the
//! socket to a new thread. The peer's program takes no part: it may be ahead, behind, or only
//! replaying graphs. Descriptors go one at a time, since a range may have thousands of segments.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use rcx_kernels::gpu::abi::RegRef;
use rcx_kernels::gpu::{Gpu, Imported, IpcHandle};
use serde::{Deserialize, Serialize};

use super::freeing;
use super::memory::{Export, Source};
use super::resources::ResourceRef;
use crate::base::os::spawn_thread;
use crate::base::{log, wait};
use crate::bootstrap::ControlSocket;
use crate::control::CommShared;

/// For each step. A peer's driver may be waiting for a kernel that waits for the owner's call.
const TIME_TO_ANSWER: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct Offer {
    owner: u32,
    entry: u32,
    generation: u32,
    memory: Memory,
}

#[derive(Serialize, Deserialize)]
enum Memory {
    /// The peer is in the owner's process, and can use its address.
    At(u64),
    Legacy(Vec<u8>),
    /// The bytes in all. The size and the descriptor of each segment follow, once the peer has
    /// answered the one before.
    Segments(usize),
}

/// Returns once each peer has mapped the export or has failed to. Calls on it are then staged.
pub(super) async fn offer(shared: &CommShared, export: &Export, entry: RegRef) {
    let (peers, Some(source)) = (shared.peers(), export.source()) else { return };
    let others = (0..peers.size()).filter(|&it| it != peers.rank);
    let offer_and_log = async |peer| {
        if let Err(cause) = offer_to(peer, shared, (export, &source), entry).await {
            let [own, other] = [peers.rank, peer].map(|it| peers.name(it));
            log::info(format_args!("{other} has not mapped a registered buffer of {own}: {cause}"));
        }
    };
    wait::join_all(others.map(&offer_and_log)).await;
}

async fn offer_to(
    peer: u32,
    shared: &CommShared,
    (export, source): (&Export, &Source),
    RegRef { entry, generation, .. }: RegRef,
) -> io::Result<()> {
    let owner = shared.peers().rank;
    let [own, other] = [owner, peer].map(|it| shared.peers().info(it));
    let is_here = own.process() == other.process();
    let is_same_gpu = own.locality.bus_id() == other.locality.bus_id();
    let (memory, segments) = match source {
        // Enabling peer access covers legacy memory only.
        Source::Legacy(..) if is_here => (Memory::At(export.range.start), &[][..]),
        _ if is_here && is_same_gpu => (Memory::At(export.range.start), &[][..]),
        Source::Legacy(_, handle) => {
            (Memory::Legacy(handle.iter().flat_map(|it| it.0).collect()), &[][..])
        }
        Source::Segments(all) => (Memory::Segments(all.iter().map(|it| it.bytes).sum()), &all[..]),
    };
    let socket = in_time(shared.connector(None).offer_gpu_memory(peer)).await?;
    let answer =
        async || in_time(socket.receive::<Result<(), String>>()).await?.map_err(io::Error::other);
    socket.send(&Offer { owner, entry, generation, memory }).await?;
    for segment in segments {
        socket.send(&segment.bytes).await?;
        socket.send_file(segment.export().map_err(io::Error::other)?.as_fd()).await?;
        answer().await?;
    }
    answer().await
}

/// Maps what the peer on this socket offers, on a new thread.
pub(super) fn accept(resources: ResourceRef, socket: ControlSocket) {
    let map_and_enter = async move |socket: &ControlSocket| {
        let Offer { owner, entry, generation, memory } = in_time(socket.receive()).await?;
        let mapped = map(resources.arena.gpu(), memory, socket).await?;
        let place = (owner as usize, entry as usize);
        let accepted =
            resources.with_reg_table(|table, page| table.accept(page, place, generation, mapped));
        // The offer may have been withdrawn meanwhile, or have replaced a mapping.
        freeing::registry().unmap_withdrawn();
        // The owner's answer may let the program end the communicator, and free its memory.
        drop(resources);
        accepted.transpose().map(drop).map_err(io::Error::other)
    };
    // If no thread can be started, the socket closes, which tells the owner.
    let _ = spawn_thread("rcx/map", move || {
        wait::block_on(async {
            let outcome = map_and_enter(&socket).await.map_err(|it| it.to_string());
            let _ = socket.send(&outcome).await;
        })
    });
}

async fn map(
    gpu: Gpu,
    memory: Memory,
    socket: &ControlSocket,
) -> io::Result<(u64, Option<Imported>)> {
    let imported = match memory {
        Memory::At(address) => return Ok((address, None)),
        Memory::Legacy(handle) => {
            let handle = IpcHandle(handle[..].try_into().map_err(io::Error::other)?);
            gpu.import(handle).map_err(io::Error::other)?
        }
        Memory::Segments(mut left) => {
            let mut imported = gpu.reserve_for_import(left).map_err(io::Error::other)?;
            while left > 0 {
                let bytes: usize = in_time(socket.receive()).await?;
                left = left.checked_sub(bytes).ok_or(io::ErrorKind::InvalidData)?;
                let file = in_time(socket.receive_file()).await?;
                imported.append(file.as_fd(), bytes).map_err(io::Error::other)?;
                socket.send(&Ok::<(), String>(())).await?;
            }
            imported
        }
    };
    Ok((imported.as_ptr() as u64, Some(imported)))
}

async fn in_time<T>(step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    wait::timeout(TIME_TO_ANSWER, step).await.ok_or(io::ErrorKind::TimedOut)?
}
