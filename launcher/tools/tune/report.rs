//! What `rcx tune` prints: a progress bar, and then a row for each measurement, or JSON.

use std::io::{self, Write};
use std::path::Path;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use rcx_algorithms::Memory;
use rcx_runtime::DataType;
use serde_json::{Value, json};

use super::{Measurement, Time};
use crate::base::log;

pub struct Report {
    as_json: bool,
    /// Drawn only on a terminal.
    bar: ProgressBar,
}

impl Report {
    pub fn new(as_json: bool) -> Self {
        let style = ProgressStyle::with_template("rcx: tuning {wide_bar} {percent}% {elapsed}");
        Self {
            as_json,
            bar: ProgressBar::hidden().with_style(style.expect("the template is valid")),
        }
    }

    pub(super) fn begin(&mut self, steps: u64) {
        self.bar.set_length(steps);
        self.bar.set_draw_target(ProgressDrawTarget::stderr());
        self.bar.tick();
    }

    pub(super) fn advance(&mut self) {
        self.bar.inc(1);
    }

    pub(super) fn add(&mut self, measurement: &Measurement) {
        if !self.bar.is_finished() {
            self.bar.finish_and_clear();
            self.row(["collective", "bytes", "selected", "us", "best", "us", "ratio"]);
        }
        let cells = |time: &Time| (time.choice.to_string(), format!("{:.2}", time.seconds * 1e6));
        let (selected, best) = (cells(measurement.selected()), cells(measurement.best()));
        self.row([
            measurement.collective.name(),
            &measurement.bytes.to_string(),
            &selected.0,
            &selected.1,
            &best.0,
            &best.1,
            &if measurement.is_inconclusive() {
                "noisy".into()
            } else {
                format!("{:.2}", measurement.slowdown())
            },
        ]);
    }

    pub(super) fn pass_on(&self, line: &str) {
        self.bar.suspend(|| log::say(line));
    }

    pub fn finish(
        self,
        ranks: u32,
        memory: Memory,
        data_type: DataType,
        measurements: &[Measurement],
        saved: Option<&Path>,
    ) {
        if !self.as_json {
            return;
        }
        let time =
            |it: &Time| json!({ "algorithm": it.choice.to_string(), "time_us": it.seconds * 1e6 });
        let results = measurements.iter().map(|it| {
            json!({
                "collective": it.collective.name(),
                "bytes": it.bytes,
                "noisy": it.is_noisy,
                "counted": !it.is_inconclusive(),
                "selected": time(it.selected()),
                "best": time(it.best()),
                "candidates": it.times.iter().map(time).collect::<Value>(),
            })
        });
        print(json!({
            "ranks": ranks,
            "memory": memory.to_string(),
            "type": data_type.name(),
            "algorithm_dir": saved.map(Path::to_string_lossy),
            "results": results.collect::<Value>(),
        }));
    }

    fn row(&self, [collective, bytes, selected, its_time, best, best_time, ratio]: [&str; 7]) {
        if !self.as_json {
            print(format_args!(
                "{collective:13} {bytes:>10}  {selected:24} {its_time:>9}  {best:24} {best_time:>9} {ratio:>5}"
            ));
        }
    }
}

/// Ignores errors, so that a closed pipe does not lose the measurements.
fn print(line: impl std::fmt::Display) {
    let _ = writeln!(io::stdout(), "{line}");
}
