//! Judges a host by fixed limits and against the baseline, apart from its GPUs and links.

use std::time::Duration;

use rcx_runtime::topology::format_cpu_list;

use super::baseline::{Baseline, active_ports, slowest_port};
use super::{FAR, Finding};
use crate::base::format;
use crate::protocol::readings::{Capacity, Disk, HostInfo, Interface, Stress};
use crate::tools::health::measurements::{HostRecord, MEASUREMENTS, Skew};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const MOST_SKEW_SECONDS: f64 = 1.0;
const FEWEST_OPEN_FILES: u64 = 4096;
const FEW_ERRORS: u64 = 10;
const PACKETS_PER_ERROR: u64 = 100_000;

pub fn findings(record: &HostRecord, baseline: &Baseline) -> Vec<Finding> {
    if let Some(loss) = &record.loss {
        return vec![lost(record, loss)];
    }
    let Some(info) = &record.info else { return Vec::new() };
    let kernel = Finding::new("kernel", &info.kernel);
    let mut all = vec![
        Finding::new(
            "reach",
            format_args!("answered after {}", format::time(record.reached_after)),
        ),
        baseline.kernel.compare(kernel, &info.kernel, "Boot the same kernel on all hosts."),
    ];
    all.extend(record.clock.map(|skew| clock(skew, baseline)));
    all.extend([load(info, baseline), memory(info.memory)]);
    all.extend(info.disks.iter().map(disk));
    all.extend(limits(info));
    all.extend(record.listener_fault.iter().map(|fault| {
        Finding::new("interface", "takes no calls").fail_if(
            true,
            fault,
            "Check --iface and --ports.",
        )
    }));
    all.extend(record.interface().into_iter().flat_map(|it| interface(it, baseline)));
    all.extend(infiniband(info, baseline));
    all.extend(stress(&record.stresses, baseline).into_iter().flatten());
    all
}

/// Splits a connection error into a reason and a remedy. Such errors name the host and the cause,
/// and most end with a line of remedy.
fn lost(record: &HostRecord, message: &str) -> Finding {
    let cause = message.split_once(&format!("{}: ", record.host)).map_or(message, |(_, it)| it);
    let (cause, printed) = cause.split_once("\nIt printed:").unwrap_or((cause, ""));
    let (cause, remedy) = cause.rsplit_once('\n').unwrap_or((cause, "Try to log in to it."));
    let mut words: Vec<&str> = cause.trim_end_matches('.').split_whitespace().collect();
    if !printed.is_empty() {
        words.extend(["-", "it", "printed:"].into_iter().chain(printed.split_whitespace()));
    }
    let value = if record.info.is_some() { "lost" } else { "not reached" };
    Finding::new("reach", value).fail_if(true, words.join(" "), remedy)
}

/// Compares with the other hosts if there are enough, since the head may be a laptop with a poor
/// clock.
fn clock(skew: Skew, baseline: &Baseline) -> Finding {
    let seconds = skew.seconds - baseline.clock.unwrap_or(0.0);
    let amount = format::time(Duration::from_secs_f64(seconds.abs()));
    let side = if seconds < 0.0 { "behind" } else { "ahead of" };
    let others = if baseline.clock.is_some() { "the median" } else { "this machine" };
    Finding::new("clock", format_args!("{amount} {side} {others}")).warn_if(
        seconds.abs() - skew.uncertainty > MOST_SKEW_SECONDS,
        "logs and file times will not line up",
        "Start its time service, such as chrony.",
    )
}

fn load(info: &HostInfo, baseline: &Baseline) -> Finding {
    let cpus = f64::from(info.cpus);
    let expected = baseline.load_per_cpu.map_or(cpus, |usual| ((usual + 0.25) * cpus).min(cpus));
    let value = format!("{:.1} on {}", info.load, format::counted(info.cpus, "CPU"));
    Finding::new("load", value).warn_if(
        info.load > expected + 2.0,
        "something else is running there",
        "Find it with top; ranks there would hold up the rest.",
    )
}

fn free_of(room: Capacity) -> String {
    format!("{} free of {}", format::bytes(room.free), format::bytes(room.total))
}

fn memory(room: Capacity) -> Finding {
    let remedy = "End what holds it; look in /dev/shm too.";
    Finding::new("memory", free_of(room))
        .warn_if(room.free < room.total / 10, "over nine tenths are in use", remedy)
        .fail_if(room.total > 0 && room.free < 128 * MIB, "no rank could start", remedy)
}

fn disk(disk: &Disk) -> Finding {
    let Some(room) = disk.room else {
        let (reason, remedy) =
            ("the file system does not answer", "Check its server and its mount.");
        return Finding::new("disk", &disk.path).fail_if(true, reason, remedy);
    };
    let remedy = "Delete files there, or logs and checkpoints will be lost.";
    // Also require nine tenths to be used, so that a small, empty file system passes.
    let is_below = |bytes: u64| room.free < bytes.min(room.total / 10);
    Finding::new("disk", format_args!("{}: {}", disk.path, free_of(room)))
        .warn_if(is_below(GIB), "it is nearly full", remedy)
        .fail_if(is_below(64 * MIB), "it is full", remedy)
        .fail_if(disk.is_out_of_inodes, "it has no inodes left", remedy)
}

