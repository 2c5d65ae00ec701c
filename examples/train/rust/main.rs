//! The training example on the safe Rust API, for CPUs. It gives the C program's losses.
//!
//! ```sh
//! cargo build --release --example train
//! rcx run -n 4 target/release/examples/train [TEXT_FILE]
//! ```

mod model;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use rcx_runtime::{Communicator, Reduction};

use crate::model::{CONTEXT, Model};

const LEARNING_RATE: f32 = 0.5;
const SEED: u64 = 1;
const MAX_TEXT_BYTES: u64 = 64 << 20;

/// Trains a character-level model on all ranks of the job.
#[derive(Parser)]
#[command(name = "train")]
struct Options {
    /// The text; only rank 0's host needs it [default: a built-in text]
    text_file: Option<PathBuf>,
    /// Passes over the text
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    epochs: u32,
    /// Examples per step, over all ranks together
    #[arg(long, default_value_t = 256, value_parser = value_parser!(u32).range(1..=65_536))]
    batch: u32,
}

fn main() -> Result<()> {
    let options: Options = Options::parse();
    let world: Communicator = Communicator::world()?;
    let mut text: Vec<u8> = share_text(&world, options.text_file.as_deref())?;
    let model: Model = Model::new(number_symbols(&mut text));

    let mut weights: Vec<f32> = vec![0.0; model.weight_count()];
    if world.rank() == 0 {
        let mut random: Random = Random(!SEED);
        weights.fill_with(|| (f64::from(random.next()) / 2f64.powi(32) - 0.5) as f32 * 0.4);
    }
    world.broadcast(&mut weights, 0).run()?;
    train(&world, &model, &mut weights, &text, &options)?;

    let mut everyones: Vec<f32> = vec![0.0; weights.len() * world.size() as usize];
    world.all_gather(&weights, &mut everyones).run()?;
    ensure!(everyones.chunks(weights.len()).all(|it| it == weights), "the ranks' weights differ");
    if world.rank() == 0 {
        println!("weights are identical on all ranks");
    }
    Ok(world.finalize()?)
}

fn train(
    world: &Communicator,
    model: &Model,
    weights: &mut [f32],
    text: &[u8],
    options: &Options,
) -> Result<()> {
    let starts: usize = text.len() - CONTEXT;
    let steps: usize = starts.div_ceil(options.batch as usize);
    let loss_at: usize = weights.len();
    // The loss is summed with the gradients. The padding lets MSCCL files serve the count.
    let mut gradients: Vec<f32> = vec![0.0; (loss_at + 1).next_multiple_of(1024)];
    let mut velocities: Vec<f32> = vec![0.0; weights.len()];
    let mut random: Random = Random(SEED);
    for epoch in 1..=options.epochs {
        let mut loss: f64 = 0.0;
        for _ in 0..steps {
            gradients.fill(0.0);
            // Every rank draws the whole batch, and computes its share.
            for example in 0..options.batch {
                let window: &[u8] = &text[random.next() as usize % starts..][..=CONTEXT];
                if example % world.size() == world.rank() {
                    let own_loss: f32 = model.add_gradients(weights, window, &mut gradients);
                    gradients[loss_at] += own_loss;
                }
            }
            world.all_reduce_in_place(&mut gradients, Reduction::Sum).run()?;

            for ((weight, velocity), gradient) in
                weights.iter_mut().zip(&mut velocities).zip(&gradients)
            {
                // Left to decay into subnormal numbers, it would slow the CPU down.
                *velocity = if velocity.abs() < 1e-20 { 0.0 } else { 0.9 * *velocity } + gradient;
                *weight -= LEARNING_RATE / options.batch as f32 * *velocity;
            }
            loss += f64::from(gradients[loss_at]) / f64::from(options.batch) / steps as f64;
        }
        if world.rank() == 0 {
            println!("epoch {epoch}: loss {loss:.4}");
        }
    }
    Ok(())
}

fn share_text(world: &Communicator, path: Option<&Path>) -> Result<Vec<u8>> {
    let mut text: Vec<u8> = match path {
        _ if world.rank() != 0 => Vec::new(),
        Some(path) => {
            read_text(path).with_context(|| format!("cannot train on {}", path.display()))?
        }
        None => include!("../text.inc").into(),
    };
    let mut length: [u64; 1] = [text.len() as u64];
    world.broadcast(&mut length, 0).run()?;
    text.resize(length[0] as usize, 0);
    world.broadcast(&mut text, 0).run()?;
    Ok(text)
}

fn read_text(path: &Path) -> Result<Vec<u8>> {
    let mut bytes: Vec<u8> = Vec::new();
    File::open(path)?.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_TEXT_BYTES, "it is over {} MiB", MAX_TEXT_BYTES >> 20);
    let text: String =
        encoding_rs::UTF_8.decode(&bytes).0.replace("\r\n", "\n").replace('\r', "\n");
    ensure!(!text.contains('\0'), "it is not text, or is UTF-16 without a byte-order mark");
    ensure!(text.len() > CONTEXT, "it needs more than {CONTEXT} characters");
    Ok(text.into_bytes())
}

/// Replaces each byte by its place among those that occur, and returns how many do.
fn number_symbols(text: &mut [u8]) -> usize {
    let symbols: Vec<u8> = (0..=u8::MAX).filter(|byte| text.contains(byte)).collect();
    for byte in text {
        *byte = symbols.partition_point(|symbol| symbol < byte) as u8;
    }
    symbols.len()
}

/// The C program's generator, so that both draw the same examples.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 32) as u32
    }
}
