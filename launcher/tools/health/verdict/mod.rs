//! From measurements to a verdict. It is a pure function of the survey, finished or not.

mod blame;
mod cover;
mod finding;
mod gpu;
mod host;
mod links;
mod norms;

pub use self::finding::{Finding, Status};
pub use self::gpu::suspect_gpu;
pub use self::host::is_stress_suspect;
pub use self::links::{Link, Usual, suspect_ways, typical};
pub use self::norms::Norms;
use super::survey::{Allreduce, Survey};
use crate::base::words;

/// A host or a GPU is slow if the median is this many times as fast.
const FAR: f64 = 2.0;

#[derive(Clone, Debug)]
pub struct Verdict {
    pub hosts: Vec<HostVerdict>,
    pub links: Vec<Link>,
    pub usual: Option<Usual>,
    /// What concerns no one host.
    pub fleet: Vec<Finding>,
}

#[derive(Clone, Debug)]
pub struct HostVerdict {
    /// Safe to print.
    pub name: String,
    pub status: Status,
    pub findings: Vec<Finding>,
    /// Places in the verdict's links.
    pub links: Vec<usize>,
    pub fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Usable,
    /// It has not answered yet.
    Awaited,
    Failed,
    /// It is sound, but leaving it out avoids a failed link.
    Avoided,
    Excluded,
}

pub fn judge(survey: &Survey) -> Verdict {
    let (norms, usual) = (Norms::of(survey), Usual::of(survey));
    let mut links = links::judge(survey, usual);
    let summaries = blame::blame(survey, &mut links);
    let hosts = survey.hosts.iter().zip(summaries).map(|(record, summary)| {
        let mut findings = host::findings(record, &norms);
        findings.extend(summary.into_iter().chain(gpu::findings(record, &norms)));
        let status = findings.iter().map(|it| it.status).max().unwrap_or_default();
        let fate = match status {
            _ if record.is_excluded => Fate::Excluded,
            Status::Fail => Fate::Failed,
            _ if record.is_present() => Fate::Usable,
            _ => Fate::Awaited,
        };
        let name = words::plain(&record.host.to_string());
        HostVerdict { name, status, findings, links: Vec::new(), fate }
    });
    let mut hosts: Vec<HostVerdict> = hosts.collect();
    for (index, link) in links.iter().enumerate() {
        link.ends.iter().for_each(|&host| hosts[host].links.push(index));
    }
    let failed = links.iter().filter(|link| link.finding.status == Status::Fail).map(|it| it.ends);
    let in_the_way: Vec<[usize; 2]> =
        failed.filter(|ends| ends.iter().all(|&host| hosts[host].fate == Fate::Usable)).collect();
    for host in cover::fewest(&in_the_way, |host| hosts[host].status == Status::Ok) {
        hosts[host].fate = Fate::Avoided;
    }
    let fleet = norms.splits().chain(survey.allreduce.iter().map(allreduce)).collect();
    Verdict { hosts, links, usual, fleet }
}

fn allreduce(run: &Allreduce) -> Finding {
    let hosts = words::count(run.hosts.len(), "host");
    match &run.outcome {
        Ok(it) => {
            let (bytes, time) = (words::bytes(it.bytes), words::time(it.time));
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
        (0..self.hosts.len()).filter(|&host| self.hosts[host].fate == Fate::Usable).collect()
    }

    pub fn status(&self) -> Status {
        let hosts = self.hosts.iter().filter(|it| it.fate != Fate::Excluded).map(|it| it.status);
        let others = self.links.iter().map(|link| &link.finding).chain(&self.fleet);
        hosts.chain(others.map(|it| it.status)).max().unwrap_or_default()
    }

    /// Whether the usable hosts failed together, so that even they cannot be vouched for.
    pub fn has_failed_as_a_whole(&self) -> bool {
        self.fleet.iter().any(|it| it.status == Status::Fail)
    }

    pub fn links_of(&self, host: usize) -> impl Iterator<Item = &Link> + Clone {
        self.hosts[host].links.iter().map(|&link| &self.links[link])
    }

    /// `host1 - host2`
    pub fn link_name(&self, link: &Link) -> String {
        link.ends.map(|host| self.hosts[host].name.as_str()).join(" - ")
    }
}