fn limits(info: &HostInfo) -> [Finding; 2] {
    let locked = info.locked_memory.map_or("no limit".into(), format::bytes);
    [
        Finding::new("open-files", info.open_files).warn_if(
            info.open_files < FEWEST_OPEN_FILES,
            "data loaders and large jobs need more",
            "Raise nofile in /etc/security/limits.conf.",
        ),
        Finding::new("locked-memory", locked).warn_if(
            !info.ports.is_empty() && info.locked_memory.is_some_and(|it| it < GIB),
            "RDMA has to lock its buffers",
            "Set memlock to unlimited in /etc/security/limits.conf.",
        ),
    ]
}

fn interface(it: &Interface, baseline: &Baseline) -> impl Iterator<Item = Finding> {
    let speed = it.megabits_per_second.map_or("unknown speed".into(), format::megabits);
    let errors = format::counted(it.errors, "error");
    let remedy = "Check its cable and its switch port.";
    let usual = baseline.megabits.majority().copied().unwrap_or(0);
    let link = Finding::new("interface", format_args!("{}: {speed}, {errors}", it.name))
        .warn_if(
            it.megabits_per_second.is_some_and(|own| own < usual),
            format_args!("most have {}", format::megabits(usual)),
            remedy,
        )
        .warn_if(
            it.errors > FEW_ERRORS.max(it.packets / PACKETS_PER_ERROR),
            format_args!("that is in only {} packets", it.packets),
            remedy,
        );
    let mtu = it.mtu.map(|mtu| {
        let finding = Finding::new("mtu", format_args!("{mtu} on {}", it.name));
        baseline.mtu.compare(finding, &mtu, "Give all hosts of a network the same MTU.")
    });
    [link].into_iter().chain(mtu)
}

/// Unused ports are common, so a port that is down counts only if other hosts have more active
/// ones.
fn infiniband(info: &HostInfo, baseline: &Baseline) -> Option<Finding> {
    let (active, usual) =
        (active_ports(info).count(), *baseline.active_ports.majority().unwrap_or(&0));
    if info.ports.is_empty() && usual == 0 {
        return None;
    }
    let slowest = slowest_port(info);
    let mut value = format!("{active} of {} active", format::counted(info.ports.len(), "port"));
    value.extend(slowest.map(|rate| format!(", the slowest at {rate} Gb/s")));
    let idle = info.ports.iter().filter(|port| port.state != "ACTIVE");
    let states = format::some_of(
        idle.clone().map(|port| format!("{}:{} is {}", port.adapter, port.number, port.state)),
    );
    if !states.is_empty() {
        value += &format!(" ({states})");
    }
    let usual_rate = *baseline.slowest_port.majority().unwrap_or(&0);
    let remedy = "Look at ibstat there, and check the cable and the switch port.";
    let finding = Finding::new("infiniband", value)
        .warn_if(
            idle.clone().any(|port| port.state != "DOWN"),
            "a port has a link but has not been configured",
            "Check that the subnet manager runs.",
        )
        .warn_if(active == 0, "RDMA cannot be used", remedy)
        .warn_if(
            slowest.is_some_and(|it| it < usual_rate),
            format!("most have {usual_rate} Gb/s"),
            remedy,
        )
        .fail_if(active < usual, format_args!("most have {usual} active"), remedy);
    Some(finding)
}

/// The best speed of the cores and of the memory, each with the median if it is far below that.
fn speeds(stresses: &[Stress], baseline: &Baseline) -> [(f64, Option<f64>); 2] {
    let best = |speed: fn(&Stress) -> f64, usual: Option<f64>| {
        let best = stresses.iter().map(speed).fold(0.0, f64::max);
        (best, usual.filter(|usual| best < usual / FAR))
    };
    [
        best(|it| it.operations_per_second, baseline.operations_per_second),
        best(|it| it.bytes_per_second, baseline.memory_bytes_per_second),
    ]
}

pub fn is_stress_suspect(record: &HostRecord, baseline: &Baseline) -> bool {
    (1..MEASUREMENTS).contains(&record.stresses.len())
        && speeds(&record.stresses, baseline).iter().any(|(_, missed)| missed.is_some())
}

fn stress(stresses: &[Stress], baseline: &Baseline) -> Option<[Finding; 2]> {
    let [cores, memory] = speeds(stresses, baseline);
    let judge = |check, (best, missed): (f64, Option<f64>), show: fn(f64) -> String| {
        Finding::new(check, format_args!("{} on one core", show(best))).warn_if(
            missed.is_some() && stresses.len() >= MEASUREMENTS,
            format_args!("the median is {}", show(missed.unwrap_or(0.0))),
            "Check its cooling, its frequency governor and its memory modules.",
        )
    };
    let wrong_cpus = stresses.iter().map(|it| &it.wrong_cpus).max_by_key(|it| it.len())?;
    let wrong_bytes: u64 = stresses.iter().map(|it| it.wrong_bytes).sum();
    let remedy = "Take it out of service: it would corrupt results without a sign.";
    Some([
        judge("compute", cores, format::operations).fail_if(
            !wrong_cpus.is_empty(),
            format_args!("CPU {} computed a wrong result", format_cpu_list(wrong_cpus)),
            remedy,
        ),
        judge("memory-test", memory, format::rate).fail_if(
            wrong_bytes > 0,
            format_args!("{} read back wrong", format::counted(wrong_bytes, "byte")),
            remedy,
        ),
    ])
}
