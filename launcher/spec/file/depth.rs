//! Bounds how deeply a file nests, before it is loaded.
//!
//! Loading takes time that grows with the square of the depth. Only the parser knows which brackets
//! are text, and only through its own interface can it be stopped early.

use std::mem::MaybeUninit;

use libyaml_rs as yaml;

pub const DEEPEST: usize = 32;

/// The line on which the limit is passed. Mistakes of syntax are left for loading to report.
pub fn too_deep(text: &str) -> Option<u64> {
    let mut parser = MaybeUninit::<yaml::yaml_parser_t>::uninit();
    let mut event = MaybeUninit::<yaml::yaml_event_t>::uninit();
    let (parser, event) = (parser.as_mut_ptr(), event.as_mut_ptr());
    let (mut depth, mut found): (usize, Option<u64>) = (0, None);
    // SAFETY: the parser is initialised before use, never moves, and is deleted while `text` is
    // still borrowed. An event is read only after a successful parse, and is deleted once.
    unsafe {
        if yaml::yaml_parser_initialize(parser).fail {
            return None;
        }
        yaml::yaml_parser_set_encoding(parser, yaml::YAML_UTF8_ENCODING);
        yaml::yaml_parser_set_input_string(parser, text.as_ptr(), text.len() as u64);
        while found.is_none() && !yaml::yaml_parser_parse(parser, event).fail {
            let (kind, line) = ((*event).type_, (*event).start_mark.line);
            yaml::yaml_event_delete(event);
            match kind {
                yaml::YAML_SEQUENCE_START_EVENT | yaml::YAML_MAPPING_START_EVENT => depth += 1,
                yaml::YAML_SEQUENCE_END_EVENT | yaml::YAML_MAPPING_END_EVENT => depth -= 1,
                yaml::YAML_STREAM_END_EVENT => break,
                _ => {}
            }
            found = (depth > DEEPEST).then_some(line + 1);
        }
        yaml::yaml_parser_delete(parser);
    }
    found
}
