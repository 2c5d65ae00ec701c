//! What `rcx tune` prints: a row for each measurement under a progress bar, or JSON at the end.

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
        let style = ProgressStyle::with_template("rcx: tuning {wide_bar} {pos}/{len} {elapsed}");
        Self {
            as_json,
            bar: ProgressBar::hidden().with_style(style.expect("the template is valid")),
        }
    }

    pub(super) fn begin(&mut self, measurements: u64) {
        self.row(["collective", "bytes", "selected", "us", "best", "us", "ratio"]);
        self.bar.set_length(measurements);
        self.bar.set_draw_target(ProgressDrawTarget::stderr());
        self.bar.tick();
    }

    pub(super) fn add(&mut self, measurement: &Measurement) {
        let cells = |time: &Time| (time.choice.to_string(), format!("{:.2}", time.seconds * 1e6));
        let (selected, best) = (cells(measurement.selected()), cells(measurement.best()));
        self.row([
            measurement.collective.name(),
            &measurement.bytes.to_string(),
            &selected.0,
            &selected.1,
            &best.0,
            &best.1,
            &format!("{:.2}", measurement.slowdown()),
        ]);
        self.bar.inc(1);
        if Some(self.bar.position()) == self.bar.length() {
            self.bar.finish_and_clear();
        }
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
            self.bar.suspend(|| {
                print(format_args!(
                    "{collective:13} {bytes:>10}  {selected:24} {its_time:>9}  {best:24} {best_time:>9} {ratio:>5}"
                ));
            });
        }
    }
}

/// Ignores errors, so that a closed pipe does not lose the measurements.
fn print(line: impl std::fmt::Display) {
    let _ = writeln!(io::stdout(), "{line}");
}
