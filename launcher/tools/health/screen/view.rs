//! Lays the state out as lines for a terminal of any size.

use console::measure_text_width;

use super::pages;
use super::paint::{Paint, fit, fit_end};
use super::state::{Page, State};
use crate::base::format;
use crate::tools::health::report::{heat, text};
use crate::tools::health::verdict::{Disposition, Status};

const SMALLEST: Size = Size { rows: 8, columns: 40 };
/// The title above, and the verdict and the keys below.
const FRAME_ROWS: usize = 3;
const LONGEST_NAME: usize = 24;
const LEAST_TROUBLE: usize = 14;
const HINTS: [&str; 8] =
    ["q quit", "? help", "n next", "Enter details", "r again", "d deeper", "x exclude", "s save"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Size {
    pub rows: usize,
    pub columns: usize,
}

pub struct View {
    pub paint: Paint,
    pub size: Size,
    /// The first host of the table.
    top: usize,
}

/// The widths of the table's columns, in the order of [`text::row`]. Zero hides one.
struct Columns {
    widths: [usize; 6],
    hosts_per_cell: usize,
    cell_width: usize,
    map_width: usize,
}

impl View {
    pub fn new(paint: Paint, size: Size) -> Self {
        Self { paint, size, top: 0 }
    }

    /// How many hosts the table has room for. The selected one's details get at least a third.
    pub fn table_rows(&self) -> usize {
        let body = self.size.rows.saturating_sub(FRAME_ROWS + 2);
        (body - body / 3).max(1)
    }

    pub fn lines(&mut self, state: &mut State) -> Vec<String> {
        let (Size { rows, columns: width }, paint) = (self.size, self.paint);
        if rows < SMALLEST.rows || width < SMALLEST.columns {
            return vec![fit("too small; q quits", width)];
        }
        let (verdict, room) = (&state.verdict, rows - FRAME_ROWS);
        let mut body = if state.page == Page::Table { self.table(state) } else { Vec::new() };
        let (heading, page) = match state.page {
            Page::Problems => ("Problems".into(), pages::problems(verdict, paint, width)),
            Page::Help => ("Help".into(), pages::help(paint, width)),
            _ => (host_heading(state), pages::host(verdict, state.selected, paint, width)),
        };
        let left = room - body.len() - 1;
        state.scroll = state.scroll.min(page.len().saturating_sub(left));
        let more = match page.len().saturating_sub(state.scroll + left) {
            0 => String::new(),
            lines => format!("{lines} more "),
        };
        body.push(paint.bar(&(fit(&format!(" {heading}"), width - more.len()) + &more)));
        body.extend(page.into_iter().skip(state.scroll).take(left));
        body.resize(room, String::new());
        [vec![self.title(state)], body, vec![self.verdict(state), self.prompt(state)]].concat()
    }

    fn title(&self, state: &State) -> String {
        let measurements = &state.measurements;
        let time = format!(
            "{}{:.1} s ",
            if measurements.is_deep { "deep, " } else { "" },
            measurements.elapsed.as_secs_f64()
        );
        let counts = format!(" rcx health   {}", text::counts(measurements, &state.verdict));
        self.paint.bar(&(fit(&counts, self.size.columns - time.len() - 1) + " " + &time))
    }

    fn verdict(&self, state: &State) -> String {
        let (measurements, verdict) = (&state.measurements, &state.verdict);
        if measurements.is_complete {
            let sentence = format!(" Verdict: {}", text::sentence(measurements, verdict));
            return self.paint.status(verdict.status(), &fit(&sentence, self.size.columns));
        }
        let awaited = verdict.hosts.iter().filter(|it| it.disposition == Disposition::Awaited);
        let names = format::some_of(awaited.map(|it| it.name.clone()));
        let waiting = if names.is_empty() { names } else { format!(" waiting for {names}") };
        self.paint.bold(&fit(&format!(" Checking...{waiting}"), self.size.columns))
    }

    fn prompt(&self, state: &State) -> String {
        let width = self.size.columns;
        match (&state.typing, &state.notice) {
            (Some(name), _) => {
                let question = " Enter saves the list as: ";
                question.to_owned() + &fit_end(&(format::plain(name) + "_"), width - question.len())
            }
            (_, Some(notice)) => self.paint.bold(&fit(&format!(" {notice}"), width)),
            _ => {
                let mut line = String::new();
                for hint in HINTS {
                    if line.len() + hint.len() < width {
                        line += &format!(" {hint} ");
                    }
                }
                self.paint.faint(line.trim_end())
            }
        }
    }

    fn table(&mut self, state: &State) -> Vec<String> {
        let (hosts, paint) = (state.verdict.hosts.len(), self.paint);
        let shown = self.table_rows().min(hosts);
        let highest = state.selected.min(hosts - shown);
        self.top = self.top.clamp((state.selected + 1).saturating_sub(shown), highest);
        let columns = Columns::new(state, self.size.columns);
        let titles = ["host", "", "gpus", "sends", "latency", "trouble"].map(String::from);
        let map_title = match columns.hosts_per_cell {
            1 => "links".into(),
            several => format!("links, {several} to a cell"),
        };
        let map_title = if columns.map_width < map_title.len() { "" } else { &map_title };
        let mut lines = vec![paint.bold(&format!(" {}{map_title}", columns.fit(titles).concat()))];
        for host in self.top..self.top + shown {
            let mut cells = columns.fit(text::row(&state.measurements, &state.verdict, host));
            let own = &state.verdict.hosts[host];
            let has_status =
                !matches!(own.disposition, Disposition::Awaited | Disposition::Excluded);
            let text = if host == state.selected {
                paint.bar(&format!(">{}", cells.concat()))
            } else if has_status {
                cells[1] = paint.status(own.status, &cells[1]);
                cells[5] = paint.status(own.status.max(Status::Warn), &cells[5]);
                format!(" {}", cells.concat())
            } else {
                paint.faint(&format!(" {}", cells.concat()))
            };
            let heats = heat::row(&state.verdict, host, columns.hosts_per_cell).into_iter();
            let map = heats
                .filter(|_| columns.map_width > 0)
                .map(|it| paint.cell(it, columns.cell_width));
            lines.push(text + &String::from_iter(map));
        }
        lines
    }
}

fn host_heading(state: &State) -> String {
    let (hosts, place) = (&state.verdict.hosts, state.selected);
    let disposition = match hosts[place].disposition {
        Disposition::Avoided => ", left out to avoid a link",
        Disposition::Excluded => ", excluded",
        _ => "",
    };
    format!("{} ({} of {}){disposition}", hosts[place].name, place + 1, hosts.len())
}

impl Columns {
    /// As room runs out the latency goes first, then the GPUs, then the speed.
    fn new(state: &State, width: usize) -> Self {
        let hosts = &state.verdict.hosts;
        let room = width * 2 / 5;
        let hosts_per_cell = heat::hosts_per_cell(hosts.len(), room);
        let cells = hosts.len().div_ceil(hosts_per_cell);
        let cell_width = if 2 * cells <= room { 2 } else { 1 };
        let map_width = if hosts.len() > 1 { cells * cell_width } else { 0 };
        let longest = hosts.iter().map(|it| measure_text_width(&it.name)).max().unwrap_or(0);
        let name = longest.clamp("host".len(), LONGEST_NAME.min(width / 4));
        let mut widths = [name + 2, 5, 0, 0, 0, 0];
        let mut left = width - 1 - map_width - widths[0] - widths[1];
        for (column, wanted) in [(3, 10), (2, 5), (4, 9)] {
            if left >= wanted + LEAST_TROUBLE {
                (widths[column], left) = (wanted, left - wanted);
            }
        }
        widths[5] = left;
        Self { widths, hosts_per_cell, cell_width, map_width }
    }

    fn fit(&self, cells: [String; 6]) -> [String; 6] {
        std::array::from_fn(|column| match self.widths[column] {
            0 => String::new(),
            width if column == 0 && ends_in_a_number(&cells[0]) => {
                fit_end(&cells[0], width - 2) + "  "
            }
            width => fit(&cells[column], width - 1) + " ",
        })
    }
}

/// `gpu-rack3-17` differs from its neighbours at the end, and `gpu17.example.org` at the start.
fn ends_in_a_number(name: &str) -> bool {
    name.trim_end_matches(')').ends_with(|it: char| it.is_ascii_digit())
}
