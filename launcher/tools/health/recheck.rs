//! Checks hosts between two attempts at a job: spares, and those that were lost or are suspected.

use rcx_runtime::SocketConfig;

use super::measurements::Measurements;
use super::run::{HealthOptions, Run};
use super::verdict::{Disposition, Status, Verdict, judge};
use crate::head::{Health, HostCheck};
use crate::spec::Timeout;

/// `host_timeout` is the flag's value, if the user gave it.
pub fn recheck(network: SocketConfig, host_timeout: Option<Timeout>) -> HostCheck {
    Box::new(move |job, hosts, partner| {
        let mut options = HealthOptions::for_job(job, &network, host_timeout);
        // The good hosts are idle meanwhile, so a dead one must not be awaited for ever.
        options.remote.timeout.get_or_insert(HealthOptions::HOST_TIMEOUT);
        let (count, all) = (hosts.len(), hosts.iter().chain(partner));
        let measurements = Measurements::new(all.map(|it| (it.clone(), false)));
        Box::pin(async move {
            let measurements = Run::start(measurements, &options).complete().await;
            let verdict = judge(&measurements);
            let health = |host: usize| match measurements.hosts[host].is_present() {
                true => fault(&verdict, host).map_or(Health::Passed, Health::Failed),
                false => Health::Unreachable,
            };
            (0..count).map(health).collect()
        })
    })
}

fn fault(verdict: &Verdict, host: usize) -> Option<String> {
    // A link to a host that has failed says nothing about this one.
    let is_telling = |ends: [usize; 2]| {
        ends.iter().all(|&end| verdict.hosts[end].disposition != Disposition::Failed)
    };
    let links = verdict.links_of(host).filter(|it| is_telling(it.ends)).map(|it| &it.finding);
    let mut findings = verdict.hosts[host].findings.iter().chain(links).chain(&verdict.cluster);
    findings
        .find(|it| it.status == Status::Fail)
        .map(|it| format!("{}: {}", it.title(), it.statement()))
}
