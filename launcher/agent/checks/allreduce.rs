//! One rank of an allreduce: over one rail between two hosts, or at last over the hosts that passed.
//! `run` is called in the agent, and `report` in the worker process.

use std::time::Duration;

use rcx_runtime::{Collective, Communicator, DataType, Reduction, UniqueId};

use super::worker::{WorkerSocket, WorkerTask};
use crate::protocol::checks::CheckConfig;
use crate::protocol::readings::Reduced;
use crate::protocol::{EnvChanges, IdBytes};
use crate::workload::{BufferLocation, Case, Workload, failed, timing};

const BYTES: u64 = 1 << 20;
const DEEP_BYTES: u64 = 32 << 20;
/// The best counts, since noise only ever slows one down.
const TIMINGS: u32 = 3;
/// After this long the library fails the call and names the rank that it waited for.
const STALL_TIMEOUT: &str = "20s";
const LIMIT: Duration = Duration::from_secs(300);
/// These variables name files on the head, which a health check does not send to the hosts.
const PATHS: [&str; 3] = ["RCX_ALGO_DIR", "MSCCL_ALGO_DIR", "RCX_TOPOLOGY"];

pub fn run(
    config: &CheckConfig,
    id: IdBytes,
    rank: u32,
    size: u32,
    rail: Option<String>,
) -> Result<Reduced, String> {
    let bytes = if config.is_deep { DEEP_BYTES } else { BYTES };
    let mut changes = library_settings(config);
    changes.push(("RCX_STALL_TIMEOUT".into(), Some(STALL_TIMEOUT.into())));
    if let Some(port) = rail {
        changes.push(("RCX_NET".into(), Some("verbs".into())));
        changes.push(("NCCL_IB_HCA".into(), Some(format!("={port}").into())));
    }
    let mut child =
        WorkerSocket::start(config, changes, &WorkerTask::Reduce { id, rank, size, bytes })
            .map_err(|error| format!("cannot start a process: {error}"))?;
    child.receive("the allreduce", Some(LIMIT)).flatten()
}

/// The variables for a worker that creates a communicator.
pub fn library_settings(config: &CheckConfig) -> EnvChanges {
    let network = &config.network;
    let ports = network.ports.as_ref().map(|it| format!("{}-{}", it.start(), it.end()));
    let set = [("RCX_IFACE", network.interface.clone()), ("RCX_PORTS", ports)];
    let all = set.into_iter().chain(PATHS.map(|name| (name, None)));
    all.map(|(name, value)| (name.into(), value.map(Into::into))).collect()
}

pub fn report(parent: &WorkerSocket, id: IdBytes, rank: u32, size: u32, bytes: u64) {
    let reduce = || {
        let id = UniqueId::from_bytes(id.into_array());
        let world = Communicator::new(&id, rank, size).map_err(failed)?;
        let case = Case {
            collective: Collective::AllReduce,
            data_type: DataType::F32,
            reduction: Reduction::Sum,
            root: 0,
            in_place: false,
        };
        let mut workload =
            Workload::new(&world, &BufferLocation::Cpu, case, case.count(bytes, size))?;
        let wrong = workload.check(&world)?;
        let mut time = Duration::MAX;
        for _ in 0..TIMINGS {
            time = time.min(Duration::from_secs_f64(timing::batch(&world, &workload, 1)?));
        }
        drop(workload);
        world.finalize().map_err(failed).map(|()| Reduced { bytes, time, wrong })
    };
    parent.send(&reduce().map_err(|error| error.to_string()));
}
