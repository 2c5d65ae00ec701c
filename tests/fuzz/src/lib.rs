//! Feeds a parser seeded mutations of good input. It fails if the parser panics, hangs or takes
//! memory out of proportion, and prints the input that did it.
//!
//! `RCX_FUZZ_SEED` chooses the inputs, and `RCX_FUZZ_ROUNDS` multiplies their number.

mod memory;
mod mutation;

use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{env, process, thread};

use fastrand::Rng;

/// For inputs of some kilobytes, on a busy machine and without optimisation.
const TIME_LIMIT: Duration = Duration::from_secs(20);
/// What a short input may stand for at the stated limits, such as 65,536 hosts.
const MEMORY_LIMIT: usize = 256 << 20;
const MOST_KEPT: usize = 256;

/// Gives `parse` about `count` inputs. It returns whether it accepted one, and those that it does
/// are mutated further. It must accept every example, and refuse some mutant.
pub fn fuzz(count: u64, examples: &[impl AsRef<[u8]>], mut parse: impl FnMut(&[u8]) -> bool) {
    let setting = |name| env::var(name).map_or(1, |it| it.parse::<u64>().expect(name));
    let mut random = Rng::with_seed(setting("RCX_FUZZ_SEED"));
    let mut kept: Vec<Vec<u8>> = examples.iter().map(|it| it.as_ref().to_vec()).collect();
    let latest = &Mutex::new(Vec::new());
    thread::scope(|scope| {
        let (tick, ticks) = mpsc::channel();
        scope.spawn(move || watch(&ticks, latest));
        let mut attempt = |input: &[u8]| {
            input.clone_into(&mut latest.lock().unwrap());
            tick.send(()).unwrap();
            check(input, &mut parse)
        };
        for example in &kept {
            assert!(attempt(example), "the example {} was refused", shown(example));
        }
        let mut refusals = 0;
        for _ in 0..count * setting("RCX_FUZZ_ROUNDS") {
            let input = mutation::mutant(&kept, &mut random);
            if !attempt(&input) {
                refusals += 1;
            } else if kept.len() < examples.len() + MOST_KEPT {
                kept.push(input);
            } else {
                kept[examples.len() + random.usize(..MOST_KEPT)] = input;
            }
        }
        assert!(refusals > 0 && kept.len() > examples.len(), "every mutant had the same fate");
    });
}

/// As [`fuzz`], for a parser that is given only text.
pub fn fuzz_text(count: u64, examples: &[&str], mut parse: impl FnMut(&str) -> bool) {
    fuzz(count, examples, |bytes| parse(&String::from_utf8_lossy(bytes)));
}

fn check(input: &[u8], parse: &mut impl FnMut(&[u8]) -> bool) -> bool {
    let (outcome, bytes) =
        memory::peak_of(|| panic::catch_unwind(AssertUnwindSafe(|| parse(input))));
    assert!(bytes <= MEMORY_LIMIT, "{} MiB were taken for {}", bytes >> 20, shown(input));
    outcome.unwrap_or_else(|_| panic!("that panic came from {}", shown(input)))
}

/// A thread that hangs cannot be stopped, so this ends the process.
fn watch(ticks: &Receiver<()>, latest: &Mutex<Vec<u8>>) {
    loop {
        match ticks.recv_timeout(TIME_LIMIT) {
            Ok(()) => {}
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {
                let _ =
                    writeln!(io::stderr(), "a parser hangs on {}", shown(&latest.lock().unwrap()));
                process::abort();
            }
        }
    }
}

fn shown(input: &[u8]) -> String {
    format!("b\"{}\"", input.escape_ascii())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "that panic came from")]
    fn an_overflow_is_found() {
        fuzz_text(2000, &["n=5"], |text| {
            let number = text.strip_prefix("n=").and_then(|it| it.parse::<u32>().ok());
            number.map(|it| it.checked_add(1).unwrap()).is_some()
        });
    }

    #[test]
    #[should_panic(expected = "MiB were taken")]
    fn a_trusted_length_is_found() {
        fuzz(2000, &[[1, 0, 0, 0]], |bytes| {
            let Some(length) = bytes.first_chunk().map(|it| u32::from_le_bytes(*it)) else {
                return false;
            };
            !std::hint::black_box(vec![0u8; length as usize]).is_empty()
        });
    }
}
