//! Maps the arenas of a rank's team during set-up, and tests that peer access works. A team is the
//! ranks of a host, up to `LARGEST_TEAM`, and an arena is the device memory that a rank's peers
//! map.
//!
//! A driver may grant a mapping through which nothing arrives, as with ACS or an IOMMU. So each
//! rank's kernel reads a token from each peer's arena and writes it back beside it, where the peer
//! looks for it.

use std::collections::HashMap;
use std::mem::offset_of;
use std::os::fd::AsFd;
use std::time::Duration;

use bytemuck::cast_slice_mut;
use rcx_kernels::gpu::abi::{KernelArgs, LineTest};
use rcx_kernels::gpu::{Export, IpcHandle, Kernel};
use serde::{Deserialize, Serialize};

use super::arena::ArenaLayout;
use super::config::KernelConfig;
use super::resources::{ResourceRef, Resources};
use crate::Result;
use crate::base::os::lock;
use crate::base::wait;
use crate::control::CommShared;
use crate::types::channel::ChannelId;

const TOKEN: u64 = u64::from_le_bytes(*b"rcx peer");
const POLL: Duration = Duration::from_micros(100);
/// Each descriptor in transit takes a socket.
const FILES_AT_ONCE: usize = 16;

/// What a rank tells the others about its arena.
#[derive(Serialize, Deserialize)]
pub(super) struct ArenaInfo {
    address: u64,
    bytes: usize,
    /// A legacy IPC handle. Without one, the peers get a file descriptor.
    handle: Option<Vec<u8>>,
}

pub(super) struct Team<'a> {
    pub config: &'a KernelConfig,
    pub layout: &'a ArenaLayout,
    pub resources: &'a Resources,
    pub shared: &'a CommShared,
}

/// This GPU's address for each arena that it could map, and the first failure to map one.
#[derive(Default)]
pub(super) struct Mapped {
    pub arenas: HashMap<u32, u64>,
    pub problem: Option<String>,
    /// The resources of the peers in this process.
    pub neighbours: Vec<ResourceRef>,
}

