//! What `rcx bench` prints: nccl-tests' columns as each size is done, or JSON at the end.

use std::io::{self, Write};

use rcx_runtime::{Collective, Communicator, Memory};
use serde::Serialize;

use crate::workload::Case;
use crate::workload::timing::Timing;

/// The JSON's version, which is raised only when a field is removed or changes its meaning.
const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Report {
    version: u32,
    collective: &'static str,
    ranks: u32,
    #[serde(rename = "type")]
    data_type: &'static str,
    op: Option<&'static str>,
    root: Option<u32>,
    in_place: bool,
    memory: String,
    /// Rank 0's, between hosts.
    transport: Option<String>,
    results: Vec<Row>,
    #[serde(skip)]
    bus_factor: f64,
    #[serde(skip)]
    as_json: bool,
}

#[derive(Serialize)]
struct Row {
    bytes: usize,
    count: usize,
    algorithm: String,
    time_us: f64,
    min_time_us: f64,
    algbw_gb_s: f64,
    busbw_gb_s: f64,
    wrong: u64,
}

/// The result for one size.
pub struct Measured {
    pub bytes: usize,
    pub count: usize,
    pub algorithm: String,
    pub timing: Timing,
    pub wrong: u64,
}

impl Report {
    pub fn begin(
        case: Case,
        memory: Memory,
        world: &Communicator,
        as_json: bool,
    ) -> io::Result<Self> {
        let (Case { collective, in_place, .. }, ranks) = (case, world.size());
        let report = Self {
            version: VERSION,
            collective: collective.name(),
            ranks,
            data_type: case.data_type.name(),
            op: collective.reduces().then(|| case.op_name()),
            root: collective.has_root().then_some(case.root),
            in_place,
            memory: memory.to_string(),
            transport: world.transport(),
            results: Vec::new(),
            bus_factor: bus_factor(collective, ranks),
            as_json,
        };
        if !as_json {
            report.print_heading()?;
        }
        Ok(report)
    }

    fn print_heading(&self) -> io::Result<()> {
        let Self { collective, ranks, memory, .. } = self;
        let plural = if *ranks == 1 { "" } else { "s" };
        let transport = self
            .transport
            .as_ref()
            .map(|it| format!(", between hosts by {it}"))
            .unwrap_or_default();
        let placement = if self.in_place { "in place" } else { "out of place" };
        writeln!(
            io::stdout(),
            "# {collective} on {ranks} rank{plural}, {placement}, {memory} memory{transport}\n\
             #       size       count    type  redop  root       time    algbw    busbw  #wrong  algorithm\n\
             #        (B)  (elements)                            (us)   (GB/s)   (GB/s)"
        )
    }

    pub fn add(&mut self, measured: Measured) -> io::Result<()> {
        let Measured { bytes, count, algorithm, timing, wrong } = measured;
        let (time_us, min_time_us) = (timing.median * 1e6, timing.fastest * 1e6);
        let algbw_gb_s = bytes as f64 / timing.median / 1e9;
        let busbw_gb_s = algbw_gb_s * self.bus_factor;
        if !self.as_json {
            let (name, op) = (self.data_type, self.op.unwrap_or("none"));
            let root = self.root.map_or(-1, i64::from);
            writeln!(
                io::stdout(),
                "{bytes:>12} {count:>11} {name:>7} {op:>6} {root:>5} {time_us:>10.2} \
                 {algbw_gb_s:>8.2} {busbw_gb_s:>8.2} {wrong:>7}  {algorithm}"
            )?;
        }
        let row =
            Row { bytes, count, algorithm, time_us, min_time_us, algbw_gb_s, busbw_gb_s, wrong };
        self.results.push(row);
        Ok(())
    }

    pub fn finish(self) -> io::Result<()> {
        if self.as_json {
            return writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&self)?);
        }
        let total: f64 = self.results.iter().map(|row| row.busbw_gb_s).sum();
        writeln!(io::stdout(), "# Avg bus bandwidth    : {:.2}", total / self.results.len() as f64)
    }
}

/// What the busiest link must carry for each byte of the size, as nccl-tests defines it.
fn bus_factor(collective: Collective, ranks: u32) -> f64 {
    let from_others = f64::from(ranks - 1) / f64::from(ranks);
    match collective {
        Collective::AllReduce => 2.0 * from_others,
        Collective::Broadcast | Collective::Reduce => 1.0,
        _ => from_others,
    }
}
