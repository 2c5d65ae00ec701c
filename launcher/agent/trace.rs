//! Sends the ranks' events for `--trace`, with their times moved to the head's clock.
//!
//! The head reads its clock between a question and its answer, which bounds the offset between the
//! two clocks. The offset changes only as far as those bounds demand, so a clock that is already
//! right stays so, and any other is wrong by at most the quickest message's travel time.

use std::time::{Duration, Instant};

use rcx_runtime::recorder::Event;

use super::conn::HeadConn;
use crate::base::os::unix_nanoseconds;
use crate::protocol::IoReport;

/// This many questions follow each other at once, since the first may find the head busy.
const FIRST_ANSWERS: u32 = 16;
/// Later ones follow the clocks' drift.
const BETWEEN_QUESTIONS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct TraceSender {
    /// The nanoseconds to add to this host's times.
    offset: i64,
    answers: u32,
    last_question: Option<Instant>,
    /// Events that came before the first answer.
    held: Vec<(u32, Vec<Event>, u64)>,
}

impl TraceSender {
    /// Asks if a question is due. The first must go out before any rank has exited, so that its
    /// answer comes before the order to stop.
    pub fn ask_clock(&mut self, head: &mut HeadConn) {
        if self.last_question.is_none_or(|it| it.elapsed() >= BETWEEN_QUESTIONS) {
            self.ask(head);
        }
    }

    fn ask(&mut self, head: &mut HeadConn) {
        self.last_question = Some(Instant::now());
        head.send(IoReport::AskClock(unix_nanoseconds()));
        head.flush();
    }

    pub fn set_clock(&mut self, asked: u64, heads_time: u64, head: &mut HeadConn) {
        let [least, most] =
            [unix_nanoseconds(), asked].map(|it| heads_time.wrapping_sub(it) as i64);
        self.offset = self.offset.max(least).min(most);
        self.answers += 1;
        if self.answers < FIRST_ANSWERS {
            self.ask(head);
        }
        for (rank, events, lost) in std::mem::take(&mut self.held) {
            self.send(rank, events, lost, head);
        }
    }

    pub fn send(&mut self, rank: u32, mut events: Vec<Event>, lost: u64, head: &mut HeadConn) {
        if self.answers == 0 {
            return self.held.push((rank, events, lost));
        }
        for event in &mut events {
            event.nanoseconds = event.nanoseconds.saturating_add_signed(self.offset);
        }
        head.send(IoReport::Trace { rank, events, lost });
    }
}
