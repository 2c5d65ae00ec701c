//! What `rcx bench` prints: nccl-tests' columns as each size is done, or JSON at the end.

use std::fmt;
use std::io::{self, Write};

use rcx_runtime::{Collective, Communicator, Memory};
use serde::Serialize;

use crate::workload::Case;
use crate::workload::timing::Timing;
use crate::workload::vendor::VendorComm;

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
    #[serde(skip_serializing_if = "Option::is_none")]
    compared_with: Option<Library>,
    results: Vec<Row>,
    #[serde(skip)]
    bus_factor: f64,
    #[serde(skip)]
    as_json: bool,
}

#[derive(Serialize)]
struct Library {
    name: &'static str,
    version: String,
}

#[derive(Serialize)]
struct Row {
    bytes: usize,
    count: usize,
    algorithm: String,
    #[serde(flatten)]
    own: Figures,
    #[serde(skip_serializing_if = "Option::is_none")]
    compared: Option<Figures>,
    /// The other library's time divided by rcx's.
    #[serde(skip_serializing_if = "Option::is_none")]
    speedup: Option<f64>,
}

#[derive(Serialize)]
struct Figures {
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
    pub own: Outcome,
    pub vendor: Option<Outcome>,
}

/// What one library did at one size.
pub struct Outcome {
    pub timing: Timing,
    pub wrong: u64,
}

impl Report {
    pub fn begin(
        case: Case,
        memory: Memory,
        world: &Communicator,
        vendor: Option<&VendorComm>,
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
            compared_with: vendor.map(|it| Library { name: it.name, version: it.version.clone() }),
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
        let mut out = io::stdout();
        writeln!(
            out,
            "# {collective} on {ranks} rank{plural}, {placement}, {memory} memory{transport}"
        )?;
        let (mut names, mut units) = ("", "");
        if let Some(Library { name, version }) = &self.compared_with {
            writeln!(out, "#{:>55}{:>37}", "rcx", format!("{name} {version}"))?;
            names = "       time    algbw    busbw  #wrong  speed-up";
            units = "               (us)   (GB/s)   (GB/s)";
        }
        writeln!(
            out,
            "#       size       count    type  redop  root       time    algbw    busbw  #wrong{names}  algorithm\n\
             #        (B)  (elements)                            (us)   (GB/s)   (GB/s){units}"
        )
    }

    pub fn add(&mut self, measured: Measured) -> io::Result<()> {
        let Measured { bytes, count, algorithm, own, vendor } = measured;
        let figures = |Outcome { timing, wrong }| {
            let algbw_gb_s = bytes as f64 / timing.median / 1e9;
            let (time_us, min_time_us) = (timing.median * 1e6, timing.fastest * 1e6);
            Figures {
                time_us,
                min_time_us,
                algbw_gb_s,
                busbw_gb_s: algbw_gb_s * self.bus_factor,
                wrong,
            }
        };
        let (own, compared) = (figures(own), vendor.map(figures));
        let speedup = compared.as_ref().map(|it| it.time_us / own.time_us);
        if !self.as_json {
            let (name, op) = (self.data_type, self.op.unwrap_or("none"));
            let root = self.root.map_or(-1, i64::from);
            let beside =
                compared.as_ref().zip(speedup).map(|(it, ratio)| format!(" {it} {ratio:>8.2}x"));
            writeln!(
                io::stdout(),
                "{bytes:>12} {count:>11} {name:>7} {op:>6} {root:>5} {own}{}  {algorithm}",
                beside.unwrap_or_default()
            )?;
        }
        self.results.push(Row { bytes, count, algorithm, own, compared, speedup });
        Ok(())
    }

    pub fn finish(self) -> io::Result<()> {
        let mut out = io::stdout();
        if self.as_json {
            return writeln!(out, "{}", serde_json::to_string_pretty(&self)?);
        }
        let rows = self.results.len() as f64;
        let total: f64 = self.results.iter().map(|row| row.own.busbw_gb_s).sum();
        writeln!(out, "# Avg bus bandwidth    : {:.2}", total / rows)?;
        let Some(Library { name, .. }) = self.compared_with else { return Ok(()) };
        let logarithms = self.results.iter().filter_map(|row| row.speedup).map(f64::ln);
        let mean = (logarithms.sum::<f64>() / rows).exp();
        writeln!(
            out,
            "# Speed-up over {name}   : {mean:.2}x, as a geometric mean; above 1x, rcx is faster"
        )
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { time_us, algbw_gb_s, busbw_gb_s, wrong, .. } = self;
        write!(formatter, "{time_us:>10.2} {algbw_gb_s:>8.2} {busbw_gb_s:>8.2} {wrong:>7}")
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
