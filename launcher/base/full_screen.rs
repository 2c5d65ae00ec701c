//! Takes over the terminal for the live screen of `rcx health`, and restores it for whatever else
//! needs it: an SSH prompt, a log line, a panic or the shell.

use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::{mem, panic};

use nix::sys::termios::{
    LocalFlags, SetArg, SpecialCharacterIndices, Termios, tcgetattr, tcsetattr,
};

/// Switches to the alternate screen, hides the cursor and turns off wrapping.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[0m\x1b[?7h\x1b[?25h\x1b[?1049l";

static STATE: Mutex<State> =
    Mutex::new(State { modes: None, lines: Vec::new(), asides: 0, messages: String::new() });

struct State {
    /// The terminal's original modes, while the full screen is shown.
    modes: Option<Termios>,
    /// The lines on the screen.
    lines: Vec<String>,
    asides: usize,
    messages: String,
}

/// Restores the terminal when dropped.
pub struct FullScreen(());

/// While one exists, the full screen draws nothing and reads no keys.
pub struct Aside(());

impl FullScreen {
    /// The terminal is taken over at the first `draw`.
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

    /// Whether the full screen is on the terminal, and so may read keys.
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

/// Restores the terminal until the result is dropped.
pub fn step_aside() -> Aside {
    let mut state = state();
    state.asides += 1;
    state.leave();
    Aside(())
}

/// Whether something else, such as a prompt, has the terminal.
pub fn is_aside() -> bool {
    state().asides > 0
}

impl Drop for Aside {
    fn drop(&mut self) {
        state().asides -= 1;
    }
}

/// Keeps text for stderr until the terminal is restored. Returns false if the full screen is not
/// shown.
pub fn hold(text: &str) -> bool {
    let mut state = state();
    state.modes.is_some().then(|| state.messages += text).is_some()
}

impl State {
    /// Restores the terminal. Errors are ignored, since they mean that it has gone.
    fn leave(&mut self) {
        let Some(modes) = self.modes.take() else { return };
        self.lines.clear();
        let _ = io::stdout().write_all(LEAVE.as_bytes()).and_then(|()| io::stdout().flush());
        let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &modes);
        let _ = io::stderr().write_all(mem::take(&mut self.messages).as_bytes());
    }
}

/// Turns off line buffering and echo, but keeps Ctrl-C and Ctrl-Z as signals. Returns the old
/// modes.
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
