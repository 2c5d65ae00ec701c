//! Judges the measurements of `rcx health`. The verdict is a pure function of them, complete or
//! not.

mod baseline;
mod blame;
mod cover;
mod finding;
mod gpu;
mod host;
mod links;
mod rails;

pub use self::baseline::Baseline;
pub use self::finding::{Finding, Status};
pub use self::gpu::suspect_gpu;
pub use self::host::is_stress_suspect;
pub use self::links::{Link, Usual, suspect_directions, typical};
use super::measurements::{Allreduce, Measurements};
use crate::base::format;

/// A host or a GPU is slow if the median is this many times as fast.
const FAR: f64 = 2.0;

#[derive(Clone, Debug)]
pub struct Verdict {
    pub hosts: Vec<HostVerdict>,
    pub links: Vec<Link>,
    pub usual: Option<Usual>,
    /// The findings that concern no single host.
    pub cluster: Vec<Finding>,
}

#[derive(Clone, Debug)]
pub struct HostVerdict {
    /// The name, escaped for the terminal.
    pub name: String,
    pub status: Status,
    pub findings: Vec<Finding>,
    /// Indices into the verdict's links.
    pub links: Vec<usize>,
    pub disposition: Disposition,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    Usable,
    /// It has not answered yet.
    Awaited,
    Failed,
    /// It is healthy, but leaving it out avoids a failed link.
    Avoided,
    Excluded,
}

pub fn judge(measurements: &Measurements) -> Verdict {
    let (baseline, usual) = (Baseline::of(measurements), Usual::of(measurements));
    let mut links = links::judge(measurements, usual);
    let summaries = blame::blame(measurements, &mut links);
    let mut rails = rails::findings(measurements);
    let hosts =
        measurements.hosts.iter().zip(summaries).enumerate().map(|(host, (record, summary))| {
            let mut findings = host::findings(record, &baseline);
            findings.extend(summary.into_iter().chain(gpu::findings(record, &baseline)));
            findings.extend(rails.remove(&host));
            let status = findings.iter().map(|it| it.status).max().unwrap_or_default();
            let disposition = match status {
                _ if record.is_excluded => Disposition::Excluded,
                Status::Fail => Disposition::Failed,
                _ if record.is_present() => Disposition::Usable,
                _ => Disposition::Awaited,
            };
            let name = format::plain(&record.host.to_string());
            HostVerdict { name, status, findings, links: Vec::new(), disposition }
        });
    let mut hosts: Vec<HostVerdict> = hosts.collect();
    for (index, link) in links.iter().enumerate() {
        link.ends.iter().for_each(|&host| hosts[host].links.push(index));
    }
    let failed = links.iter().filter(|link| link.finding.status == Status::Fail).map(|it| it.ends);
    let in_the_way: Vec<[usize; 2]> = failed
        .filter(|ends| ends.iter().all(|&host| hosts[host].disposition == Disposition::Usable))
        .collect();
    for host in cover::fewest(&in_the_way, |host| hosts[host].status == Status::Ok) {
        hosts[host].disposition = Disposition::Avoided;
    }
    let cluster = baseline.splits().chain(measurements.allreduce.iter().map(allreduce)).collect();
    Verdict { hosts, links, usual, cluster }
}

fn allreduce(run: &Allreduce) -> Finding {
    let hosts = format::counted(run.hosts.len(), "host");
    match &run.outcome {
        Ok(it) => {
            let (bytes, time) = (format::bytes(it.bytes), format::time(it.time));
            Finding::new("allreduce", format_args!("{bytes} over {hosts} in {time}")).fail_if(
                it.wrong > 0,
                format_args!("{} elements were wrong", it.wrong),
                "Run rcx bench on halves of the list to find the host.",
            )
        }
        Err(cause) => Finding::new("allreduce", format_args!("over {hosts}")).fail_if(
            true,
            cause,
            "Mend what that names; if it is a wait, check again with --deep, which tests more links.",
        ),
    }
}

impl Verdict {
    /// The hosts that a job can use together.
    pub fn usable(&self) -> Vec<usize> {
        (0..self.hosts.len())
            .filter(|&host| self.hosts[host].disposition == Disposition::Usable)
            .collect()
    }

    pub fn status(&self) -> Status {
        let hosts = self
            .hosts
            .iter()
            .filter(|it| it.disposition != Disposition::Excluded)
            .map(|it| it.status);
        let others = self.links.iter().map(|link| &link.finding).chain(&self.cluster);
        hosts.chain(others.map(|it| it.status)).max().unwrap_or_default()
    }

    /// Whether the final allreduce failed, so that not even the usable hosts can be trusted.
    pub fn has_failed_as_a_whole(&self) -> bool {
        self.cluster.iter().any(|it| it.status == Status::Fail)
    }

    pub fn links_of(&self, host: usize) -> impl Iterator<Item = &Link> + Clone {
        self.hosts[host].links.iter().map(|&link| &self.links[link])
    }

    /// `host1 - host2`
    pub fn link_name(&self, link: &Link) -> String {
        link.ends.map(|host| self.hosts[host].name.as_str()).join(" - ")
    }
}
