//! Renders the verdict for `--json`. Keys may be added; any other change raises the version.

use serde_json::{Value, json};

use crate::tools::health::measurements::Measurements;
use crate::tools::health::verdict::{Disposition, Link, Verdict};

const VERSION: u32 = 1;

pub fn report(measurements: &Measurements, verdict: &Verdict) -> String {
    let name = |host: usize| measurements.hosts[host].host.name.as_str();
    let hosts = measurements.hosts.iter().zip(&verdict.hosts).map(|(record, it)| {
        json!({
            "name": record.host.name,
            "port": record.host.port,
            "status": it.status,
            "usable": it.disposition == Disposition::Usable,
            "checks": it.findings,
        })
    });
    let link = |link: &Link| {
        let (finding, [from, to]) = (&link.finding, link.ends);
        let unless_empty = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        json!({
            "from": name(from),
            "to": name(to),
            "hosts": link.ends,
            "status": finding.status,
            "bytes_per_second": link.bytes_per_second[0].map(|it| it as u64),
            "bytes_per_second_back": link.bytes_per_second[1].map(|it| it as u64),
            "round_trip_seconds": link.round_trip.map(|it| it.as_secs_f64()),
            "culprit": link.culprit.map(name),
            "reason": unless_empty(&finding.reason),
            "remedy": unless_empty(&finding.remedy),
        })
    };
    let report = json!({
        "version": VERSION,
        "status": verdict.status(),
        "seconds": measurements.elapsed.as_secs_f64(),
        "deep": measurements.is_deep,
        "sampled": measurements.is_sampled,
        "hosts": Value::from_iter(hosts),
        "links": Value::from_iter(verdict.links.iter().map(link)),
        "checks": verdict.cluster,
    });
    format!("{report}\n")
}
