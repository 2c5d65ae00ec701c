//! Draws a schedule as an SVG picture for `rcx algo`. Time runs to the right, and each sequence is
//! a row.

use std::fmt;

use quick_xml::escape::escape;

use crate::verify::{TimedStep, timeline};
use crate::{Action, FileAlgorithm};

const LEFT: u32 = 120;
const TOP: u32 = 64;
const COLUMN: u32 = 60;
const ROW: u32 = 20;
const GAP_BETWEEN_RANKS: u32 = 10;
const BOX_WIDTH: u32 = 36;
const BOX_HEIGHT: u32 = 16;

const LEGEND: [(&str, &str); 5] = [
    ("send", "#bcd9f5"),
    ("receive", "#c5e8c1"),
    ("reduce", "#fbd3a2"),
    ("copy", "#ddd0ee"),
    ("wait", "#e4e4e4"),
];

/// A picture of a file's schedule, which displays as SVG.
pub struct Drawing<'a> {
    file: &'a FileAlgorithm,
    timed_steps: Vec<TimedStep>,
    /// The top of each rank's rows, followed by the bottom of the last.
    tops: Vec<u32>,
}

impl<'a> Drawing<'a> {
    pub fn new(file: &'a FileAlgorithm) -> Self {
        let mut tops = vec![TOP];
        for plan in &file.schedule().plans {
            let rows = plan.sequences.len().max(1) as u32;
            tops.push(tops[tops.len() - 1] + rows * ROW + GAP_BETWEEN_RANKS);
        }
        Self { file, timed_steps: timeline(file.schedule()).unwrap_or_default(), tops }
    }

    /// Returns the middle of a step's left edge.
    fn anchor(&self, timed: &TimedStep) -> (u32, u32) {
        (
            LEFT + timed.time * COLUMN,
            self.tops[timed.rank as usize] + timed.sequence * ROW + ROW / 2,
        )
    }

    fn heading(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header = self.file.header();
        let name = escape(self.file.name().replace(char::is_control, " "));
        let title = format!("{name}: {} on {} ranks", header.purpose, header.ranks);
        writeln!(out, r#"<text x="8" y="22" font-size="15">{title}</text>"#)?;
        for (x, (word, colour)) in (8..).step_by(84).zip(LEGEND) {
            writeln!(out, r#"<rect x="{x}" y="36" width="14" height="14" fill="{colour}"/>"#)?;
            writeln!(out, r#"<text x="{}" y="47">{word}</text>"#, x + 19)?;
        }
        Ok(())
    }

    fn rows(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (rank, (plan, edges)) in
            self.file.schedule().plans.iter().zip(self.tops.windows(2)).enumerate()
        {
            let (top, height) = (edges[0], edges[1] - edges[0] - GAP_BETWEEN_RANKS);
            writeln!(out, r##"<rect y="{top}" width="100%" height="{height}" fill="#f6f6f6"/>"##)?;
            writeln!(out, r#"<text x="8" y="{}" font-weight="bold">rank {rank}</text>"#, top + 14)?;
            for sequence in 0..plan.sequences.len() as u32 {
                writeln!(
                    out,
                    r#"<text x="72" y="{}">tb {sequence}</text>"#,
                    top + sequence * ROW + 14
                )?;
            }
        }
        Ok(())
    }

    fn messages(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, r##"<g stroke="#35618f" stroke-opacity="0.45">"##)?;
        for receiver in &self.timed_steps {
            let Some(sender) = receiver.sender else { continue };
            let ((x1, y1), (x2, y2)) =
                (self.anchor(&self.timed_steps[sender]), self.anchor(receiver));
            writeln!(out, r#"<line x1="{}" y1="{y1}" x2="{x2}" y2="{y2}"/>"#, x1 + BOX_WIDTH)?;
        }
        writeln!(out, "</g>")
    }

    fn step(&self, out: &mut fmt::Formatter<'_>, timed: &TimedStep) -> fmt::Result {
        let (x, y) = self.anchor(timed);
        let action = timed.step.action;
        let (_, colour) = LEGEND[match action {
            Action::Send { .. } => 0,
            Action::Receive { operand: None, .. } => 1,
            Action::Receive { .. } | Action::Reduce { .. } => 2,
            Action::Copy { .. } => 3,
            Action::Wait => 4,
        }];
        writeln!(
            out,
            concat!(
                r#"<g><title>step {}: {}</title>"#,
                r#"<rect x="{}" y="{}" width="{}" height="{}" rx="3" fill="{}"/>"#,
                r#"<text x="{}" y="{}" text-anchor="middle">{}</text></g>"#
            ),
            timed.index,
            timed.step,
            x,
            y - BOX_HEIGHT / 2,
            BOX_WIDTH,
            BOX_HEIGHT,
            colour,
            x + BOX_WIDTH / 2,
            y + 4,
            action.msccl_type(),
        )
    }
}

impl fmt::Display for Drawing<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns = self.timed_steps.iter().map(|timed| timed.time + 1).max().unwrap_or(0);
        let (width, height) = (LEFT + columns.max(8) * COLUMN, self.tops[self.tops.len() - 1]);
        write!(out, r#"<svg xmlns="http://www.w3.org/2000/svg" "#)?;
        writeln!(
            out,
            r#"width="{width}" height="{height}" font-family="sans-serif" font-size="11">"#
        )?;
        writeln!(out, r#"<rect width="100%" height="100%" fill="white"/>"#)?;
        self.heading(out)?;
        self.rows(out)?;
        self.messages(out)?;
        self.timed_steps.iter().try_for_each(|timed| self.step(out, timed))?;
        writeln!(out, "</svg>")
    }
}
