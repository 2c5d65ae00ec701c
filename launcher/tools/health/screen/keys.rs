//! Reads keys for the live screen without blocking, which the `console` crate cannot do.

use std::io;
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::read;

const ESCAPE: char = '\x1b';

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Up,
    Down,
    PageUp,
    PageDown,
    Home,
    End,
    Enter,
    Escape,
    Backspace,
    Char(char),
}

/// The keys that are waiting. An error means that the terminal has gone.
pub fn typed() -> io::Result<Vec<Key>> {
    let stdin = io::stdin();
    if poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) != Ok(1) {
        return Ok(Vec::new());
    }
    let mut bytes = [0; 4096];
    match read(&stdin, &mut bytes) {
        Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
        Ok(length) => Ok(parse(&String::from_utf8_lossy(&bytes[..length]))),
        Err(Errno::EINTR | Errno::EAGAIN) => Ok(Vec::new()),
        Err(error) => Err(error.into()),
    }
}

fn parse(mut text: &str) -> Vec<Key> {
    let mut keys = Vec::new();
    while let Some(first) = text.chars().next() {
        text = &text[first.len_utf8()..];
        keys.extend(match first {
            ESCAPE if text.starts_with(['[', 'O']) => {
                let end =
                    text[1..].find(|it| ('@'..='~').contains(&it)).map_or(text.len(), |at| at + 2);
                let sequence = &text[1..end];
                text = &text[end..];
                named(sequence)
            }
            ESCAPE => Some(Key::Escape),
            '\r' | '\n' => Some(Key::Enter),
            '\x7f' | '\x08' => Some(Key::Backspace),
            other => Some(Key::Char(other)),
        });
    }
    keys
}

fn named(sequence: &str) -> Option<Key> {
    Some(match sequence {
        "A" => Key::Up,
        "B" => Key::Down,
        "5~" => Key::PageUp,
        "6~" => Key::PageDown,
        "H" | "1~" | "7~" => Key::Home,
        "F" | "4~" | "8~" => Key::End,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequences_are_one_key_and_unknown_ones_type_no_letters() {
        let keys = parse("\x1b[B\x1bOA\x1b[1;5Dé\x1bOR\x1b[6~\x1bq\x1b[");
        assert_eq!(
            keys,
            [Key::Down, Key::Up, Key::Char('é'), Key::PageDown, Key::Escape, Key::Char('q')]
        );
    }
}
