//! Decides who gets what people type: a debugger that has stopped in some rank, or else the rank
//! that reads standard input. It does no I/O and has no clock; `router` carries out its actions.
//!
//! A *keyboard* is rcx's own terminal or an `rcx attach`. It serves one debugger at a time, and is
//! read only when someone wants a line.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::protocol::{PromptId, PromptReport, PromptRequest};

/// After a debugger lets its rank run, the keyboard waits this long for that rank's next stop, so
/// that stepping stays with one rank. A step that takes longer may be waiting for another rank.
const STEP_TIME: Duration = Duration::from_secs(1);

/// Later keyboards have higher numbers, and are preferred.
pub type KeyboardId = u64;
pub const TERMINAL: KeyboardId = 0;

#[derive(Debug, PartialEq)]
pub enum Action {
    ReadLine(KeyboardId),
    ToPrompt(PromptId, PromptRequest),
    /// For the rank that reads standard input. Empty bytes end that.
    ToStdin(Vec<u8>),
    /// What is typed now goes to another rank's debugger than before.
    Switched(u32),
    /// This rank's debugger waits, and no keyboard may serve it.
    Unattended(u32),
}

#[derive(Default)]
struct Keyboard {
    /// The only rank that it serves.
    rank: Option<u32>,
    /// The rank whose debugger it served last, and when that one left.
    last: Option<(u32, Duration)>,
    is_reading: bool,
    /// Read, and not passed on yet. An empty line is Ctrl-D, or the end of a client's input.
    line: Option<Vec<u8>>,
    /// A client's input has ended. The terminal's never does.
    has_ended: bool,
}

impl Keyboard {
    fn may_serve(&self, rank: u32) -> bool {
        self.rank.is_none_or(|only| only == rank)
    }

    /// The rank for whose next stop it waits, and until when.
    fn awaited_step(&self, now: Duration) -> Option<(u32, Duration)> {
        self.last.map(|(rank, left)| (rank, left + STEP_TIME)).filter(|&(_, until)| now < until)
    }
}

struct Prompt {
    id: PromptId,
    keyboard: Option<KeyboardId>,
    wants_line: bool,
    unattended_since: Option<Duration>,
}

pub struct Typing {
    keyboards: BTreeMap<KeyboardId, Keyboard>,
    /// In the order of their stops.
    prompts: Vec<Prompt>,
    /// The rank that reads typed lines as its standard input, while it is ready for one.
    pub stdin_wanted_by: Option<u32>,
    /// A debugger that is unattended for this long gets the end of its input, so that a forgotten
    /// breakpoint does not hold the hosts for ever.
    patience: Option<Duration>,
}

impl Typing {
    pub fn new(patience: Option<Duration>) -> Self {
        Self { keyboards: BTreeMap::new(), prompts: Vec::new(), stdin_wanted_by: None, patience }
    }

    pub fn add_keyboard(&mut self, id: KeyboardId, rank: Option<u32>) {
        self.keyboards.insert(id, Keyboard { rank, ..Keyboard::default() });
        // Whoever attaches takes over from the terminal, at which nobody may be sitting.
        let taken =
            |it: &Prompt| it.keyboard == Some(TERMINAL) && rank.is_none_or(|r| r == it.id.rank);
        self.prompts.iter_mut().filter(|it| taken(it)).for_each(|it| it.keyboard = None);
    }

    pub fn remove_keyboard(&mut self, id: KeyboardId) {
        self.keyboards.remove(&id);
        self.prompts.iter_mut().for_each(|it| it.keyboard = it.keyboard.filter(|&it| it != id));
    }

    pub fn on_line(&mut self, id: KeyboardId, line: Vec<u8>) {
        if let Some(keyboard) = self.keyboards.get_mut(&id) {
            keyboard.has_ended = line.is_empty() && id != TERMINAL;
            (keyboard.is_reading, keyboard.line) = (false, Some(line));
        }
    }

    pub fn on_report(&mut self, id: PromptId, report: PromptReport, now: Duration) {
        let index = self.prompts.iter().position(|it| it.id == id);
        match (report, index) {
            (PromptReport::Stopped, _) => self.prompts.push(Prompt {
                id,
                keyboard: None,
                wants_line: false,
                unattended_since: None,
            }),
            (PromptReport::WantLine, Some(index)) => self.prompts[index].wants_line = true,
            (PromptReport::Left, Some(index)) => {
                let keyboard = self.prompts.remove(index).keyboard;
                if let Some(keyboard) = keyboard.and_then(|it| self.keyboards.get_mut(&it)) {
                    keyboard.last = Some((id.rank, now));
                }
            }
            (_, None) => {}
        }
    }

