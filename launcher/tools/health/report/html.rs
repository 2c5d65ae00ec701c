//! Renders the verdict as one HTML page for `--html`. It has no script and loads nothing.

use std::time::SystemTime;

use super::heat::{self, Heat};
use super::text;
use crate::tools::health::measurements::Measurements;
use crate::tools::health::verdict::{Finding, Status, Verdict};

const STYLE: &str = include_str!("page.css");
const MOST_CELLS: usize = 64;

pub fn page(measurements: &Measurements, verdict: &Verdict) -> String {
    let mut summary = text::summary(measurements, verdict);
    let sentence = escape(&summary.pop().unwrap_or_default());
    let summary: String = summary.iter().map(|line| escape(line) + "<br>").collect();
    let problems = text::problems(verdict).into_iter().map(|it| {
        let (status, remedy) = (status(it.finding.status), escape(&it.finding.remedy));
        format!("<tr><td>{status}<td>{}<small>{remedy}</small>\n", escape(&it.statement()))
    });
    let hosts = (0..verdict.hosts.len()).map(|host| details(measurements, verdict, host));
    format!(
        "<!doctype html>\n<html lang=en>\n<meta charset=utf-8>\n\
         <meta name=viewport content=\"width=device-width\">\n\
         <title>rcx health</title>\n<style>\n{STYLE}</style>\n\
         <h1>rcx health</h1>\n<p class={}>{sentence}\n<p>{summary}{}\n\
         <table>\n{}</table>\n{}<h2>Hosts</h2>\n{}</html>\n",
        verdict.status(),
        humantime::format_rfc3339_seconds(SystemTime::now()),
        String::from_iter(problems),
        if verdict.links.is_empty() { String::new() } else { map(verdict) },
        String::from_iter(hosts),
    )
}

fn map(verdict: &Verdict) -> String {
    let hosts = verdict.hosts.len();
    let per_cell = heat::hosts_per_cell(hosts, MOST_CELLS);
    let row = |first: usize| {
        let own = (first..hosts.min(first + per_cell)).map(|it| heat::row(verdict, it, per_cell));
        let worst = own.reduce(|a, b| a.into_iter().zip(b).map(|(a, b)| a.max(b)).collect());
        let cells = worst.into_iter().flatten().enumerate().map(|(column, heat)| {
            let link = verdict.links_of(first).find(|it| it.peer_of(first) == column);
            let title = link.filter(|_| per_cell == 1).map_or(String::new(), |it| {
                let text = format!("{}: {}", verdict.link_name(it), it.finding.statement());
                format!(" title=\"{}\"", escape(&text))
            });
            let mark = if heat == Heat::Itself { ' ' } else { heat.mark() };
            format!("<td class={heat:?}{title}>{mark}")
        });
        format!("<tr><th>{}{}\n", escape(&verdict.hosts[first].name), String::from_iter(cells))
    };
    let keys = [
        (Heat::Usual, "usual"),
        (Heat::Lower, "lower"),
        (Heat::Slow, "slow"),
        (Heat::Failed, "failed"),
    ];
    let keys =
        keys.map(|(it, name)| format!("<span class=\"key {it:?}\">{}</span> {name}", it.mark()));
    let grouped = format!(" A cell is the worst of {per_cell} by {per_cell} hosts.");
    format!(
        "<h2>Links</h2>\n<p>Rows send to columns, which are in the same order.{} {}\n\
         <div class=map><table>\n{}</table></div>\n",
        if per_cell > 1 { &grouped } else { "" },
        keys.join(" "),
        String::from_iter((0..hosts).step_by(per_cell).map(row)),
    )
}

fn details(measurements: &Measurements, verdict: &Verdict, host: usize) -> String {
    let [name, word, .., trouble] = text::row(measurements, verdict, host).map(|it| escape(&it));
    let own = &verdict.hosts[host];
    let check = |it: &Finding| {
        let (status, title, statement) = (status(it.status), it.title(), escape(&it.statement()));
        format!("<tr><td>{status}<td>{title}<td>{statement}<small>{}</small>\n", escape(&it.remedy))
    };
    format!(
        "<details{}><summary><b>{name}</b> <span class={}>{word}</span> {trouble}</summary>\n\
         <table>\n{}</table></details>\n",
        if own.status == Status::Fail { " open" } else { "" },
        own.status,
        String::from_iter(own.findings.iter().map(check)),
    )
}

fn status(status: Status) -> String {
    format!("<span class={status}>{status}</span>")
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
