//! Renders the verdict as plain text. The screen and the HTML page reuse its parts.

use std::collections::HashMap;

use crate::base::format::{self, table};
use crate::tools::health::measurements::Measurements;
use crate::tools::health::verdict::{Disposition, Finding, Status, Verdict, typical};

/// The limit for each status. The JSON and the HTML page list all problems.
const MOST_PROBLEMS: usize = 30;

/// Something for the user to act on. A bad link that is blamed on its host is not listed
/// separately.
pub struct Problem<'a> {
    /// `host3 disk`
    pub subject: String,
    pub finding: &'a Finding,
    /// Other hosts with the same warning.
    pub likewise: Vec<&'a str>,
}

/// Lists every check if there is only one host, or with `is_verbose`.
pub fn report(measurements: &Measurements, verdict: &Verdict, is_verbose: bool) -> String {
    let header = ["host", "status", "gpus", "sends", "round trip", "trouble"].map(String::from);
    let mut text =
        table(header, (0..verdict.hosts.len()).map(|host| row(measurements, verdict, host)));
    for host in verdict.hosts.iter().filter(|_| is_verbose || verdict.hosts.len() == 1) {
        let rows =
            host.findings.iter().map(|it| [it.title(), it.status.to_string(), it.value.clone()]);
        text += "\n";
        text += &table([host.name.clone(), String::new(), String::new()], rows);
    }
    text + "\n" + &conclusion(measurements, verdict)
}

/// The name, the status, the GPUs, the median speed and round trip, and what is wrong.
pub fn row(measurements: &Measurements, verdict: &Verdict, host: usize) -> [String; 6] {
    let (own, none) = (&verdict.hosts[host], || "-".to_owned());
    let gpus =
        measurements.hosts[host].gpus().map_or_else(none, |it| it.topology.gpus.len().to_string());
    let [rate, round_trip] = typical(host, verdict.links_of(host))
        .map_or_else(|| [none(), none()], |(rate, trip)| [format::rate(rate), format::time(trip)]);
    let mut bad: Vec<&Finding> = own.findings.iter().filter(|it| it.status > Status::Ok).collect();
    bad.sort_by_key(|it| std::cmp::Reverse(it.status));
    let mut trouble: Vec<String> = bad.into_iter().map(Finding::title).collect();
    let links = verdict.links_of(host).filter(|it| it.finding.status > Status::Ok);
    let peers = links.filter(|it| it.culprit.is_none()).map(|it| &verdict.hosts[it.peer_of(host)]);
    trouble.extend(peers.map(|peer| format!("link to {}", peer.name)));
    trouble.dedup();
    let status = match own.disposition {
        Disposition::Awaited => "...".into(),
        Disposition::Excluded => "out".into(),
        _ => own.status.to_string(),
    };
    [own.name.clone(), status, gpus, rate, round_trip, format::some_of(trouble)]
}

/// The problems, and the verdict.
pub fn conclusion(measurements: &Measurements, verdict: &Verdict) -> String {
    let mut text = describe(&problems(verdict));
    if !text.is_empty() {
        text += "\n";
    }
    text + &summary(measurements, verdict).join("\n") + "\n"
}

/// All problems, failures first.
pub fn problems(verdict: &Verdict) -> Vec<Problem<'_>> {
    let problem = |subject, finding| Problem { subject, finding, likewise: Vec::new() };
    let mut all: Vec<Problem<'_>> = Vec::new();
    let mut warned: HashMap<(&str, &str), usize> = HashMap::new();
    for host in verdict.hosts.iter().filter(|it| it.disposition != Disposition::Excluded) {
        for finding in host.findings.iter().filter(|it| it.status > Status::Ok) {
            let first = match finding.status {
                Status::Warn if finding.gpu.is_none() && finding.check != "disk" => {
                    *warned.entry((finding.check, &finding.reason)).or_insert(all.len())
                }
                _ => all.len(),
            };
            match all.get_mut(first) {
                Some(first) => first.likewise.push(&host.name),
                None => all.push(problem(format!("{} {}", host.name, finding.title()), finding)),
            }
        }
    }
    let links = verdict.links.iter().filter(|link| link.culprit.is_none());
    let bad = links.filter(|link| link.finding.status > Status::Ok);
    all.extend(bad.map(|it| problem(format!("link {}", verdict.link_name(it)), &it.finding)));
    let cluster = verdict.cluster.iter().filter(|it| it.status > Status::Ok);
    all.extend(cluster.map(|it| problem(it.title(), it)));
    all.sort_by_key(|it| std::cmp::Reverse(it.finding.status));
    all
}

