//! The training example.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Finished, RCX, REPOSITORY, Run, compile, rcx, scratch};

pub fn program() -> PathBuf {
    compile("train", &[Path::new(REPOSITORY).join("examples/train/train.c")])
}

fn train(ranks: u32, folder: &Path, arguments: &[&str]) -> Finished {
    let ranks = ranks.to_string();
    rcx().args(["run", "-n", &ranks]).arg(program()).args(arguments).current_dir(folder).finish()
}

pub fn losses(run: &Finished) -> Vec<f64> {
    let lines = run.stdout.lines().filter_map(|line| line.split_once(": loss "));
    lines.map(|(_, loss)| loss.parse().unwrap()).collect()
}

fn weights(file: &Path) -> Vec<f32> {
    let bytes = fs::read(file).unwrap();
    let (header, data) = bytes.split_at(128);
    assert!(String::from_utf8_lossy(header).contains(&format!("({},)", data.len() / 4)));
    data.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

fn largest_difference(folder: &Path, one: &str, other: &str) -> f32 {
    let (one, other) = (weights(&folder.join(one)), weights(&folder.join(other)));
    assert_eq!(one.len(), other.len());
    assert!(one.iter().chain(&other).all(|weight| weight.is_finite()));
    one.iter().zip(other).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}

#[test]
fn the_loss_falls_and_all_ranks_end_with_identical_weights() {
    let run = train(4, scratch().path(), &[]).success();
    let losses = losses(&run);
    assert!(losses.len() == 20 && losses[19] < losses[0] / 3.0, "{losses:?}");
    assert!(run.stdout.contains("with 4 CPU ranks"), "{}", run.stdout);
    assert!(run.stdout.contains("weights are identical on all ranks"), "{}", run.stdout);
}

#[test]
fn sixteen_ranks_match_one_within_rounding() {
    let folder = scratch();
    let folder = folder.path();
    // 16 divides neither batch, and the second leaves some ranks without an example.
    for (batch, epochs, rate) in [("250", "5", "0.5"), ("13", "1", "0.05")] {
        let settings = ["--batch", batch, "--epochs", epochs, "--learning-rate", rate];
        for (ranks, file) in [(1, "--save=one.npy"), (16, "--save=many.npy")] {
            train(ranks, folder, &[&settings[..], &[file]].concat()).success();
        }
        assert!(largest_difference(folder, "one.npy", "many.npy") < 1e-4);
    }
    train(1, folder, &["--batch=14", "--epochs=1", "--learning-rate=0.05", "--save=other.npy"])
        .success();
    assert!(largest_difference(folder, "one.npy", "other.npy") > 1e-2, "the bound means nothing");
}

#[test]
fn a_text_trains_the_same_model_however_it_was_saved() {
    let folder = scratch();
    let clean = "Grüße aus 東京 🚢\nand back again\n".repeat(20);
    let marked = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let outputs = [clean.as_bytes(), marked.as_bytes(), &little, &big].map(|bytes| {
        fs::write(folder.path().join("my text.txt"), bytes).unwrap();
        train(2, folder.path(), &["my text.txt", "--epochs", "3"]).success().stdout
    });
    assert!(outputs[0].contains(&format!("on {} characters", clean.len())), "{}", outputs[0]);
    assert!(outputs.iter().all(|output| *output == outputs[0]), "{outputs:#?}");
}

#[test]
fn bad_input_is_named_before_training_and_harms_no_file() {
    let folder = scratch();
    for (name, content) in [("short", "hi"), ("binary", "ELF\0\0\0\0\0"), ("text", "a long line")] {
        fs::write(folder.path().join(name), content).unwrap();
    }
    for (arguments, message) in [
        (&["absent"][..], "cannot open absent"),
        (&["."], "cannot read ."),
        (&["short"], "short needs at least 7 characters"),
        (&["binary"], "binary is not text, or is UTF-16 without a byte-order mark"),
        (&["--epochs", "3x"], "--epochs must be a whole number"),
        (&["--learning-rate", "nan"], "--learning-rate must be above 0"),
        (&["--epoch", "3"], "there is no option --epoch"),
        (&["text", "--save", "./text"], "would overwrite the text"),
        (&["--save", "nowhere/weights"], "cannot write nowhere/weights"),
    ] {
        let run = train(2, folder.path(), arguments).exits(2).says(message);
        assert!(losses(&run).is_empty());
    }
    assert_eq!(fs::read_to_string(folder.path().join("text")).unwrap(), "a long line");
}

/// Cargo builds examples with the whole suite, but not for one test target.
fn rust_program() -> PathBuf {
    let program = Path::new(RCX).with_file_name("examples").join("train");
    let modified = |path: &Path| fs::metadata(path).and_then(|it| it.modified()).ok();
    let rule = fs::read_to_string(program.with_extension("d")).unwrap_or_default();
    let sources = rule.split_whitespace().filter(|word| word.ends_with(".rs"));
    if modified(&program) <= sources.filter_map(|source| modified(source.as_ref())).max() {
        let mut cargo = Command::new(env!("CARGO"));
        let built = cargo.args(["build", "--example", "train"]).current_dir(REPOSITORY).status();
        assert!(built.unwrap().success());
    }
    program
}

#[test]
fn the_rust_example_gives_the_same_losses() {
    let rust = rust_program();
    let run = rcx().args(["run", "-n", "3"]).arg(rust).arg("--epochs=2").finish().success();
    let (rust, c) = (losses(&run), losses(&train(1, scratch().path(), &["--epochs=2"])));
    assert!(
        rust.len() == 2 && rust.iter().zip(&c).all(|(a, b)| (a - b).abs() < 2e-4),
        "{rust:?} {c:?}"
    );
}
