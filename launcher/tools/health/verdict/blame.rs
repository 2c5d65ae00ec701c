//! Decides for the verdict whether bad links are the fault of one of their hosts.

use super::links::{Link, typical};
use super::{Finding, Status};
use crate::base::format;
use crate::tools::health::measurements::Measurements;

/// Marks the links whose fault lies with one of their hosts, and returns each host's summary.
///
/// A host is at fault if at least two, and at least three in four, of its links are bad. Only
/// links to witnesses count: peers that have shown, by a better link, that they are not the cause.
pub fn blame(measurements: &Measurements, links: &mut [Link]) -> Vec<Option<Finding>> {
    let mut own: Vec<Vec<usize>> = vec![Vec::new(); measurements.hosts.len()];
    for (index, link) in links.iter().enumerate() {
        link.ends.iter().for_each(|&host| own[host].push(index));
    }
    let best: Vec<Option<Status>> =
        own.iter().map(|own| own.iter().map(|&link| links[link].finding.status).min()).collect();
    let mut summaries: Vec<Option<Finding>> = Vec::new();
    let mut host_status = vec![Status::Ok; own.len()];
    for (host, own) in own.iter().enumerate() {
        let own = || own.iter().map(|&link| &links[link]);
        let mut summary = summary(measurements, host, own());
        for level in [Status::Fail, Status::Warn] {
            let witnessed = own().filter(|link| best[link.peer_of(host)] < Some(level));
            let bad: Vec<&Link> =
                witnessed.clone().filter(|it| it.finding.status >= level).collect();
            if bad.len() >= 2 && 4 * bad.len() >= 3 * witnessed.count() {
                let Finding { reason, remedy, .. } = &bad[0].finding;
                let reason = format!("its peers work with each other: {reason}");
                summary.raise(level, reason, remedy);
            }
        }
        host_status[host] = summary.status;
        summaries.push(own().next().map(|_| summary));
    }
    for link in links.iter_mut().filter(|link| link.finding.status > Status::Ok) {
        link.culprit = link.ends.into_iter().find(|&host| host_status[host] >= link.finding.status);
    }
    summaries
}

fn summary<'a>(
    measurements: &Measurements,
    host: usize,
    own: impl Iterator<Item = &'a Link> + Clone,
) -> Finding {
    let sound = own.clone().filter(|link| link.finding.status == Status::Ok).count();
    let mut value = format!("{sound} of {} sound", own.clone().count());
    if let Some((rate, round_trip)) = typical(host, own) {
        value +=
            &format!(", sends {}, round trip {}", format::rate(rate), format::time(round_trip));
    }
    value.extend(measurements.hosts[host].address.map(|address| format!(", at {address}")));
    Finding::new("links", value)
}
