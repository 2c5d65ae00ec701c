//! Judges a host's GPUs against the baseline.

use rcx_runtime::topology::{Gpu, GpuProcess, Lanes, MemoryErrors, Throttling, Vendor};

use super::baseline::{Baseline, ModelBaseline, copy_rates, model};
use super::{FAR, Finding};
use crate::base::format;
use crate::protocol::readings::{Condition, GpuTest, Inventory, Reading};
use crate::tools::health::measurements::{HostRecord, MEASUREMENTS};

const RESET: &str = "Look in dmesg there, and reset the GPU or restart the host.";
const HUNG: &str =
    "Look in dmesg there, and reset the GPU; if it is only slow, raise --gpu-timeout.";
const REPLACE: &str = "Take the GPU out of service.";
const COPY_DIRECTIONS: [&str; 3] = ["in", "within", "out"];
/// A few corrected errors are normal. This many mean a cell that keeps failing.
const MANY_CORRECTED: u64 = 1000;

pub fn findings(record: &HostRecord, baseline: &Baseline) -> Vec<Finding> {
    let inventory = match &record.inventory {
        Some(Ok(inventory)) if record.loss.is_none() => inventory,
        Some(Err(cause)) => {
            return vec![Finding::new("gpus", "unknown").fail_if(true, cause, HUNG)];
        }
        _ => return Vec::new(),
    };
    let mut all = vec![count(record, inventory, baseline)];
    all.extend(inventory.driver.iter().map(|driver| {
        let remedy = "Install the same driver on all hosts.";
        baseline.driver.compare(Finding::new("driver", driver), driver, remedy)
    }));
    for (index, (gpu, state)) in
        inventory.topology.gpus.iter().zip(&inventory.conditions).enumerate()
    {
        let usual = baseline.models.get(&model(gpu));
        let gpu_tests = record.gpu_tests.get(&index).map_or(&[][..], Vec::as_slice);
        let own = condition(gpu, state, usual).chain(gpu_test_findings(gpu_tests, usual));
        all.extend(own.map(|finding| Finding { gpu: Some(index), ..finding }));
    }
    all
}

fn count(record: &HostRecord, inventory: &Inventory, baseline: &Baseline) -> Finding {
    let (gpus, notes) = (&inventory.topology.gpus, &inventory.topology.notes);
    let mut models: Vec<String> = gpus.iter().map(model).collect();
    models.sort();
    let kinds = models.chunk_by(|a, b| a == b).map(|same| format!("{} x {}", same.len(), same[0]));
    let value = if gpus.is_empty() { "none".into() } else { format::some_of(kinds) };
    let usual_model = baseline.gpu_model.majority();
    let is_other_kind = usual_model.is_some_and(|usual| models.iter().any(|it| it != usual));
    let usual = *baseline.gpu_count.majority().unwrap_or(&gpus.len());
    // If the host list gives it no more slots than it has GPUs, the user knows the count.
    let is_expected = record.host.slots.is_some_and(|slots| slots as usize <= gpus.len());
    let apart = "A job runs at the pace of its slowest rank; give such hosts a list of their own.";
    Finding::new("gpus", value)
        .warn_if(!notes.is_empty(), notes.join("; "), "See what rcx topo says there.")
        .warn_if(is_other_kind, format_args!("most are {}", usual_model.map_or("", |it| it)), apart)
        .warn_if(gpus.len() != usual, format_args!("most have {usual}"), apart)
        .fail_if(
            gpus.len() < usual && !is_other_kind && !is_expected,
            format_args!("most have {usual}"),
            "Look in dmesg there for a GPU that has fallen off the bus, or a driver that did not load.",
        )
}

fn condition(
    gpu: &Gpu,
    state: &Condition,
    usual: Option<&ModelBaseline>,
) -> impl Iterator<Item = Finding> {
    let fabric = if gpu.vendor == Vendor::Amd { "xgmi" } else { "nvlink" };
    let all = [
        read("processes", &state.processes, |check, it| Some(processes(check, it))),
        read("ecc", &state.memory_errors, |check, it| Some(memory_errors(check, it))),
        read("throttling", &state.throttling, |check, it| Some(throttling(check, it))),
        read("pcie", &state.pcie, |check, &Lanes { up, all }| {
            let (reason, remedy) = (format!("it can do x{all}"), "Reseat the card or its riser.");
            Some(Finding::new(check, format_args!("x{up}")).warn_if(up < all, reason, remedy))
        }),
        read(fabric, &state.links, |check, &lanes| links(check, lanes, usual?)),
    ];
    all.into_iter().flatten()
}

