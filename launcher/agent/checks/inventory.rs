//! Lists the GPUs and reads their condition, in a worker process. Each driver query has its own
//! thread, so one that hangs loses only its own reading.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rcx_runtime::topology::{self, Gpu, GpuTelemetry, HostTopology};

use super::deadline::{self, Started};
use super::worker::{WorkerSocket, WorkerTask};
use crate::protocol::checks::CheckConfig;
use crate::protocol::readings::{Condition, Inventory, Reading};

const STEP: &str = "the driver's list of GPUs";

pub fn take(config: &CheckConfig) -> Result<Inventory, String> {
    let limit = config.gpu_timeout;
    let mut child = WorkerSocket::start(config, Vec::new(), &WorkerTask::Inventory { limit })
        .map_err(|error| format!("cannot start a process: {error}"))?;
    let topology: HostTopology = child.receive(STEP, limit)?;
    // The worker applies `limit` itself, so this only catches a worker that hangs altogether.
    let slack = limit.map(|it| it + super::CHECK_TIMEOUT);
    let (driver, conditions) = child.receive("reading the GPUs' condition", slack)?;
    Ok(Inventory { topology, driver, conditions })
}

pub fn report(parent: &WorkerSocket, limit: Option<Duration>) {
    let topology = topology::detect();
    let Some(vendor) = topology.gpus.first().map(|gpu| gpu.vendor) else {
        parent.send(&topology);
        return parent.send(&(None::<String>, Vec::<Condition>::new()));
    };
    let monitor = Arc::new(GpuTelemetry::open(vendor));
    parent.send(&topology);
    let deadline = deadline::after(limit);
    let driver = ask(&monitor, &topology.gpus[0], |it, gpu| it.driver_version(gpu.vendor));
    let ask_all = |gpu: &Gpu| {
        let processes = ask(&monitor, gpu, GpuTelemetry::processes);
        let memory_errors = ask(&monitor, gpu, GpuTelemetry::memory_errors);
        let throttling = ask(&monitor, gpu, GpuTelemetry::throttling);
        let pcie = ask(&monitor, gpu, GpuTelemetry::pcie_lanes);
        let links = ask(&monitor, gpu, GpuTelemetry::links);
        move || Condition {
            processes: read(processes, deadline),
            memory_errors: read(memory_errors, deadline),
            throttling: read(throttling, deadline),
            pcie: read(pcie, deadline),
            links: read(links, deadline),
        }
    };
    let asked: Vec<_> = topology.gpus.iter().map(ask_all).collect();
    let conditions: Vec<Condition> = asked.into_iter().map(|collect| collect()).collect();
    parent.send(&(driver.wait(deadline).flatten(), conditions));
}

fn ask<T: Send + 'static>(
    monitor: &Arc<GpuTelemetry>,
    gpu: &Gpu,
    question: fn(&GpuTelemetry, &Gpu) -> Option<T>,
) -> Started<Option<T>> {
    let (monitor, gpu) = (Arc::clone(monitor), gpu.clone());
    deadline::start(move || question(&monitor, &gpu))
}

fn read<T>(asked: Started<Option<T>>, deadline: Option<Instant>) -> Reading<T> {
    asked.wait(deadline).map_or(Reading::Hung, |it| it.map_or(Reading::Unknown, Reading::Known))
}
