//! The live screen of `rcx health`: runs a check, draws its verdict as results arrive, and handles
//! keys.

mod keys;
mod pages;
mod paint;
mod state;
mod view;

use std::env;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, raise};
use nix::unistd::{getpgrp, tcgetpgrp};
use tokio::time::{MissedTickBehavior, interval};

use self::paint::Paint;
use self::state::{Action, State};
use self::view::{Size, View};
use super::measurements::Measurements;
use super::run::{HealthOptions, Run};
use crate::base::error::{Error, Result};
use crate::base::full_screen::{self, FullScreen};
use crate::base::signals::{SignalAction, Signals};
use crate::remote;
use crate::spec::Host;

/// How often keys and the terminal's size are looked at.
const TICK: Duration = Duration::from_millis(20);
const REFRESH: Duration = Duration::from_millis(100);
/// The time between refreshes is at least this many times what one takes, since judging thousands
/// of hosts is slow.
const WORK_PER_JUDGEMENT: u32 = 5;

/// Whether rcx runs in the foreground of a capable terminal.
pub fn is_possible() -> bool {
    io::stdin().is_terminal()
        && io::stdout().is_terminal()
        && env::var_os("TERM").is_none_or(|it| it != "dumb")
        && !is_in_background()
}

fn is_in_background() -> bool {
    tcgetpgrp(io::stdin()).is_ok_and(|group| group != getpgrp())
}

/// Returns the last measurements, and the signal that ended the screen if no key did.
pub fn show(
    hosts: &[Host],
    options: &HealthOptions,
    hosts_file: Option<PathBuf>,
) -> Result<(Measurements, Option<Signal>)> {
    remote::block_on(async {
        let signals = Signals::listen()
            .map_err(|error| Error::launch(format!("cannot handle signals: {error}")))?;
        let has_colour = env::var_os("NO_COLOR").is_none_or(|it| it.is_empty());
        let state =
            State::new(Measurements::new(hosts.iter().map(|it| (it.clone(), false))), hosts_file);
        let mut screen = Screen {
            terminal: FullScreen::new(),
            view: View::new(Paint { has_colour }, size()),
            run: Some(Run::start(state.blank(), options)),
            state,
            options: options.clone(),
            next_refresh: Instant::now(),
        };
        let signal = screen.serve(signals).await;
        let Screen { terminal, run, state, .. } = screen;
        drop(terminal);
        if let Some(run) = run {
            run.finish().await;
        }
        Ok((state.measurements, signal))
    })
}

struct Screen {
    terminal: FullScreen,
    view: View,
    state: State,
    options: HealthOptions,
    /// While a check is under way.
    run: Option<Run>,
    next_refresh: Instant,
}

impl Screen {
    async fn serve(&mut self, signals: Signals) -> Option<Signal> {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(()) = async {
                    self.run.as_mut()?.step().await;
                    Some(())
                } => {}
                _ = ticks.tick() => match self.tick() {
                    Ok(true) => {}
                    Ok(false) => return None,
                    Err(_) => return Some(Signal::SIGHUP),
                },
                request = signals.next() => match request {
                    SignalAction::Stop(signal) => return Some(signal),
                    SignalAction::Suspend => {
                        let _aside = full_screen::step_aside();
                        let _ = raise(Signal::SIGSTOP);
                    }
                    SignalAction::Forward(_) | SignalAction::Resume => {}
                },
            }
        }
    }

    /// Handles keys and redraws. Returns false when the user quits.
    fn tick(&mut self) -> io::Result<bool> {
        let is_shown = self.terminal.is_shown();
        let keys = if is_shown { keys::typed()? } else { Vec::new() };
        let mut afresh = std::mem::replace(&mut self.view.size, size()) != self.view.size;
        let has_changed = self.refresh() || !keys.is_empty();
        for key in keys {
            match self.state.press(key, self.view.table_rows() as isize) {
                Some(Action::Quit) => return Ok(false),
                Some(Action::Redraw) => afresh = true,
                Some(Action::Check { is_deep }) => {
                    self.end_run();
                    self.options.is_deep = is_deep;
                    let run = self.run.insert(Run::start(self.state.blank(), &self.options));
                    self.state.show(run.measurements().clone());
                }
                None => {}
            }
        }
        if (has_changed || afresh || !is_shown) && !is_in_background() {
            self.terminal.draw(self.view.lines(&mut self.state), afresh)?;
        }
        Ok(true)
    }

    /// Copies the current measurements to the screen if that is due, and returns whether it was.
    fn refresh(&mut self) -> bool {
        let start = Instant::now();
        let is_due = |run: &&Run| run.measurements().is_complete || start >= self.next_refresh;
        let Some(run) = self.run.as_ref().filter(is_due) else { return false };
        self.state.show(Measurements { elapsed: run.elapsed(), ..run.measurements().clone() });
        self.next_refresh = Instant::now() + REFRESH.max(start.elapsed() * WORK_PER_JUDGEMENT);
        if self.state.measurements.is_complete {
            self.end_run();
        }
        true
    }

    fn end_run(&mut self) {
        self.run.take().map(|run| tokio::task::spawn_local(run.finish()));
    }
}

fn size() -> Size {
    let (rows, columns) = console::Term::stdout().size_checked().unwrap_or((24, 80));
    Size { rows: rows.into(), columns: columns.into() }
}