fn read<T>(
    check: &'static str,
    reading: &Reading<T>,
    judge: impl FnOnce(&'static str, &T) -> Option<Finding>,
) -> Option<Finding> {
    match reading {
        Reading::Known(value) => judge(check, value),
        Reading::Unknown => None,
        Reading::Hung => {
            Some(Finding::new(check, "unknown").fail_if(true, "the driver did not answer", HUNG))
        }
    }
}

fn processes(check: &'static str, processes: &[GpuProcess]) -> Finding {
    let describe = |it: &GpuProcess| {
        let held = it.bytes.map_or(String::new(), |it| format!(", {}", format::bytes(it)));
        format!("{} (pid {}{held})", it.name.as_deref().unwrap_or("a process"), it.pid)
    };
    let value = if processes.is_empty() {
        "none".into()
    } else {
        format::some_of(processes.iter().map(describe))
    };
    let remedy = "Wait for that, or end it if it is left over from a job.";
    Finding::new(check, value).warn_if(!processes.is_empty(), "a job would share the GPU", remedy)
}

fn memory_errors(check: &'static str, errors: &MemoryErrors) -> Finding {
    let MemoryErrors { corrected, uncorrected, .. } = *errors;
    Finding::new(check, format_args!("{corrected} corrected, {uncorrected} uncorrected"))
        .warn_if(errors.awaits_repair, "a bad row waits to be replaced", "Reset the GPU.")
        .warn_if(
            corrected >= MANY_CORRECTED,
            "its memory is wearing out",
            "Plan to replace the GPU.",
        )
        .fail_if(errors.is_beyond_repair, "a bad row could not be replaced", REPLACE)
        .fail_if(uncorrected > 0, "data has been lost since the driver was loaded", RESET)
}

fn throttling(check: &'static str, state: &Throttling) -> Finding {
    let mut value = String::from(if state.cause.is_some() { "slowed" } else { "none" });
    value.extend(state.celsius.map(|degrees| format!(" at {degrees} C")));
    Finding::new(check, value).warn_if(
        state.cause.is_some(),
        format_args!("its clocks are held down by {}", state.cause.as_deref().unwrap_or_default()),
        "Check the host's cooling and power supplies.",
    )
}

/// Judges NVLink or xGMI. A PCIe card without a bridge has all links down, which may be intended.
fn links(
    check: &'static str,
    Lanes { up, all }: Lanes,
    baseline: &ModelBaseline,
) -> Option<Finding> {
    let usual = *baseline.links_up.majority().unwrap_or(&up);
    let reason = format!("most GPUs of this model have {usual} up");
    let remedy = "Reset the GPUs; check the bridges, or that the fabric manager runs.";
    (all > 0 || usual > 0).then(|| {
        Finding::new(check, format_args!("{up} of {} up", format::counted(all.max(usual), "link")))
            .warn_if(up < usual, &reason, remedy)
            .warn_if(up > 0 && up < all, "some are down", remedy)
            .fail_if(up < usual && (up > 0 || baseline.has_switches), &reason, remedy)
    })
}

/// The best rate in each direction, and the first direction that is far below its median, with that
/// median.
fn copy_speeds(
    gpu_tests: &[GpuTest],
    baseline: Option<&ModelBaseline>,
) -> ([f64; 3], Option<(usize, f64)>) {
    let rates = || gpu_tests.iter().filter_map(copy_rates);
    let best = [0, 1, 2].map(|direction| rates().map(|it| it[direction]).fold(0.0, f64::max));
    let missed = |direction: usize| {
        Some((direction, baseline?.copies[direction].filter(|it| best[direction] < it / FAR)?))
    };
    (best, (0..best.len()).find_map(missed))
}

pub fn suspect_gpu(record: &HostRecord, baseline: &Baseline) -> Option<usize> {
    let gpus = &record.gpus()?.topology.gpus;
    let mut suspects = record.gpu_tests.iter().filter(|&(&index, gpu_tests)| {
        // Do not retest a GPU that hung, which would only cost the timeout again.
        gpu_tests.len() < MEASUREMENTS
            && gpu_tests
                .iter()
                .all(|it| matches!(it, GpuTest::Ran { copies: Ok(_), kernel: Some(Ok(_)) }))
            && copy_speeds(gpu_tests, baseline.models.get(&model(&gpus[index]))).1.is_some()
    });
    suspects.next().map(|(&index, _)| index)
}

/// Speeds are the best of all runs, and a fault in any of them counts.
fn gpu_test_findings(
    gpu_tests: &[GpuTest],
    baseline: Option<&ModelBaseline>,
) -> impl Iterator<Item = Finding> {
    let (best, missed) = copy_speeds(gpu_tests, baseline);
    let rates = best
        .iter()
        .zip(COPY_DIRECTIONS)
        .map(|(&rate, direction)| format!("{} {direction}", format::rate(rate)));
    let mut timed = Finding::new("copies", format::some_of(rates));
    if let Some((direction, usual)) = missed.filter(|_| gpu_tests.len() >= MEASUREMENTS) {
        let reason =
            format!("the median is {} {}", format::rate(usual), COPY_DIRECTIONS[direction]);
        timed = timed.warn_if(true, reason, "Check its PCIe link, and what else uses the GPU.");
    }
    let broken = |check, cause: &String| {
        let remedy = if cause.contains("did not return") { HUNG } else { RESET };
        Finding::new(check, "did not run").fail_if(true, cause, remedy)
    };
    let (mut copied, mut computed) = (Vec::new(), Vec::new());
    for test in gpu_tests {
        let (copies, kernel) = match test {
            GpuTest::Ran { copies, kernel } => (copies, kernel),
            GpuTest::NoDriver(cause) => {
                let remedy = "Put the driver's libraries on the library path there.";
                copied.push(Finding::new("copies", "not tried").warn_if(true, cause, remedy));
                continue;
            }
        };
        copied.push(copies.as_ref().map_or_else(
            |it| broken("copies", it),
            |it| {
                let reason = format!("{} came back wrong", format::counted(it.wrong_bytes, "byte"));
                timed.clone().fail_if(it.wrong_bytes > 0, reason, REPLACE)
            },
        ));
        computed.extend(kernel.iter().map(|run| match run {
            Ok(run) => {
                Finding::new("compute", format_args!("{} results checked", run.elements)).fail_if(
                    run.wrong > 0,
                    format_args!("{} of them wrong", run.wrong),
                    REPLACE,
                )
            }
            Err(cause) => broken("compute", cause),
        }));
    }
    [copied, computed].into_iter().filter_map(|all| all.into_iter().max_by_key(|it| it.status))
}
