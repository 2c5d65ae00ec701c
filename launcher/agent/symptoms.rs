//! Looks at a host for what could make one of its ranks a straggler. Each look has a thread, since
//! it takes a second and a faulty GPU's driver may never answer.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use rcx_runtime::topology::{Gpu, GpuTelemetry};

use super::checks::deadline;
use super::descendants::{self, threads};
use crate::base::format::{bytes, counted, plain, some_of};
use crate::base::os::keyed_number;
use crate::protocol::pace::PaceReport;

/// Counters are read twice, this far apart.
const OBSERVATION: Duration = Duration::from_secs(1);
const DRIVER_TIMEOUT: Duration = Duration::from_secs(3);
/// A smaller share of the time cannot explain a straggler.
const NOTABLE: f64 = 0.05;
/// The counters of an RDMA port that rise on a bad cable or with lost packets.
const PORT_ERRORS: [&str; 5] = [
    "counters/symbol_error",
    "counters/port_rcv_errors",
    "counters/link_error_recovery",
    "hw_counters/packet_seq_err",
    "hw_counters/local_ack_timeout_err",
];

pub struct Inspections {
    sender: Sender<PaceReport>,
    results: Receiver<PaceReport>,
}

impl Inspections {
    pub fn new() -> Self {
        let (sender, results) = mpsc::channel();
        Self { sender, results }
    }

    /// If no thread can start, the head reports the straggler without symptoms.
    pub fn start(&self, rank: u32, pid: Pid, gpu: Option<Gpu>) {
        let sender = self.sender.clone();
        let _ = thread::Builder::new().name("symptoms".into()).spawn(move || {
            let _ = sender.send(PaceReport::Symptoms(rank, inspect(pid, gpu)));
        });
    }

    pub fn finished(&self) -> impl Iterator<Item = PaceReport> {
        self.results.try_iter()
    }
}

fn inspect(pid: Pid, gpu: Option<Gpu>) -> Vec<String> {
    let limit = deadline::after(Some(DRIVER_TIMEOUT));
    let of_gpu = gpu.map(|gpu| deadline::start(move || of_gpu(&gpu)));
    let (before, began) = (Counters::read(Path::new("/"), pid), Instant::now());
    thread::sleep(OBSERVATION);
    let of_host = Counters::read(Path::new("/"), pid).since(&before, began.elapsed());
    let hung = || vec!["its GPU's driver does not answer".into()];
    of_gpu.into_iter().flat_map(|it| it.wait(limit).unwrap_or_else(hung)).chain(of_host).collect()
}

fn of_gpu(gpu: &Gpu) -> Vec<String> {
    let (telemetry, mut found) = (GpuTelemetry::open(gpu.vendor), Vec::new());
    if let Some(throttling) = telemetry.throttling(gpu)
        && let Some(cause) = throttling.cause
    {
        let heat = throttling.celsius.map_or(String::new(), |it| format!(", at {it} C"));
        found.push(format!("its GPU is throttled by {cause}{heat}"));
    }
    let errors = telemetry.memory_errors(gpu).unwrap_or_default();
    if errors.corrected + errors.uncorrected > 0 {
        let (corrected, uncorrected) = (errors.corrected, errors.uncorrected);
        found.push(format!(
            "its GPU has had {corrected} corrected and {uncorrected} uncorrected ECC errors"
        ));
    }
    if let Some(lanes) = telemetry.pcie_lanes(gpu).filter(|it| it.up < it.all) {
        found.push(format!("its GPU has {} of {} PCIe lanes", lanes.up, lanes.all));
    }
    // In a container the driver's pids are not ours, so others count only beside one of the job's.
    let ours: Vec<u32> = descendants::all().iter().map(|it| it.pid.as_raw() as u32).collect();
    let (own, others): (Vec<_>, Vec<_>) =
        telemetry.processes(gpu).into_iter().flatten().partition(|it| ours.contains(&it.pid));
    if !own.is_empty() && !others.is_empty() {
        let names = others.iter().map(|it| {
            format!("{} (pid {})", plain(it.name.as_deref().unwrap_or("a process")), it.pid)
        });
        found.push(format!("its GPU is also used by {}", some_of(names)));
    }
    found
}

#[derive(Default)]
struct Counters {
    /// By thread: the nanoseconds for which it was runnable and had no core.
    run_delays: BTreeMap<Pid, u64>,
    /// The microseconds for which its control group had used up its quota.
    quota_delay: u64,
    heat_events: u64,
    swapped_kibibytes: u64,
    pages_swapped_in: u64,
    /// By network interface or RDMA port.
    link_errors: BTreeMap<String, u64>,
}