    /// Forgets the ranks that `have_gone`, as with their host or their attempt.
    pub fn forget(&mut self, have_gone: impl Fn(u32) -> bool) {
        self.prompts.retain(|it| !have_gone(it.id.rank));
        self.stdin_wanted_by.take_if(|rank| have_gone(*rank));
    }

    pub fn is_reading(&self, id: KeyboardId) -> bool {
        self.keyboards.get(&id).is_some_and(|it| it.is_reading)
    }

    /// Whether someone is attached, or has a debugger on the terminal.
    pub fn is_attended(&self, now: Duration) -> bool {
        self.keyboards.iter().any(|(&id, keyboard)| {
            id != TERMINAL || self.is_busy(id) || keyboard.awaited_step(now).is_some()
        })
    }

    pub fn is_prompting(&self, rank: u32) -> bool {
        self.prompts.iter().any(|it| it.id.rank == rank && it.keyboard.is_some())
    }

    /// The ranks in which a debugger has stopped.
    pub fn at_breakpoints(&self) -> Vec<u32> {
        self.prompts.iter().map(|it| it.id.rank).collect()
    }

    fn is_busy(&self, id: KeyboardId) -> bool {
        self.prompts.iter().any(|it| it.keyboard == Some(id))
    }

    /// When [`Self::advance`] must be called even if nothing happens.
    pub fn deadline(&self, now: Duration) -> Option<Duration> {
        let steps = self.keyboards.values().filter_map(|it| Some(it.awaited_step(now)?.1));
        let waits =
            self.prompts.iter().filter_map(|it| Some(it.unattended_since? + self.patience?));
        steps.chain(waits).min()
    }

    /// Call this after every change.
    pub fn advance(&mut self, now: Duration) -> Vec<Action> {
        let mut actions = Vec::new();
        // The second round is for a debugger whose keyboard the first found to have ended.
        for _ in 0..2 {
            (0..self.prompts.len()).for_each(|index| self.find_keyboard(index, now, &mut actions));
            self.pass_lines(now, &mut actions);
        }
        self.prompts.retain(|prompt| {
            let waited = prompt.unattended_since.map(|since| now.saturating_sub(since));
            let is_over = waited.zip(self.patience).is_some_and(|(waited, limit)| waited >= limit);
            actions.extend(is_over.then_some(Action::ToPrompt(prompt.id, PromptRequest::Decline)));
            !is_over
        });
        actions
    }

    fn find_keyboard(&mut self, index: usize, now: Duration, actions: &mut Vec<Action>) {
        let Prompt { id, keyboard: None, .. } = self.prompts[index] else { return };
        let is_able = |it: &Keyboard| it.may_serve(id.rank) && !it.has_ended;
        let is_free = |number: KeyboardId, it: &Keyboard| {
            !self.is_busy(number) && it.awaited_step(now).is_none_or(|(rank, _)| rank == id.rank)
        };
        let free =
            self.keyboards.iter().filter(|(number, it)| is_able(it) && is_free(**number, it));
        // One that has served this rank keeps it, unless that is the terminal.
        let best = free.max_by_key(|(number, it)| {
            (**number != TERMINAL, it.rank.is_some(), it.last.is_some_and(|it| it.0 == id.rank))
        });
        let is_hopeless = !self.keyboards.values().any(is_able);
        let prompt = &mut self.prompts[index];
        if let Some((&number, keyboard)) = best {
            prompt.keyboard = Some(number);
            if keyboard.last.is_none_or(|(rank, _)| rank != id.rank) {
                actions.push(Action::Switched(id.rank));
            }
            actions.push(Action::ToPrompt(id, PromptRequest::Begin));
        }
        if is_hopeless && prompt.unattended_since.is_none() {
            actions.push(Action::Unattended(id.rank));
        }
        prompt.unattended_since = is_hopeless.then(|| prompt.unattended_since.unwrap_or(now));
    }

