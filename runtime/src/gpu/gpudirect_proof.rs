//! Proves a GPUDirect route: each adapter, connected to itself, moves known data into device memory
//! and out of it. Registration alone proves nothing, since ACS or an IOMMU can misdirect the data.

use std::sync::Arc;
use std::time::Duration;

use rcx_kernels::gpu::{Gpu, Stream};

use super::user_buffers;
use crate::base::os::SharedMemory;
use crate::base::wait;
use crate::transport::net::poll_often;
use crate::transport::{Completion, GPU_OFFSET, GpuMemory, GpuRoute, NetComm, NetMemory, Rails};

/// Many packets, and more than one of the GPU's small pages.
const BYTES: usize = 96 << 10;
/// The second round uses the same memory, which shows a route that gives the first one's data again.
const ROUNDS: usize = 2;
const TIME_TO_PROVE: Duration = Duration::from_secs(10);

/// Returns the route's adapters that fail, with the causes. Only if `reads` do they also send from
/// device memory.
pub(super) async fn prove(
    gpu: Gpu,
    rails: &dyn Rails,
    route: &GpuRoute,
    reads: bool,
) -> Vec<(usize, String)> {
    let bytes = route.adapters.len() * BYTES;
    let memory = (gpu.stream())
        .and_then(|stream| Ok((GpuMemory::allocate(gpu, bytes, route.clone(), None)?, stream)))
        .map_err(|it| it.to_string());
    user_buffers::sweep();
    let prove_one = async |(index, &adapter): (usize, &usize)| {
        let proof = async {
            let memory = memory.as_ref().map_err(String::clone)?;
            prove_adapter(rails, adapter, memory, index * BYTES, reads).await
        };
        let outcome = wait::timeout(TIME_TO_PROVE, proof).await;
        let late = || Err(format!("no data arrived in {TIME_TO_PROVE:?}"));
        outcome.unwrap_or_else(late).err().map(|cause| (adapter, cause))
    };
    let failures = wait::join_all(route.adapters.iter().enumerate().map(&prove_one)).await;
    failures.into_iter().flatten().collect()
}

/// Uses the [`BYTES`] of device memory at `offset`.
async fn prove_adapter(
    rails: &dyn Rails,
    adapter: usize,
    (memory, stream): &(Arc<GpuMemory>, Stream),
    offset: usize,
    reads: bool,
) -> Result<(), String> {
    let mut ends = rails.loop_back(adapter).await.map_err(|it| it.to_string())?;
    let (mapping, _) = SharedMemory::create(c"rcx-net", BYTES).map_err(|it| it.to_string())?;
    let host = Arc::new(NetMemory { mapping: Arc::new(mapping), file: None });
    for (end, uses_gpu) in ends.iter_mut().zip([reads, true]) {
        end.register(&host).map_err(|it| it.to_string())?;
        if uses_gpu {
            end.register_gpu(memory).map_err(|it| it.to_string())?;
        }
    }
    let (on_host, start) = (host.mapping.at::<u8>(0), GPU_OFFSET + offset);
    let pattern = |seed: usize| Vec::from_iter((0..BYTES).map(|it| (it % 251 + seed) as u8));
    let mut found = vec![0; BYTES];
    memory.upload(offset, &found, stream)?;
    for round in 0..ROUNDS {
        let data = pattern(2 * round + 1);
        // SAFETY: the mapping has this size, and no request is open.
        unsafe { on_host.copy_from(data.as_ptr(), BYTES) };
        transfer(&mut ends, [0, start]).await?;
        memory.download(offset, &mut found, stream)?;
        if found != data {
            return Err("what it writes to the GPU arrives wrong or late".into());
        }
        if reads {
            let data = pattern(2 * round + 2);
            memory.upload(offset, &data, stream)?;
            transfer(&mut ends, [start, 0]).await?;
            // SAFETY: the mapping has this size, and no request is open while the slice lives.
            if unsafe { std::slice::from_raw_parts(on_host, BYTES) } != data {
                return Err("what it reads from the GPU is wrong or stale".into());
            }
        }
    }
    Ok(())
}

/// Moves [`BYTES`] from the first offset to the second.
async fn transfer(ends: &mut [Box<dyn NetComm>; 2], offsets: [usize; 2]) -> Result<(), String> {
    for (end, start) in ends.iter_mut().zip(offsets) {
        // SAFETY: the proof uses these ranges again only once both requests have ended.
        unsafe { end.post(start..start + BYTES) };
    }
    let mut open = Vec::from_iter(ends);
    let mut failure = None;
    poll_often(|| {
        open.retain_mut(|end| match end.test() {
            Ok(Completion::Pending(_)) => true,
            Ok(Completion::Done(_)) => false,
            Ok(Completion::Closed) => failure.replace("the connection closed".into()).is_some(),
            Err(cause) => failure.replace(cause.to_string()).is_some(),
        });
        failure.take().map(Err).or(open.is_empty().then_some(Ok(())))
    })
    .await
}
