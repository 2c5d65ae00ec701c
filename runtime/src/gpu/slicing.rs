//! How a plan uses FIFOs, and how a call is cut into its passes.
//!
//! Both ends of every FIFO must agree on all of it. So it depends only on the plan's shape and the
//! size of the call, and never on a rank's own steps or buffers.

use rcx_algorithms::Shape;
use rcx_algorithms::pipeline::WINDOW;
use rcx_kernels::gpu::abi::{Protocol, VECTOR};

use super::arena::ArenaLayout;
use super::region::Division;
use crate::types::channel::{Lane, NetFifoShape, Traffic};

/// On TCP, the rows of a message to the proxy, and the connections from one rank to another. A host with
/// few ranks needs more of both to keep its cores busy; one with many is faster with less.
const NET_SIZES: (u32, u32) = (64, 8);
const NET_SIZES_ON_FULL_HOST: (u32, u32) = (32, 4);
const FULL_HOST: u32 = 4;
/// On RDMA, NCCL's sizes in rows: 512 KiB for a step of a collective and 128 KiB for one of a send.
const RDMA_ROWS: (u32, u32) = (64, 16);
/// The rows of one slot of each CTA together. At a depth of 4 that is 16 MiB to a peer, which is what
/// NCCL has in flight on an adapter with four channels.
const RDMA_ROWS_OF_ALL_CTAS: u32 = 512;
/// RDMA needs no more threads, so connections only spread a peer's messages over the adapters.
const RDMA_CONNECTIONS: u32 = 4;
/// A shorter message costs more in system calls than sending it beside the others saves.
pub(super) const LEAST_NET_ROWS: u32 = 8;
/// The rows of a message with the LL protocol, at most.
const LL_NET_ROWS: u32 = 2;
/// Beyond this, a fence costs less than the proxy's unpacking of LL packets.
pub(super) const LARGEST_SMALL_CALL: usize = 16 << 10;
/// With more FIFOs than this, a rank's are kept small and few.
const FEW_FIFOS: u32 = 16;
/// The rows of scratch for all CTAs together.
const SCRATCH_ROWS: u32 = 2048;

#[derive(Clone, Copy, Debug)]
pub(super) struct Slicing {
    /// `None` if the FIFOs fit no region.
    pub division: Option<Division>,
    pub net: NetFifoShape,
    pub uses_network: bool,
    /// That of the regions, or LL if only messages to the proxy have flags.
    pub protocol: Protocol,
    most_ctas: u32,
    /// The bounds on a slice, in bytes.
    least_slice: u32,
    most_slice: u32,
    /// The passes that each CTA should get, so that stages overlap.
    passes_per_cta: u32,
}

/// Returns the shape of FIFOs through the proxy, for a rank that has this many at most each way.
pub(super) fn net_shape(
    layout: &ArenaLayout,
    traffic: Traffic,
    most_ctas: u32,
    fifos: u32,
    least_depth: u32,
) -> NetFifoShape {
    let has_few = fifos <= FEW_FIFOS;
    let all_fifos = if layout.has_rdma { 16 * FEW_FIFOS } else { 8 * FEW_FIFOS };
    let ctas = most_ctas.min(all_fifos / fifos.max(1)).max(1);
    let (rows, connections) = match (layout.has_rdma, traffic) {
        (true, Traffic::P2p) => (RDMA_ROWS.1, RDMA_CONNECTIONS),
        (true, _) => {
            (RDMA_ROWS.0.min(RDMA_ROWS_OF_ALL_CTAS / ctas.next_power_of_two()), RDMA_CONNECTIONS)
        }
        (false, _) if layout.team_size >= FULL_HOST => NET_SIZES_ON_FULL_HOST,
        (false, _) => NET_SIZES,
    };
    let (rows, stripes) = match has_few {
        true => (rows, (connections / ctas).clamp(1, 4)),
        false => (NET_SIZES_ON_FULL_HOST.0 / 2, 1),
    };
    // The kernel fills one slot of a stripe while the other is sent.
    let depth = (2 * stripes).max(4).max(least_depth).next_power_of_two();
    let slot_bytes = rows * layout.row_bytes;
    NetFifoShape { ctas, depth, slot_bytes, stripes, is_ll: false, lane: Lane::Only }
}

