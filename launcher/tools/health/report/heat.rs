//! The heat map of the screen and the HTML report: a row for each sender, and a column for one or
//! more receivers.

use crate::tools::health::verdict::{Status, Verdict};

/// From best to worst, so that a cell for several links shows the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Heat {
    Untested,
    Itself,
    Usual,
    /// Below 80% of the usual speed, which is still healthy.
    Lower,
    Slow,
    Failed,
}

/// How many hosts share a column if there is room for `cells` columns.
pub fn hosts_per_cell(hosts: usize, cells: usize) -> usize {
    hosts.div_ceil(cells.max(1)).max(1)
}

pub fn row(verdict: &Verdict, host: usize, per_cell: usize) -> Vec<Heat> {
    let mut cells = vec![Heat::Untested; verdict.hosts.len().div_ceil(per_cell)];
    cells[host / per_cell] = Heat::Itself;
    let usual = verdict.usual.map_or(0.0, |it| it.bytes_per_second);
    for link in verdict.links_of(host) {
        let heat = match (link.finding.status, link.sent_by(host)) {
            (Status::Fail, _) => Heat::Failed,
            (Status::Warn, _) => Heat::Slow,
            (Status::Ok, Some(rate)) if rate < 0.8 * usual => Heat::Lower,
            (Status::Ok, Some(_)) => Heat::Usual,
            (Status::Ok, None) => Heat::Untested,
        };
        let cell = &mut cells[link.peer_of(host) / per_cell];
        *cell = heat.max(*cell);
    }
    cells
}

impl Heat {
    /// The character for a cell, which makes the map readable without colour.
    pub fn mark(self) -> char {
        match self {
            Self::Untested => ' ',
            Self::Itself => '\\',
            Self::Usual => '+',
            Self::Lower => '-',
            Self::Slow => '!',
            Self::Failed => 'X',
        }
    }
}