    fn pass_lines(&mut self, now: Duration, actions: &mut Vec<Action>) {
        for (&id, keyboard) in self.keyboards.iter_mut().rev() {
            let prompt = self.prompts.iter_mut().find(|it| it.keyboard == Some(id));
            let feeds_stdin = prompt.is_none()
                && keyboard.awaited_step(now).is_none()
                && self.stdin_wanted_by.is_some_and(|rank| keyboard.may_serve(rank));
            let prompt = prompt.filter(|it| it.wants_line);
            if prompt.is_none() && !feeds_stdin {
                continue;
            }
            // The end of a client's input stays, for whoever asks next.
            let line = if keyboard.has_ended { Some(Vec::new()) } else { keyboard.line.take() };
            // A client that only watches, with its input at an end, must not end anybody's.
            let is_passed = !keyboard.has_ended;
            match (line, prompt) {
                (None, _) if keyboard.is_reading => {}
                (None, _) => {
                    keyboard.is_reading = true;
                    actions.push(Action::ReadLine(id));
                }
                (Some(line), Some(prompt)) if is_passed => {
                    prompt.wants_line = false;
                    actions.push(Action::ToPrompt(prompt.id, PromptRequest::Line(line)));
                }
                (Some(_), Some(prompt)) => prompt.keyboard = None,
                (Some(line), None) if is_passed || keyboard.rank.is_some() => {
                    self.stdin_wanted_by = None;
                    actions.push(Action::ToStdin(line));
                }
                (Some(_), None) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Action::*;
    use super::PromptReport::*;
    use super::*;

    const START: Duration = Duration::ZERO;

    fn id(rank: u32) -> PromptId {
        PromptId { rank, number: 1 }
    }

    fn report(typing: &mut Typing, rank: u32, report: PromptReport) -> Vec<Action> {
        typing.on_report(id(rank), report, START);
        typing.advance(START)
    }

    fn begin(rank: u32) -> Action {
        ToPrompt(id(rank), PromptRequest::Begin)
    }

    #[test]
    fn a_terminal_stays_with_a_rank_that_steps_and_then_serves_the_next() {
        let mut typing = Typing::new(None);
        typing.add_keyboard(TERMINAL, None);
        typing.stdin_wanted_by = Some(0);
        assert_eq!(typing.advance(START), [ReadLine(TERMINAL)]);
        assert!(!typing.is_attended(START));
        assert_eq!(report(&mut typing, 2, Stopped), [Switched(2), begin(2)]);
        assert_eq!(report(&mut typing, 1, Stopped), []);
        typing.on_line(TERMINAL, b"next\n".into());
        assert_eq!(typing.advance(START), []);
        let line = PromptRequest::Line(b"next\n".into());
        assert_eq!(report(&mut typing, 2, WantLine), [ToPrompt(id(2), line)]);
        assert_eq!(report(&mut typing, 2, Left), []);
        assert_eq!(report(&mut typing, 2, Stopped), [begin(2)]);
        assert_eq!(report(&mut typing, 2, Left), []);
        assert!(typing.is_attended(START));
        assert_eq!(typing.deadline(START), Some(STEP_TIME));
        assert_eq!(typing.advance(STEP_TIME), [Switched(1), begin(1)]);
    }

    #[test]
    fn a_debugger_outlasts_its_client_but_not_the_limit() {
        let limit = Duration::from_secs(600);
        let mut typing = Typing::new(Some(limit));
        typing.add_keyboard(1, Some(0));
        assert_eq!(report(&mut typing, 2, Stopped), [Unattended(2)]);
        typing.add_keyboard(2, None);
        assert_eq!(typing.advance(START), [Switched(2), begin(2)]);
        assert_eq!(typing.deadline(START), None);
        assert_eq!(report(&mut typing, 2, WantLine), [ReadLine(2)]);
        typing.on_line(2, Vec::new());
        assert_eq!(typing.advance(limit), [Unattended(2)]);
        assert_eq!(typing.advance(2 * limit), [ToPrompt(id(2), PromptRequest::Decline)]);
    }

    #[test]
    fn only_a_client_that_names_the_rank_ends_its_standard_input() {
        for (rank, expected) in [(None, vec![]), (Some(3), vec![ToStdin(vec![])])] {
            let mut typing = Typing::new(None);
            typing.add_keyboard(1, rank);
            typing.stdin_wanted_by = Some(3);
            typing.on_line(1, Vec::new());
            assert_eq!(typing.advance(START), expected);
        }
    }
}
