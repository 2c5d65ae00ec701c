//! Small changes to an input. Most keep the shape of its words, so that they get past the first check.

use std::ops::Range;

use fastrand::Rng;

const LONGEST: usize = 64 << 10;

/// With `|` between them.
const NUMBERS: &str = "0|1|2|3|7|-1|-2|00|+1|64|255|256|1024|32768|65535|65536|1048576|2147483647|\
    2147483648|4294967295|4294967296|-2147483648|9223372036854775807|-9223372036854775808|\
    18446744073709551615|18446744073709551616|1e308|0.0000000001|0x10|ffffffff";

const PIECES: [&[u8]; 20] = [
    b"\0",
    b"\r\n",
    b"\r",
    b"\n",
    b"\t",
    b"\xef\xbb\xbf",
    b"\xff\xfe",
    b"\xfe\xff",
    b"\xc3",
    "é".as_bytes(),
    "İ".as_bytes(),
    "\u{a0}".as_bytes(),
    "\u{2028}".as_bytes(),
    "🦀".as_bytes(),
    b"&#0;",
    // The largest numbers of fixed and of varying width.
    b"\xff\xff\xff\x0f",
    b"\xff\xff\xff\x3f",
    b"\xff\xff\xff\xff\x0f",
    b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
    b"\0\0\0\0",
];

pub fn mutant(kept: &[Vec<u8>], random: &mut Rng) -> Vec<u8> {
    let mut input = random.choice(kept).expect("there are examples").clone();
    for _ in 0..1 << random.u8(..5).saturating_sub(2) {
        let other = &kept[random.usize(..kept.len())];
        let (range, replacement) = edit(&input, other, random);
        input.splice(range, replacement);
        input.truncate(LONGEST);
    }
    input
}

/// A part of `input`, and what to put in its place.
fn edit(input: &[u8], other: &[u8], random: &mut Rng) -> (Range<usize>, Vec<u8>) {
    let at = random.usize(..=input.len());
    let span = |length: usize| at..input.len().min(at + length);
    let (is_word, is_line) = (u8::is_ascii_alphanumeric, |it: &u8| *it != b'\n');
    let mut take =
        |fits: fn(&u8) -> bool| other[run(other, random.usize(..=other.len()), fits)].to_vec();
    let (word, line) = (take(is_word), take(is_line));
    match random.u8(..14) {
        0..4 => {
            let number = random.choice(NUMBERS.split('|').collect::<Vec<_>>());
            (run(input, at, u8::is_ascii_digit), number.unwrap_or_default().into())
        }
        4 | 5 => (run(input, at, is_word), word),
        6 => (run(input, at, is_line), if random.bool() { line } else { Vec::new() }),
        7 => {
            let end = run(input, at, is_line).end;
            (end..end, [b"\n", &line[..]].concat())
        }
        8 => (span(1), vec![random.u8(..)]),
        9 => (span(random.usize(..2)), vec![random.u8(b' '..=b'~')]),
        10 => {
            let piece = PIECES[random.usize(..PIECES.len())];
            (span(if random.bool() { piece.len() } else { 0 }), piece.into())
        }
        11 => (span(1 << random.u8(..12)), Vec::new()),
        // Deep nesting and long lists.
        12 => (at..at, input[span(random.usize(1..40))].repeat(1 << random.u8(..11))),
        _ => (at..input.len(), other[random.usize(..=other.len())..].to_vec()),
    }
}

/// The stretch of fitting bytes that is around `at`, or else next after it.
fn run(input: &[u8], at: usize, fits: fn(&u8) -> bool) -> Range<usize> {
    let Some(inside) = (at..input.len()).find(|&it| fits(&input[it])) else { return at..at };
    let start = input[..inside].iter().rposition(|it| !fits(it)).map_or(0, |it| it + 1);
    start..inside + input[inside..].iter().take_while(|it| fits(it)).count()
}
