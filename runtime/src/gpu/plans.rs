//! The executor's cache of plans that are ready for the kernel. A rank builds only its own part of
//! each.

use std::collections::HashMap;

use bytemuck::cast_slice;
use rcx_algorithms::pipeline::{FifoEnd, Pipeline, Variant, WINDOW};
use rcx_algorithms::{Algorithm, Collective, Shape};
use rcx_kernels::gpu::abi::{CACHED_CONNS, CONN_BYTES, DevConn, DevWork, Path, PlanWork, VECTOR};

use super::conns::{Conns, FifoRequest};
use super::plan_store::Stored;
use super::plan_tables;
use super::setup::DeviceComm;
use super::slicing::{LARGEST_SMALL_CALL, Slicing};
use crate::base::log;
use crate::base::os::lock;
use crate::control::CommShared;
use crate::types::channel::Traffic;
use crate::{Call, CollectiveCall, Error, Reduction, Result, Signature};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct PlanKey {
    algorithm: Algorithm,
    collective: Collective,
    root: u32,
    variant: Variant,
    is_small: bool,
}

pub(super) struct GpuPlan {
    /// An index into [`Plans::stored`].
    pub stored: usize,
    pub is_custom: bool,
    /// Whether a buffer is longer than one block.
    has_many_blocks: bool,
    shape: Shape,
    slicing: Slicing,
    /// What does not depend on the call.
    work: PlanWork,
}

#[derive(Default)]
pub(super) struct Plans {
    known: HashMap<PlanKey, GpuPlan>,
    pub stored: Vec<Stored>,
}

impl PlanKey {
    /// `None` for a direct path.
    pub fn new(
        comm: &DeviceComm,
        call: &Call,
        details: &CollectiveCall,
        algorithm: &Algorithm,
    ) -> Option<Self> {
        if matches!(algorithm, Algorithm::OneShot | Algorithm::TwoShot) {
            return None;
        }
        let divides = details.reduction == Reduction::Avg && call.data_type.is_integer();
        let variant = Variant {
            in_place: call.is_in_place(comm.rank, comm.layout.ranks),
            scales: matches!(details.reduction, Reduction::PreMulSum(_)),
            finishes: divides || !details.bias.is_null(),
        };
        Some(Self {
            algorithm: algorithm.clone(),
            collective: details.collective,
            root: details.root,
            variant,
            is_small: call.count * call.data_type.size() <= LARGEST_SMALL_CALL,
        })
    }
}

impl Plans {
    pub fn get(&self, key: &PlanKey) -> Option<&GpuPlan> {
        self.known.get(key)
    }

    /// Builds the plan, and makes the connections that it lacks.
    pub async fn add(
        &mut self,
        key: PlanKey,
        comm: &DeviceComm,
        conns: &mut Conns,
        shared: &CommShared,
        call: Option<Signature>,
    ) -> Result<&GpuPlan> {
        let PlanKey { algorithm, collective, root, variant, is_small } = &key;
        let peers = shared.peers();
        if let Algorithm::File(file) = algorithm
            && variant.in_place
            && file.depends_on_placement()
        {
            return Err(Error::usage(format!(
                "{algorithm} claims both placements, but in place it reads chunks that it has \
                 overwritten; pass separate buffers, or give the file outofplace=\"0\""
            )));
        }
        let pipeline =
            Pipeline::new(algorithm, (*collective, *root), &peers.nodes, peers.rank, *variant);
        let pipeline = pipeline.expect("a direct path has no key");
        let slicing =
            Slicing::new(&pipeline.shape, &comm.layout, comm.routes.uses_network(peers), *is_small);
        if slicing.uses_network && conns.proxy.is_none() {
            conns.proxy = Some(comm.start_proxy(shared)?);
            if peers.rank == 0 {
                log::warn(format_args!(
                    "{algorithm} has too many channels between two ranks for the GPU's memory, so its \
                     data goes through sockets; use a file with fewer channels for speed"
                ));
            }
        }

        let mut fifos: Vec<DevConn> = Vec::new();
        for region in
            pipeline.fifos.chunk_by(|a, b| (a.is_send, a.far.peer) == (b.is_send, b.far.peer))
        {
            let most_messages = region.iter().map(|it| it.messages_per_pass).max().unwrap_or(0);
            for (index, &FifoEnd { is_send, far, messages_per_pass, .. }) in (0..).zip(region) {
                let (traffic, Slicing { division, net, .. }) = (Traffic::Collectives, slicing);
                let request =
                    FifoRequest { peer: far.peer, is_send, traffic, index, division, net };
                conns.connect(comm, shared, call, request).await?;
                let conn = conns.describe(comm, shared, request);
                let region_messages_per_pass =
                    if conn.is_proxied { messages_per_pass } else { most_messages };
                fifos.push(DevConn { messages_per_pass, region_messages_per_pass, ..conn });
            }
        }

        let tables = plan_tables::encode(&pipeline, &fifos, peers.size());
        let stored =
            lock(&comm.resources.plan_store).add(&[&tables, cast_slice(&fifos)].concat())?;
        self.stored.push(stored);
        let is_custom = matches!(algorithm, Algorithm::File(file) if file.is_custom());
        let plan = GpuPlan {
            stored: self.stored.len() - 1,
            is_custom,
            has_many_blocks: is_custom || collective.blocks(peers.size()) > 1,
            shape: pipeline.shape,
            slicing,
            work: PlanWork {
                tables: stored.address,
                table_bytes: tables.len() as u32,
                fifos: fifos.len() as u32,
                protocol: slicing.protocol,
                ..PlanWork::default()
            },
        };
        Ok(self.known.entry(key).insert_entry(plan).into_mut())
    }
}

impl GpuPlan {
    /// Completes a work item whose buffers and arithmetic are set. It may allocate scratch.
    pub fn shape_work(&self, work: &mut DevWork, comm: &DeviceComm) -> Result<()> {
        let (chunks, vector) = (u64::from(self.shape.chunks_per_block), u64::from(VECTOR));
        // Chunks of whole vectors leave a block's last ones short. That is safe unless a value may
        // end in another chunk than it came from, as in a custom file.
        let unit = if self.is_custom || chunks == 1 { 1 } else { vector };
        let chunk_bytes = work.bytes.div_ceil(chunks).next_multiple_of(unit);
        let (slice_bytes, passes, ctas) = self.slicing.cut(chunk_bytes);

        let block_starts = if self.has_many_blocks { work.bytes } else { 0 };
        let chunk_starts = if chunks > 1 { chunk_bytes } else { 0 };
        let is_aligned =
            (work.input | work.output | block_starts | chunk_starts).is_multiple_of(vector);
        let last_chunk = work.bytes.saturating_sub((chunks - 1) * chunk_bytes);
        let conn_bytes =
            if self.work.fifos > CACHED_CONNS { self.work.fifos * CONN_BYTES } else { 0 };
        let (scratch, scratch_stride) =
            comm.plan_scratch(WINDOW * self.shape.scratch_chunks * slice_bytes + conn_bytes)?;

        (work.path, work.ctas) = (Path::Plan, ctas);
        work.plan = PlanWork {
            scratch,
            scratch_stride,
            chunk_bytes,
            aligned_bytes: if is_aligned { last_chunk / vector * vector } else { 0 },
            slice_bytes,
            passes,
            ..self.work
        };
        Ok(())
    }
}
