//! What the screen shows, and what each key does to it.

use std::path::PathBuf;

use super::keys::Key;
use crate::base::format;
use crate::tools::health::measurements::Measurements;
use crate::tools::health::report;
use crate::tools::health::verdict::{Disposition, Status, Verdict, judge};

const USUAL_FILE: &str = "healthy-hosts.txt";

pub struct State {
    pub measurements: Measurements,
    pub verdict: Verdict,
    pub selected: usize,
    pub page: Page,
    /// The first line that is shown of a page other than the table.
    pub scroll: usize,
    /// What is being typed as the list's file name.
    pub typing: Option<String>,
    /// The outcome of the last key, until the next.
    pub notice: Option<String>,
    hosts_file: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Page {
    Table,
    Host,
    Problems,
    Help,
}

pub enum Action {
    Check { is_deep: bool },
    Redraw,
    Quit,
}

impl State {
    pub fn new(measurements: Measurements, hosts_file: Option<PathBuf>) -> Self {
        Self {
            verdict: judge(&measurements),
            measurements,
            selected: 0,
            page: Page::Table,
            scroll: 0,
            typing: None,
            notice: None,
            hosts_file: hosts_file.unwrap_or_else(|| USUAL_FILE.into()),
        }
    }

    /// Shows new measurements, and keeps the user's exclusions.
    pub fn show(&mut self, mut measurements: Measurements) {
        for (new, old) in measurements.hosts.iter_mut().zip(&self.measurements.hosts) {
            new.is_excluded = old.is_excluded;
        }
        (self.verdict, self.measurements) = (judge(&measurements), measurements);
    }

    /// Empty measurements of the same hosts.
    pub fn blank(&self) -> Measurements {
        Measurements::new(
            self.measurements.hosts.iter().map(|it| (it.host.clone(), it.is_excluded)),
        )
    }

    /// `leap` is how far a page key goes.
    pub fn press(&mut self, key: Key, leap: isize) -> Option<Action> {
        self.notice = None;
        if let Some(name) = self.typing.take() {
            self.type_name(name, key);
            return None;
        }
        match key {
            Key::Up | Key::Char('k') => self.go(-1),
            Key::Down | Key::Char('j') => self.go(1),
            Key::PageUp => self.go(-leap),
            Key::PageDown | Key::Char(' ') => self.go(leap),
            Key::Home | Key::Char('g') => self.go(isize::MIN),
            Key::End | Key::Char('G') => self.go(isize::MAX),
            Key::Char('n') => self.next_trouble(),
            Key::Enter => self.toggle(Page::Host),
            Key::Char('p') => self.toggle(Page::Problems),
            Key::Char('?' | 'h') => self.toggle(Page::Help),
            Key::Escape => self.toggle(Page::Table),
            Key::Char('x') => self.exclude(),
            Key::Char('s' | 'w') => self.typing = Some(self.hosts_file.display().to_string()),
            Key::Char('r') => return Some(Action::Check { is_deep: false }),
            Key::Char('d') => return Some(Action::Check { is_deep: true }),
            Key::Char('\x0c') => return Some(Action::Redraw),
            Key::Char('q') => return Some(Action::Quit),
            Key::Backspace | Key::Char(_) => {}
        }
        None
    }

    /// Moves the selection or scrolls. `View` clamps the scroll position, since only it knows a
    /// page's length.
    fn go(&mut self, lines: isize) {
        let last = self.measurements.hosts.len() - 1;
        match self.page {
            Page::Table => self.selected = self.selected.saturating_add_signed(lines).min(last),
            _ => self.scroll = self.scroll.saturating_add_signed(lines),
        }
    }

    fn toggle(&mut self, page: Page) {
        (self.page, self.scroll) = (if self.page == page { Page::Table } else { page }, 0);
    }

    fn next_trouble(&mut self) {
        let (verdict, count) = (&self.verdict, self.verdict.hosts.len());
        let has_trouble = |&host: &usize| {
            let mut own_links = verdict.links_of(host).filter(|link| link.culprit.is_none());
            verdict.hosts[host].status > Status::Ok
                || own_links.any(|it| it.finding.status > Status::Ok)
        };
        match (1..=count).map(|step| (self.selected + step) % count).find(has_trouble) {
            Some(host) => (self.selected, self.scroll) = (host, 0),
            None => self.notice = Some("no host has trouble".into()),
        }
    }

    fn exclude(&mut self) {
        self.measurements.hosts[self.selected].is_excluded ^= true;
        self.verdict = judge(&self.measurements);
        if self.verdict.hosts[self.selected].disposition == Disposition::Awaited {
            self.notice = Some("it counts once it has been checked; r checks again".into());
        }
    }

    fn type_name(&mut self, mut name: String, key: Key) {
        match key {
            Key::Enter if !name.is_empty() => return self.save(name),
            Key::Escape => return,
            Key::Backspace => _ = name.pop(),
            Key::Char('\x15') => name.clear(),
            Key::Char(character) if !character.is_control() => name.push(character),
            _ => {}
        }
        self.typing = Some(name);
    }

    fn save(&mut self, name: String) {
        // Keep the original path unless it was edited, since it may not be valid UTF-8.
        if name != self.hosts_file.display().to_string() {
            self.hosts_file = name.into();
        }
        let outcome = report::write_hosts(&self.hosts_file, &self.measurements, &self.verdict);
        self.notice = Some(format::plain(&outcome.unwrap_or_else(|error| error.to_string())));
    }
}
