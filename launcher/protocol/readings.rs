//! The raw measurements that an agent's check runner returns. `tools::health::verdict` judges them.

use std::net::IpAddr;
use std::time::Duration;

use rcx_runtime::topology::{GpuProcess, HostTopology, Lanes, MemoryErrors, RdmaPort, Throttling};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostInfo {
    pub kernel: String,
    /// The online CPUs, whether or not this user may run on them.
    pub cpus: u32,
    /// The load average over the last minute.
    pub load: f64,
    pub memory: Capacity,
    pub disks: Vec<Disk>,
    pub open_files: u64,
    /// `None` for no limit.
    pub locked_memory: Option<u64>,
    /// The interfaces that ranks would offer to their peers, the preferred one first.
    pub interfaces: Vec<Interface>,
    pub ports: Vec<RdmaPort>,
    /// Those of the ports that the ranks' settings leave to verbs.
    pub rails: Vec<RdmaPort>,
}

/// In bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Capacity {
    pub free: u64,
    pub total: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Disk {
    pub path: String,
    /// `None` if the file system does not answer.
    pub room: Option<Capacity>,
    pub is_out_of_inodes: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub addresses: Vec<IpAddr>,
    pub megabits_per_second: Option<u32>,
    pub mtu: Option<u32>,
    /// Received and sent, since the interface came up.
    pub packets: u64,
    pub errors: u64,
}

/// The result of the short test of cores and memory. Speeds are per second of CPU time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stress {
    /// The speed of the median core.
    pub operations_per_second: f64,
    pub wrong_cpus: Vec<u32>,
    pub bytes_per_second: f64,
    pub wrong_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inventory {
    pub topology: HostTopology,
    pub driver: Option<String>,
    /// For each of the topology's GPUs.
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Condition {
    pub processes: Reading<Vec<GpuProcess>>,
    pub memory_errors: Reading<MemoryErrors>,
    pub throttling: Reading<Throttling>,
    pub pcie: Reading<Lanes>,
    pub links: Reading<Lanes>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Reading<T> {
    Known(T),
    /// The driver does not say.
    #[default]
    Unknown,
    Hung,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum GpuTest {
    NoDriver(String),
    /// The kernel is tried only if the copies returned.
    Ran {
        copies: Result<Copies, String>,
        kernel: Option<Result<KernelRun, String>>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Copies {
    /// To the GPU, within it and from it.
    pub bytes_per_second: [f64; 3],
    pub wrong_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct KernelRun {
    pub elements: u64,
    pub wrong: u64,
}

/// One timing of data that a peer sent.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    pub round_trip: Duration,
    pub bytes_per_second: f64,
    /// The receiver's address, and the sender's.
    pub addresses: [IpAddr; 2],
    /// The host had more runnable threads than CPUs, so the link may not have been the limit.
    pub was_crowded: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fault {
    /// The text lists the addresses that were tried.
    NoConnection(String),
    /// Small packets arrive, and those with this many bytes of data do not.
    LargePacketsVanish(u32),
    Corrupted,
    BrokeOff(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reduced {
    pub bytes: u64,
    pub time: Duration,
    /// The number of wrong elements on all ranks together.
    pub wrong: u64,
}

impl<T> Reading<T> {
    pub fn known(&self) -> Option<&T> {
        if let Self::Known(value) = self { Some(value) } else { None }
    }
}
