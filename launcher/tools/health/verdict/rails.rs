//! Judges each host's RDMA ports by their tests with its neighbours.

use std::collections::BTreeMap;

use super::baseline::median;
use super::{Finding, Status};
use crate::base::format;
use crate::tools::health::measurements::{Measurements, RailTest};

/// A port is slow if the median port is this many times as fast. The timings are short.
const SLOW: f64 = 4.0;
/// The library's words for a transport that was asked for, which the user has not done.
const PREAMBLE: &str = "cannot be used: ";

impl RailTest {
    /// Returns the bytes per second.
    fn speed(&self) -> Result<f64, String> {
        let speeds = self.outcomes.iter().map(|outcome| match outcome {
            Ok(it) if it.wrong > 0 => Err(format!("{} elements were wrong", it.wrong)),
            Ok(it) => Ok(it.bytes as f64 / it.time.as_secs_f64()),
            Err(cause) => Err(cause.split_once(PREAMBLE).map_or(&**cause, |it| it.1).to_owned()),
        });
        speeds.into_iter().try_fold(f64::INFINITY, |least, it| Ok(least.min(it?)))
    }
}

/// By host.
pub fn findings(measurements: &Measurements) -> BTreeMap<usize, Finding> {
    let key = |test: &RailTest, end: usize| (test.hosts[end], test.ports[end].name());
    // Each port's tests, with its partner in each.
    let mut ports = BTreeMap::<_, Vec<_>>::new();
    for test in &measurements.rail_tests {
        (0..2).for_each(|end| {
            ports.entry(key(test, end)).or_default().push((key(test, 1 - end), test.speed()))
        });
    }
    let best = |port: &(usize, String)| {
        ports[port].iter().filter_map(|it| it.1.clone().ok()).reduce(f64::max)
    };
    let usual = median(ports.keys().filter_map(best));
    let mut findings = BTreeMap::new();
    for own in Vec::from_iter(ports.keys()).chunk_by(|a, b| a.0 == b.0) {
        let speeds = Vec::from_iter(own.iter().filter_map(|it| best(it)));
        let mut value =
            format!("{} of {} carried data", speeds.len(), format::counted(own.len(), "port"));
        value.extend(
            speeds
                .into_iter()
                .reduce(f64::min)
                .map(|it| format!(", the slowest at {}", format::rate(it))),
        );
        let mut finding = Finding::new("rdma", value);
        for &port in own {
            for (partner, outcome) in &ports[port] {
                let status = match (best(port), best(partner)) {
                    // Only the partner fails with everyone.
                    (Some(_), None) => continue,
                    (None, Some(_)) => Status::Fail,
                    _ => Status::Warn,
                };
                if let Err(cause) = outcome {
                    let remedy = "Mend that, or exclude the port with NCCL_IB_HCA.";
                    finding.raise(status, format_args!("{} fails: {cause}", port.1), remedy);
                }
            }
            if let Some((speed, usual)) = best(port).zip(usual).filter(|it| it.0 < it.1 / SLOW) {
                let (speed, usual) = (format::rate(speed), format::rate(usual));
                let reason = format!("{} does {speed}, and {usual} is usual", port.1);
                finding.raise(
                    Status::Warn,
                    reason,
                    "Check its cable, its switch port and its PCIe slot.",
                );
            }
        }
        findings.insert(own[0].0, finding);
    }
    findings
}
