//! The text of the screen's pages: a host's checks, all problems, and help.

use std::cmp::Reverse;

use super::paint::{Paint, fit, wrap};
use crate::tools::health::report::heat::Heat;
use crate::tools::health::report::text;
use crate::tools::health::verdict::{Disposition, Finding, Status, Verdict};

const TITLE_WIDTH: usize = 16;
const KEYS: [(&str, &str); 11] = [
    ("Up Down j k", "move; also PgUp, PgDn, Home and End"),
    ("n", "go to the next host with trouble"),
    ("Enter", "show all checks of the host"),
    ("p", "show all problems"),
    ("r", "run the checks again"),
    ("d", "run them deeper: longer, larger, more pairs"),
    ("x", "exclude the host, or take it back"),
    ("s", "save the list of usable hosts"),
    ("?", "show this help"),
    ("Esc", "go back to the table"),
    ("q", "quit, and print the verdict"),
];
const HEATS: [(Heat, &str); 5] = [
    (Heat::Usual, "usual speed"),
    (Heat::Lower, "under 80% of it, but sound"),
    (Heat::Slow, "slow"),
    (Heat::Failed, "broken, or crawling"),
    (Heat::Untested, "not tested"),
];

/// The worst first.
pub fn host(verdict: &Verdict, host: usize, paint: Paint, width: usize) -> Vec<String> {
    let own = &verdict.hosts[host];
    if own.findings.is_empty() {
        let why = if own.disposition == Disposition::Excluded {
            " Not checked."
        } else {
            " No answer yet."
        };
        return vec![fit(why, width)];
    }
    let links =
        verdict.links_of(host).filter(|it| it.finding.status > Status::Ok && it.culprit.is_none());
    let mut all: Vec<(String, &Finding)> = own.findings.iter().map(|it| (it.title(), it)).collect();
    all.extend(
        links.map(|it| (format!("to {}", verdict.hosts[it.peer_of(host)].name), &it.finding)),
    );
    all.sort_by_key(|(_, finding)| Reverse(finding.status));
    let lines = all
        .into_iter()
        .map(|(title, it)| entry(&fit(&title, TITLE_WIDTH), &it.statement(), it, paint, width));
    lines.flatten().collect()
}

pub fn problems(verdict: &Verdict, paint: Paint, width: usize) -> Vec<String> {
    let all = text::problems(verdict);
    if all.is_empty() {
        return vec![fit(" None.", width)];
    }
    all.iter().flat_map(|it| entry("", &it.statement(), it.finding, paint, width)).collect()
}

/// `title` is empty, or fills its column.
fn entry(
    title: &str,
    statement: &str,
    finding: &Finding,
    paint: Paint,
    width: usize,
) -> Vec<String> {
    let indent = " fail ".len() + if title.is_empty() { 0 } else { TITLE_WIDTH } + 1;
    let room = width.saturating_sub(indent);
    let remedy = wrap(&finding.remedy, room).into_iter().map(|it| paint.faint(it));
    let mut start =
        format!(" {} {title} ", paint.status(finding.status, &format!("{:4}", finding.status)));
    let lines = wrap(statement, room).into_iter().map(String::from).chain(remedy);
    lines.map(|line| std::mem::replace(&mut start, " ".repeat(indent)) + &line).collect()
}

pub fn help(paint: Paint, width: usize) -> Vec<String> {
    let key = |(keys, what): (&str, &str)| {
        format!(" {} {}", paint.bold(&fit(keys, 12)), fit(what, width - 14))
    };
    let heat =
        |(heat, what): (Heat, &str)| format!(" {} {}", paint.cell(heat, 2), fit(what, width - 4));
    let about = " In the map, a row's host sends to the hosts of the columns, in list order.";
    let map = [String::new(), fit(about, width)].into_iter().chain(HEATS.map(heat));
    KEYS.map(key).into_iter().chain(map).collect()
}
