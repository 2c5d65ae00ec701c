//! What is normal in the cluster, as majorities and medians. The verdict compares each host with
//! it.

use std::collections::BTreeMap;

use rcx_runtime::topology::{Gpu, RdmaPort};

use super::Finding;
use crate::base::format;
use crate::protocol::readings::{GpuTest, HostInfo};
use crate::tools::health::measurements::{HostRecord, Measurements};

/// With fewer values than this, a median cannot show which one is the outlier.
const FEWEST: usize = 3;

/// Counts how often each value occurs.
pub struct Tally<T>(BTreeMap<T, usize>);

pub struct Baseline {
    pub kernel: Tally<String>,
    pub driver: Tally<String>,
    pub gpu_count: Tally<usize>,
    /// Counts each GPU.
    pub gpu_model: Tally<String>,
    pub mtu: Tally<u32>,
    pub megabits: Tally<u32>,
    pub active_ports: Tally<usize>,
    pub slowest_port: Tally<u32>,
    /// Seconds ahead of the head's clock.
    pub clock: Option<f64>,
    pub load_per_cpu: Option<f64>,
    pub operations_per_second: Option<f64>,
    pub memory_bytes_per_second: Option<f64>,
    pub models: BTreeMap<String, ModelBaseline>,
}

pub struct ModelBaseline {
    pub links_up: Tally<u32>,
    pub has_switches: bool,
    pub copies: [Option<f64>; 3],
}

impl Baseline {
    /// Speeds come from first measurements only, so that retesting a suspect does not move the
    /// baseline.
    pub fn of(measurements: &Measurements) -> Self {
        let records = || measurements.present().map(|(_, record)| record);
        let info = || records().filter_map(|it| it.info.as_ref());
        let inventories = || records().filter_map(HostRecord::gpus);
        let interfaces = || records().filter_map(HostRecord::interface);
        let stresses = || records().filter_map(|it| it.stresses.first());
        let mut by_model: BTreeMap<String, Vec<(&HostRecord, usize)>> = BTreeMap::new();
        for record in records() {
            for (index, gpu) in record.gpus().iter().flat_map(|it| &it.topology.gpus).enumerate() {
                by_model.entry(model(gpu)).or_default().push((record, index));
            }
        }
        Self {
            kernel: info().map(|it| it.kernel.clone()).collect(),
            driver: inventories().filter_map(|it| it.driver.clone()).collect(),
            gpu_count: inventories().map(|it| it.topology.gpus.len()).collect(),
            gpu_model: Tally(
                by_model.iter().map(|(name, all)| (name.clone(), all.len())).collect(),
            ),
            mtu: interfaces().filter_map(|it| it.mtu).collect(),
            megabits: interfaces().filter_map(|it| it.megabits_per_second).collect(),
            active_ports: info().map(|it| active_ports(it).count()).collect(),
            slowest_port: info().filter_map(slowest_port).collect(),
            clock: median(records().filter_map(|it| Some(it.clock?.seconds))),
            load_per_cpu: median(info().map(|it| it.load / f64::from(it.cpus))),
            operations_per_second: median(stresses().map(|it| it.operations_per_second)),
            memory_bytes_per_second: median(stresses().map(|it| it.bytes_per_second)),
            models: by_model
                .into_iter()
                .map(|(name, all)| (name, ModelBaseline::of(&all)))
                .collect(),
        }
    }

    /// Warnings for the settings in which hosts differ and no value has a majority.
    pub fn splits(&self) -> impl Iterator<Item = Finding> {
        let splits = [
            ("kernel", self.kernel.split()),
            ("driver", self.driver.split()),
            ("gpus", self.gpu_count.split()),
            ("model", self.gpu_model.split()),
            ("mtu", self.mtu.split()),
        ];
        splits.into_iter().filter_map(|(check, values)| {
            let remedy = "Make them alike, or check each kind of host with a list of its own.";
            Some(Finding::new(check, values?).warn_if(true, "the hosts differ", remedy))
        })
    }
}

impl ModelBaseline {
    fn of(all: &[(&HostRecord, usize)]) -> Self {
        let located = || all.iter().filter_map(|&(record, index)| Some((record.gpus()?, index)));
        let first_rates = |&(record, index): &(&HostRecord, usize)| {
            copy_rates(record.gpu_tests.get(&index)?.first()?)
        };
        Self {
            links_up: located()
                .filter_map(|(it, index)| Some(it.conditions.get(index)?.links.known()?.up))
                .collect(),
            has_switches: located().any(|(it, index)| it.topology.gpus[index].switch_links > 0),
            copies: [0, 1, 2].map(|direction| {
                median(all.iter().filter_map(first_rates).map(|it| it[direction]))
            }),
        }
    }
}

impl<T: Ord + ToString> Tally<T> {
    /// The value that more than half have.
    pub fn majority(&self) -> Option<&T> {
        let all: usize = self.0.values().sum();
        self.0.iter().find(|&(_, &count)| 2 * count > all).map(|(value, _)| value)
    }

    /// Warns if most hosts have something other than `own`.
    pub fn compare(&self, finding: Finding, own: &T, remedy: &str) -> Finding {
        let Some(usual) = self.majority() else { return finding };
        finding.warn_if(usual != own, format_args!("most have {}", usual.to_string()), remedy)
    }

    fn split(&self) -> Option<String> {
        let each = |(value, count): (&T, &usize)| format!("{} on {count}", value.to_string());
        (self.0.len() > 1 && self.majority().is_none())
            .then(|| format::some_of(self.0.iter().map(each)))
    }
}

impl<T: Ord> FromIterator<T> for Tally<T> {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        let mut counts = BTreeMap::new();
        values.into_iter().for_each(|value| *counts.entry(value).or_default() += 1);
        Self(counts)
    }
}

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    let middle = values.len() / 2;
    (values.len() >= FEWEST).then(|| *values.select_nth_unstable_by(middle, f64::total_cmp).1)
}

pub fn model(gpu: &Gpu) -> String {
    gpu.model.clone().or(gpu.architecture.clone()).unwrap_or_else(|| gpu.vendor.to_string())
}

pub fn copy_rates(test_gpu: &GpuTest) -> Option<[f64; 3]> {
    let GpuTest::Ran { copies: Ok(copies), .. } = test_gpu else { return None };
    Some(copies.bytes_per_second)
}

pub fn active_ports(info: &HostInfo) -> impl Iterator<Item = &RdmaPort> {
    info.ports.iter().filter(|port| port.state == "ACTIVE")
}

pub fn slowest_port(info: &HostInfo) -> Option<u32> {
    active_ports(info).map(|port| port.gigabits_per_second).min()
}