impl Slicing {
    /// `has_net_routes` says whether any pair of ranks has the proxy as its route, and `is_small`
    /// that the call has at most [`LARGEST_SMALL_CALL`] bytes in a block.
    pub fn new(shape: &Shape, layout: &ArenaLayout, has_net_routes: bool, is_small: bool) -> Self {
        let (row, width) = (layout.row_bytes, shape.widest_message);
        let region = layout.region(Traffic::Collectives);
        let least_depth = shape.pipeline_depth().next_power_of_two();
        let asked = match shape.protocol {
            rcx_algorithms::Protocol::LL if is_small || !has_net_routes => Protocol::LL,
            rcx_algorithms::Protocol::LL128 if layout.has_ll128 => Protocol::LL128,
            _ => Protocol::Simple,
        };
        let largest_slice = |division| region.largest_slice(division, width, layout.line_bytes);
        // Deeper FIFOs let a sender run further ahead, as long as their slots stay large.
        let choices = [(asked, 4, 16 * row), (asked, 1, 0), (Protocol::Simple, 1, 0)];
        let division = choices.into_iter().find_map(|(protocol, depth, bytes)| {
            let depth = least_depth.max(depth);
            let division = Division { fifos: shape.pipeline_fifos(), depth, protocol };
            (largest_slice(division) >= VECTOR.max(bytes / width)).then_some(division)
        });
        let uses_network = has_net_routes || (layout.team_size > 1 && division.is_none());

        let mut net = net_shape(
            layout,
            Traffic::Collectives,
            layout.plan_ctas,
            shape.most_incoming,
            least_depth,
        );
        if asked == Protocol::LL && is_small {
            let (ctas, slot_bytes) = (net.ctas.min(2), LL_NET_ROWS * row);
            let depth = least_depth.max(2);
            net = NetFifoShape { ctas, depth, slot_bytes, stripes: 1, is_ll: true, ..net };
        }
        net.slot_bytes = net.slot_bytes.max(width * VECTOR);
        let most_ctas = if uses_network { net.ctas } else { layout.plan_ctas };
        let in_region = division.filter(|_| layout.team_size > 1);
        let in_net_slot = (uses_network || in_region.is_none()).then_some(net.slot_bytes / width);
        let in_scratch = SCRATCH_ROWS / most_ctas * row / (WINDOW * shape.scratch_chunks).max(1);
        let limits = in_region.map(largest_slice).into_iter().chain(in_net_slot);
        let most = whole_units(limits.fold(in_scratch, u32::min));
        let protocol = match in_region.map(|it| it.protocol) {
            Some(Protocol::Simple) | None if uses_network && net.is_ll => Protocol::LL,
            protocol => protocol.unwrap_or_default(),
        };
        let least = match uses_network {
            true => LEAST_NET_ROWS * row / width,
            false => row / (width * shape.most_incoming).min(128),
        };
        let passes = if uses_network { 2 } else { 1 };
        Self {
            division,
            net,
            uses_network,
            protocol,
            most_ctas,
            least_slice: least.clamp(VECTOR, most),
            most_slice: most,
            passes_per_cta: passes,
        }
    }

    /// Returns the bytes in a slice, the passes and the CTAs for chunks of this size.
    pub fn cut(&self, chunk_bytes: u64) -> (u32, u32, u32) {
        let even = chunk_bytes.div_ceil((self.most_ctas * self.passes_per_cta).into());
        let slice =
            even.max(self.least_slice.into()).next_power_of_two().min(self.most_slice.into());
        let passes = chunk_bytes.div_ceil(slice) as u32;
        (slice as u32, passes, passes.min(self.most_ctas))
    }
}

/// Rounds down to whole cache lines, or else whole vectors, but to one vector at least.
fn whole_units(bytes: u32) -> u32 {
    let unit = if bytes >= 128 { 128 } else { VECTOR };
    (bytes / unit * unit).max(VECTOR)
}

#[cfg(test)]
mod tests {
    use rcx_algorithms::{NodeMap, RdmaSpeed};

    use super::super::config::KernelConfig;
    use super::super::config::tests::infos;
    use super::*;
    use crate::topology::Distance;

    /// The CTAs, KiB in a slot and stripes, for a collective and for sends, on two hosts.
    fn shapes(per_host: u8, rdma: Option<RdmaSpeed>) -> [(u32, u32, u32); 2] {
        let (infos, nodes) = (infos(0..2 * per_host, false), NodeMap::uniform(2, per_host.into()));
        let config = KernelConfig::new(&infos, &nodes, 0, |_, _| Some(Distance::Nvl), rdma);
        let layout = ArenaLayout::new(&config, &nodes, (512, 32));
        [(Traffic::Collectives, layout.plan_ctas), (Traffic::P2p, layout.p2p_ctas)]
            .map(|(traffic, ctas)| net_shape(&layout, traffic, ctas, per_host.into(), 2))
            .map(|it| (it.ctas, it.slot_bytes >> 10, it.stripes))
    }

    #[test]
    fn slots_follow_the_transport() {
        let rdma = Some(RdmaSpeed { of_rank: 400_000, of_host: 3_200_000 });
        assert_eq!([shapes(1, None), shapes(8, None)], [[(4, 512, 2); 2], [(4, 256, 1); 2]]);
        assert_eq!(shapes(1, rdma), [(8, 512, 1), (8, 128, 1)]);
        assert_eq!(shapes(8, rdma), [(16, 256, 1), (8, 128, 1)]);
    }
}
