//! The terminal while a command draws on all of it. Whatever else needs the terminal (a question,
//! a message, a panic, the shell) gets it back as it was.

use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::{mem, panic};

use nix::sys::termios::{
    LocalFlags, SetArg, SpecialCharacterIndices, Termios, tcgetattr, tcsetattr,
};

/// The second screen, without a cursor and without wrapping.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[0m\x1b[?7h\x1b[?25h\x1b[?1049l";

static STATE: Mutex<State> =
    Mutex::new(State { modes: None, lines: Vec::new(), asides: 0, messages: String::new() });

struct State {
    /// The user's, while the terminal is taken.
    modes: Option<Termios>,
    /// What it shows.
    lines: Vec<String>,
    asides: usize,
    messages: String,
}

/// Gives the terminal back when dropped.
pub struct FullScreen(());

/// While one lives, nothing is drawn and no key is taken.
pub struct Aside(());

impl FullScreen {
    /// The terminal is taken at the first drawing.
    pub fn new() -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let report = panic::take_hook();
            panic::set_hook(Box::new(move |details| {
                STATE.try_lock().iter_mut().for_each(|state| state.leave());
                report(details);
            }));
        });
        Self(())
    }

    /// Whether it is on the terminal, whose keys are then the command's.
    pub fn is_shown(&self) -> bool {
        state().modes.is_some()
    }

    /// Draws the lines that have changed, or with `afresh` all of them.
    pub fn draw(&self, lines: Vec<String>, afresh: bool) -> io::Result<()> {
        let mut state = state();
        if state.asides > 0 {
            return Ok(());
        }
        let mut text = String::new();
        if state.modes.is_none() {
            state.modes = Some(take_keys()?);
            text += ENTER;
        }
        if afresh || state.lines.len() != lines.len() {
            state.lines.clear();
            text += "\x1b[2J";
        }
        for (row, line) in
            lines.iter().enumerate().filter(|&(row, it)| state.lines.get(row) != Some(it))
        {
            text += &format!("\x1b[{};1H\x1b[K{line}", row + 1);
        }
        state.lines = lines;
        let mut stdout = io::stdout().lock();
        stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush())
    }
}

impl Drop for FullScreen {
    fn drop(&mut self) {
        state().leave();
    }
}

/// Lends the terminal out, if it is taken.
pub fn step_aside() -> Aside {
    let mut state = state();
    state.asides += 1;
    state.leave();
    Aside(())
}

impl Drop for Aside {
    fn drop(&mut self) {
        state().asides -= 1;
    }
}

/// Keeps text for stderr until the terminal is given back. False if it is not taken.
pub fn hold(text: &str) -> bool {
    let mut state = state();
    state.modes.is_some().then(|| state.messages += text).is_some()
}

impl State {
    /// Errors mean that the terminal has gone.
    fn leave(&mut self) {
        let Some(modes) = self.modes.take() else { return };
        self.lines.clear();
        let _ = io::stdout().write_all(LEAVE.as_bytes()).and_then(|()| io::stdout().flush());
        let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &modes);
        let _ = io::stderr().write_all(mem::take(&mut self.messages).as_bytes());
    }
}

/// Keys arrive one by one and unseen, and Ctrl-C and Ctrl-Z stay signals. Returns the old modes.
fn take_keys() -> io::Result<Termios> {
    let modes = tcgetattr(io::stdin())?;
    let mut direct = modes.clone();
    direct.local_flags.remove(LocalFlags::ICANON | LocalFlags::ECHO);
    direct.control_chars[SpecialCharacterIndices::VMIN as usize] = 1;
    direct.control_chars[SpecialCharacterIndices::VTIME as usize] = 0;
    tcsetattr(io::stdin(), SetArg::TCSANOW, &direct)?;
    Ok(modes)
}

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}
