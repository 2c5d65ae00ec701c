//! Limits how deeply a job file nests, before serde loads it.
//!
//! Loading takes time that grows with the square of the depth, and serde cannot be stopped early.
//! Counting brackets would not do, since only a parser knows which of them are in strings.

use libyaml_safer::{EventData, Parser};

pub const DEEPEST: usize = 32;

/// The line on which the limit is passed, if it is. Syntax errors are left for the loader to
/// report.
pub fn too_deep(text: &str) -> Option<u64> {
    let (mut input, mut parser) = (text.as_bytes(), Parser::new());
    parser.set_input_string(&mut input);
    let mut depth = 0;
    parser.map_while(Result::ok).find_map(|event| {
        match event.data {
            EventData::SequenceStart { .. } | EventData::MappingStart { .. } => depth += 1,
            EventData::SequenceEnd | EventData::MappingEnd => depth -= 1,
            _ => {}
        }
        (depth > DEEPEST).then_some(event.start_mark.line + 1)
    })
}
