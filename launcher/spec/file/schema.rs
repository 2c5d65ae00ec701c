//! Keeps `configs/job.schema.json` in step with the flags.

use std::{env, fs};

use clap::{ArgAction, CommandFactory};
use serde_json::{Map, Value, json};

fn schema() -> Value {
    let rcx = crate::cli::Cli::command();
    let scalar = json!({"type": ["string", "number", "boolean"]});
    let mut keys = Map::new();
    keys.insert("version".into(), json!({"const": 1, "description": "The version of this format"}));
    keys.insert(
        "command".into(),
        json!({"type": ["array", "string"], "items": scalar, "description": "The program and its arguments"}),
    );
    for (key, arg) in super::options(rcx.find_subcommand("run").unwrap()) {
        let choices: Vec<String> =
            arg.get_possible_values().iter().map(|it| it.get_name().into()).collect();
        let mut shape = match (&*key, arg.get_action()) {
            ("env", _) => json!({"type": ["object", "array"], "additionalProperties": scalar}),
            ("hosts" | "exclude", _) => json!({"type": ["string", "array", "object"]}),
            (_, ArgAction::Append) => json!({"type": ["string", "array"]}),
            (_, ArgAction::Set) if choices.is_empty() => scalar.clone(),
            (_, ArgAction::Set) => json!({"enum": choices}),
            _ => json!({"type": "boolean"}),
        };
        shape["description"] = arg.get_help().unwrap().to_string().into();
        keys.insert(key, shape);
    }
    let own: Map<String, Value> =
        super::programs::KEYS.iter().map(|&key| (key.into(), keys[key].clone())).collect();
    keys.insert(
        "programs".into(),
        json!({"type": "array", "items": {"type": "object", "properties": own}, "description": "Several programs, in place of command"}),
    );
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "rcx job file",
        "type": "object",
        "properties": keys,
        "patternProperties": {"^(x-|\\.|<<$)": {}},
        "additionalProperties": false,
    })
}

#[test]
fn the_published_schema_has_a_key_for_each_flag() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/configs/job.schema.json");
    let current = serde_json::to_string_pretty(&schema()).unwrap() + "\n";
    if env::var_os("UPDATE_SCHEMA").is_some() {
        fs::write(path, &current).unwrap();
    }
    let is_current = fs::read_to_string(path).unwrap() == current;
    assert!(is_current, "the flags have changed; run UPDATE_SCHEMA=1 cargo test --bin rcx schema");
}