impl Team<'_> {
    /// Clears the arena, and exports it if any peer is to map it.
    pub fn publish(&self) -> Result<(ArenaInfo, Option<Export>)> {
        let Resources { arena, side_stream, .. } = self.resources;
        arena.fill(0, arena.bytes(), side_stream)?;
        arena.upload(self.layout.probe_offset as usize, &TOKEN.to_ne_bytes(), side_stream)?;
        let export = (!self.config.p2p_peers.is_empty()).then(|| arena.export()).transpose()?;
        let handle =
            if let Some(Export::Handle(handle)) = &export { Some(handle.0.to_vec()) } else { None };
        Ok((ArenaInfo { address: arena.as_ptr() as u64, bytes: arena.bytes(), handle }, export))
    }

    /// `infos` are those of all ranks. A peer that cannot be mapped is no error.
    pub async fn map(&self, infos: &[ArenaInfo], own: Option<Export>) -> Result<Mapped> {
        let connector = self.shared.connector(None);
        if let Some(Export::File(file)) = own {
            for peers in self.config.p2p_peers.chunks(FILES_AT_ONCE) {
                wait::try_join(
                    peers
                        .iter()
                        .map(|&it| connector.send_file(it, ChannelId::GpuArena, file.as_fd())),
                )
                .await?;
            }
        }
        let mut mapped = Mapped::default();
        for &peer in &self.config.p2p_peers {
            let info = &infos[peer as usize];
            let export = match info.handle.as_deref().and_then(|it| it.try_into().ok()) {
                Some(handle) => Export::Handle(IpcHandle(handle)),
                None => Export::File(connector.receive_file(peer, ChannelId::GpuArena).await?),
            };
            match self.map_one(peer, info, export, &mut mapped.neighbours) {
                Ok(address) => _ = mapped.arenas.insert(peer, address),
                Err(error) => {
                    _ = mapped
                        .problem
                        .get_or_insert(format!("no access to the GPU of rank {peer} ({error})"))
                }
            }
        }
        Ok(mapped)
    }

    fn map_one(
        &self,
        peer: u32,
        info: &ArenaInfo,
        export: Export,
        neighbours: &mut Vec<ResourceRef>,
    ) -> Result<u64> {
        let (gpu, peers) = (self.resources.arena.gpu(), self.shared.peers());
        let is_here = peers.info(peer).process() == peers.info(peers.rank).process();
        if let Some(theirs) = is_here.then(|| Resources::with_arena_at(info.address)).flatten() {
            let their_gpu = theirs.arena.gpu();
            neighbours.push(theirs);
            if their_gpu != gpu {
                // This also covers the buffers that the peer registers.
                gpu.enable_access_to(&their_gpu)?;
            }
            if their_gpu == gpu || matches!(export, Export::Handle(_)) {
                return Ok(info.address);
            }
        }
        let imported = match export {
            Export::File(file) => gpu.import_file(file.as_fd(), info.bytes),
            Export::Handle(handle) => gpu.import(handle),
        }?;
        let address = imported.as_ptr() as u64;
        lock(&self.resources.imports).push(imported);
        Ok(address)
    }

    /// Copies each mapped peer's token. The kernel waits for nobody.
    pub async fn probe(&self, kernel: &Kernel, mapped: &Mapped) -> Result<()> {
        if mapped.arenas.is_empty() {
            return Ok(());
        }
        let own = self.config.team.partition_point(|&it| it < self.shared.peers().rank) as u64;
        let tokens =
            mapped.arenas.values().map(|arena| arena + u64::from(self.layout.probe_offset));
        let pairs: Vec<[u64; 2]> = tokens.map(|token| [token + 8 * (1 + own), token]).collect();
        self.run(kernel, KernelArgs::probe(&pairs)).await
    }

    /// Returns whether the lines of the LL128 protocol arrive whole from the rank before. All ranks
    /// call it together, with peer access throughout. The kernel gives up on a peer that is late.
    pub async fn test_lines(&self, kernel: &Kernel, mapped: &Mapped) -> Result<bool> {
        let (Resources { arena, side_stream, .. }, offset) =
            (self.resources, self.layout.line_test_offset);
        let (rank, ranks) = (self.shared.peers().rank, self.layout.ranks);
        let [next, previous] = [rank + 1, rank + ranks - 1].map(|it| mapped.arenas[&(it % ranks)]);
        let tests = [arena.as_ptr() as u64, next, previous].map(|it| it + u64::from(offset));
        self.run(kernel, KernelArgs::line_test(tests)).await?;
        let mut passed = [0; 4];
        arena.download(offset as usize + offset_of!(LineTest, passed), &mut passed, side_stream)?;
        Ok(u32::from_ne_bytes(passed) == kernel.warps_per_cta)
    }

    /// The launch may use only the arenas.
    async fn run(&self, kernel: &Kernel, args: KernelArgs) -> Result<()> {
        let (stream, done) =
            (self.resources.side_stream.as_ref(), self.resources.arena.gpu().event()?);
        // SAFETY: the addresses lie in arenas that stay mapped until the resources are freed.
        unsafe { kernel.launch(&args, stream, false) }?;
        stream.record(&done, false)?;
        while !done.is_reached()? {
            wait::sleep(POLL).await;
        }
        Ok(())
    }

    /// After all have probed: returns a bit for each member of the team whose copy has arrived.
    pub fn arrivals(&self) -> Result<u64> {
        let mut words = vec![0u64; self.config.team.len()];
        let Resources { arena, side_stream, .. } = self.resources;
        arena.download(
            self.layout.probe_offset as usize + 8,
            cast_slice_mut(&mut words),
            side_stream,
        )?;
        Ok((0..).zip(&words).fold(0, |bits, (index, &it)| bits | u64::from(it == TOKEN) << index))
    }
}
