//! Calls on device memory for ranks whose kernels cannot reach each other, as on several hosts.
//!
//! A call waits for its stream, runs on copies in host memory, and is complete when it returns.

use std::ops::Range;
use std::time::Duration;

use rcx_algorithms::Memory;
use rcx_kernels::gpu::{self, Event, StreamRef};

use crate::comm::Prepared;
use crate::{Call, Error, Factor, Operation, Reduction, Result, Stream, log, wait};

const POLL: Duration = Duration::from_micros(20);

pub(crate) struct Relay {
    gpu: gpu::Gpu,
    reached: Event,
    /// Why the kernels cannot be used.
    reason: String,
    is_first_rank: bool,
}

/// One call's copies.
pub(crate) struct Relayed<'a> {
    relay: &'a Relay,
    stream: Stream,
    /// The same call on the copies.
    pub(crate) on_host: Prepared,
    downloads: Vec<Transfer>,
    uploads: Vec<Transfer>,
    _memory: Vec<Vec<u8>>,
}

#[derive(Clone, Copy)]
struct Transfer {
    device: *mut u8,
    host: *mut u8,
    bytes: usize,
}

impl Transfer {
    fn part(self, range: Range<usize>) -> Self {
        let (device, host) =
            (self.device.wrapping_add(range.start), self.host.wrapping_add(range.start));
        Self { device, host, bytes: range.len() }
    }
}

impl Relay {
    pub(super) fn new(gpu: gpu::Gpu, reason: String, rank: u32) -> Result<Self> {
        Ok(Self { gpu, reached: gpu.event()?, reason, is_first_rank: rank == 0 })
    }

    /// Makes room for the copies, and moves no data yet.
    pub(crate) fn prepare(&self, prepared: &Prepared) -> Result<Relayed<'_>> {
        let Prepared { call, file, bytes: [input_bytes, output_bytes], .. } = prepared;
        let reason = &self.reason;
        // SAFETY: whoever submits a call vouches for its stream.
        if unsafe { StreamRef::from_raw(self.gpu, call.stream.0) }.capture()?.is_some() {
            return Err(Error::usage(format!(
                "{reason}, so calls go through host memory and cannot be captured into a graph; \
                 make them outside it"
            )));
        }
        if self.is_first_rank {
            log::warn_once(format_args!("{reason}, so GPU calls block and go through host memory"));
        }
        let mut memory = Vec::new();
        let mut mirror = |device: *const u8, bytes: usize| -> Result<Transfer> {
            let mut room: Vec<u8> = Vec::new();
            room.try_reserve_exact(bytes).map_err(|_| {
                Error::system(&format!("allocate {bytes} bytes"), nix::Error::ENOMEM)
            })?;
            let host = if device.is_null() { std::ptr::null_mut() } else { room.as_mut_ptr() };
            memory.push(room);
            Ok(Transfer { device: device.cast_mut(), host, bytes })
        };

        // A custom file decides for itself what it reads and writes, and whether it works in place.
        let is_custom = file.as_ref().is_some_and(|it| it.is_custom());
        let (input, output) = match is_custom && std::ptr::eq(call.input, call.output) {
            true => mirror(call.input, *input_bytes.max(output_bytes)).map(|both| (both, both))?,
            false => (mirror(call.input, *input_bytes)?, mirror(call.output, *output_bytes)?),
        };
        let (mut downloads, mut uploads) = (vec![input], vec![output]);
        downloads.extend(is_custom.then_some(output));
        let mut on_host =
            Call { input: input.host, output: output.host, stream: Stream::NULL, ..call.clone() };
        let element = call.data_type.size();
        match &mut on_host.operation {
            Operation::Collective(details) => {
                let mut redirect = |address: *const u8, bytes| {
                    mirror(address, bytes).inspect(|&it| downloads.push(it)).map(|it| it.host)
                };
                if !details.bias.is_null() {
                    details.bias = redirect(details.bias, *output_bytes)?;
                }
                if let Reduction::PreMulSum(Factor::At(address)) = &mut details.reduction {
                    *address = redirect(*address as *const u8, element)? as usize;
                }
            }
            Operation::AllToAllV(pieces) => {
                // The gaps between pieces are not the call's to touch.
                let part = |whole: Transfer, offset: usize, count: usize| {
                    (count > 0).then(|| whole.part(offset * element..(offset + count) * element))
                };
                downloads = pieces
                    .iter()
                    .filter_map(|it| part(input, it.input_offset, it.input_count))
                    .collect();
                uploads = pieces
                    .iter()
                    .filter_map(|it| part(output, it.output_offset, it.output_count))
                    .collect();
            }
            Operation::Send { .. } | Operation::Receive { .. } => {}
        }
        let on_host = Prepared {
            call: on_host,
            memory: Memory::Host,
            file: file.clone(),
            bytes: prepared.bytes,
        };
        Ok(Relayed {
            relay: self,
            stream: call.stream,
            on_host,
            downloads,
            uploads,
            _memory: memory,
        })
    }
}

impl Relayed<'_> {
    /// Fills the copies, runs `work` on them, and returns the results to the device.
    ///
    /// # Safety
    /// The calls' buffers and streams are valid.
    pub(crate) async unsafe fn around<'a>(
        calls: impl Iterator<Item = &'a Relayed<'a>> + Clone,
        work: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            for call in calls.clone() {
                // A copy would block behind the program's kernels, deaf to an abort.
                call.catch_up().await?;
                call.copy(call.downloads.iter().map(|it| (it.host, it.device, it.bytes)))?;
            }
            work.await?;
            calls.into_iter().try_for_each(|call| {
                call.copy(call.uploads.iter().map(|it| (it.device, it.host, it.bytes)))
            })
        }
    }

    async unsafe fn catch_up(&self) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        unsafe { StreamRef::from_raw(self.relay.gpu, self.stream.0) }
            .record(&self.relay.reached, false)?;
        while !self.relay.reached.is_reached()? {
            wait::sleep(POLL).await;
        }
        Ok(())
    }

    /// Blocks, so that the host's copies cannot be freed while the driver still uses them.
    unsafe fn copy(
        &self,
        mut copies: impl Iterator<Item = (*mut u8, *mut u8, usize)>,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the stream and the device's side, and the host's is ours.
        unsafe {
            let stream = StreamRef::from_raw(self.relay.gpu, self.stream.0);
            let enqueued = copies.try_for_each(|(to, from, bytes)| stream.copy(to, from, bytes));
            Ok(stream.synchronize().and(enqueued)?)
        }
    }
}