impl Counters {
    fn read(root: &Path, pid: Pid) -> Self {
        let process = root.join(format!("proc/{pid}"));
        let run_delay = |thread: Pid| {
            let text = fs::read_to_string(process.join(format!("task/{thread}/schedstat"))).ok()?;
            Some((thread, text.split(' ').nth(1)?.parse().ok()?))
        };
        let groups = fs::read_to_string(process.join("cgroup")).unwrap_or_default();
        let group = groups.lines().find_map(|it| it.strip_prefix("0::/")).unwrap_or_default();
        let throttled = |it: &Path| {
            keyed_number(root.join("sys/fs/cgroup").join(it).join("cpu.stat"), "throttled_usec ")
        };
        let heat =
            ["thermal_throttle/core_throttle_count", "thermal_throttle/package_throttle_count"];
        let interfaces = entries(&root.join("sys/class/net"))
            .map(|(name, it)| (name, sum(&it, &["statistics/rx_errors", "statistics/tx_errors"])));
        let ports = entries(&root.join("sys/class/infiniband")).map(|(name, adapter)| {
            (name, entries(&adapter.join("ports")).map(|(_, it)| sum(&it, &PORT_ERRORS)).sum())
        });
        Self {
            run_delays: threads(pid).filter_map(|it| run_delay(it.pid)).collect(),
            quota_delay: Path::new(group).ancestors().filter_map(throttled).max().unwrap_or(0),
            heat_events: entries(&root.join("sys/devices/system/cpu"))
                .map(|(_, cpu)| sum(&cpu, &heat))
                .sum(),
            swapped_kibibytes: keyed_number(process.join("status"), "VmSwap:").unwrap_or(0),
            pages_swapped_in: keyed_number(root.join("proc/vmstat"), "pswpin ").unwrap_or(0),
            link_errors: interfaces.chain(ports).collect(),
        }
    }

    fn since(&self, before: &Self, time: Duration) -> Vec<String> {
        let mut found = Vec::new();
        let delay = |(thread, now): (&Pid, &u64)| now.checked_sub(*before.run_delays.get(thread)?);
        let delay =
            Duration::from_nanos(self.run_delays.iter().filter_map(delay).max().unwrap_or(0));
        let share = delay.div_duration_f64(time).min(1.0);
        if share >= NOTABLE {
            found.push(format!("it waits for a busy core {:.0}% of the time", 100.0 * share));
        }
        let throttled = Duration::from_micros(self.quota_delay.saturating_sub(before.quota_delay));
        if throttled.div_duration_f64(time) >= NOTABLE {
            found.push("its control group runs out of CPU quota".into());
        }
        if self.heat_events > before.heat_events {
            found.push("the CPUs are throttled by heat".into());
        }
        if self.swapped_kibibytes > 0 && self.pages_swapped_in > before.pages_swapped_in {
            let swapped = bytes(self.swapped_kibibytes << 10);
            found.push(format!("the host is swapping, and {swapped} of the rank is in swap"));
        }
        for (link, errors) in &self.link_errors {
            let new = before.link_errors.get(link).map_or(0, |it| errors.saturating_sub(*it));
            if new > 0 {
                found.push(format!("{} had {} in a second", plain(link), counted(new, "error")));
            }
        }
        found
    }
}

fn entries(directory: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let all = fs::read_dir(directory).into_iter().flatten().flatten();
    all.map(|it| (it.file_name().to_string_lossy().into(), it.path()))
}

/// Adds up those of the files that hold a number.
fn sum(directory: &Path, files: &[&str]) -> u64 {
    files.iter().filter_map(|file| keyed_number(directory.join(file), "")).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_counters_that_rise_are_symptoms() {
        let (root, pid) = (tempfile::tempdir().unwrap(), Pid::this());
        let read = |count: u64| {
            for (file, text) in [
                (format!("proc/{pid}/task/{pid}/schedstat"), format!("5 {} 7", count * 40_000_000)),
                (format!("proc/{pid}/cgroup"), "0::/job/step\n".into()),
                (format!("proc/{pid}/status"), "VmSwap:\t 2048 kB\n".into()),
                ("proc/vmstat".into(), format!("pswpin {count}\n")),
                ("sys/fs/cgroup/job/cpu.stat".into(), format!("throttled_usec {count}00000\n")),
                (
                    "sys/devices/system/cpu/cpu1/thermal_throttle/core_throttle_count".into(),
                    format!("{count}\n"),
                ),
                ("sys/class/net/eth0/statistics/rx_errors".into(), "900\n".into()),
                (
                    "sys/class/infiniband/mlx5_2/ports/1/counters/symbol_error".into(),
                    format!("{count}\n"),
                ),
            ] {
                let file = root.path().join(file);
                fs::create_dir_all(file.parent().unwrap()).unwrap();
                fs::write(file, text).unwrap();
            }
            Counters::read(root.path(), pid)
        };
        let before = read(10);
        assert_eq!(read(10).since(&before, OBSERVATION), [""; 0]);
        assert_eq!(
            read(20).since(&before, OBSERVATION),
            [
                "it waits for a busy core 40% of the time",
                "its control group runs out of CPU quota",
                "the CPUs are throttled by heat",
                "the host is swapping, and 2.0 MiB of the rank is in swap",
                "mlx5_2 had 10 errors in a second",
            ]
        );
    }
}