pub fn describe(problems: &[Problem<'_>]) -> String {
    let mut text = String::new();
    for alike in problems.chunk_by(|a, b| a.finding.status == b.finding.status) {
        let status = alike[0].finding.status;
        for problem in alike.iter().take(MOST_PROBLEMS) {
            text +=
                &format!("{status}  {}\n      {}\n", problem.statement(), problem.finding.remedy);
        }
        if alike.len() > MOST_PROBLEMS {
            text +=
                &format!("{status}  {} more, which --json lists\n", alike.len() - MOST_PROBLEMS);
        }
    }
    text
}

impl Problem<'_> {
    pub fn statement(&self) -> String {
        let mut text = format!("{}: {}", self.subject, self.finding.statement());
        if !self.likewise.is_empty() {
            let others = format::some_of(self.likewise.iter().map(|&it| it.into()));
            text += &format!(" (likewise {others})");
        }
        text
    }
}

/// `14 ok, 2 fail`
fn tally(statuses: impl Iterator<Item = Status> + Clone) -> String {
    let counts = [Status::Ok, Status::Warn, Status::Fail]
        .map(|status| (statuses.clone().filter(|&it| it == status).count(), status));
    let present = counts.iter().filter(|(count, _)| *count > 0);
    let text = format::some_of(present.map(|(count, status)| format!("{count} {status}")));
    if text.is_empty() { "none".into() } else { text }
}

/// `hosts: 14 ok, 2 fail; links: 91 ok`
pub fn counts(measurements: &Measurements, verdict: &Verdict) -> String {
    let judged = verdict
        .hosts
        .iter()
        .filter(|it| !matches!(it.disposition, Disposition::Awaited | Disposition::Excluded));
    let links = tally(verdict.links.iter().map(|it| it.finding.status));
    let sample = if measurements.is_sampled { " (a sample)" } else { "" };
    format!("hosts: {}; links{sample}: {links}", tally(judged.map(|it| it.status)))
}

/// The counts, the allreduce if it passed, and last the verdict.
pub fn summary(measurements: &Measurements, verdict: &Verdict) -> Vec<String> {
    let mut lines =
        vec![format!("{}; {}", counts(measurements, verdict), format::time(measurements.elapsed))];
    let passed = verdict.cluster.iter().filter(|it| it.status == Status::Ok);
    lines.extend(passed.map(|it| format!("{}: {}, checked", it.check, it.value)));
    lines.push(format!("verdict: {}", sentence(measurements, verdict)));
    lines
}

pub fn sentence(measurements: &Measurements, verdict: &Verdict) -> String {
    let (usable, all) = (verdict.usable().len(), verdict.hosts.len());
    let mut text = match (usable, all) {
        _ if !measurements.is_complete => return "none, since the checks did not finish".into(),
        _ if verdict.has_failed_as_a_whole() => return "the allreduce failed".into(),
        (0, _) => return "no host is usable".into(),
        (1, 1) => "the host is usable".into(),
        _ if usable == all => format!("all {all} hosts are usable"),
        _ => format!("{usable} of {all} hosts {} usable", if usable == 1 { "is" } else { "are" }),
    };
    for (disposition, what) in [
        (Disposition::Failed, "failed"),
        (Disposition::Avoided, "left out for a link"),
        (Disposition::Excluded, "excluded"),
    ] {
        let hosts = verdict.hosts.iter().filter(|it| it.disposition == disposition);
        let names = format::some_of(hosts.map(|it| it.name.clone()));
        if !names.is_empty() {
            text += &format!("; {what}: {names}");
        }
    }
    text
}
