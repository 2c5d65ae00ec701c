//! `cargo bench -p rcx-kernels`: what one core reduces, for each type and instruction set.

use std::hint::black_box;
use std::time::Instant;

use rcx_kernels::cpu::{InstructionSet, Reducer, divide_using, element};
use rcx_kernels::{DataType, Operator};

/// Three buffers of this size stay in a core's own cache, so the arithmetic is what is measured.
const BYTES: usize = 64 * 1024;

fn main() {
    println!("GB/s of output for two inputs of 64 KiB, and ns for a sum of 8 bytes");
    println!("divide ends an average of integers; one of floats begins with a prod");
    for set in InstructionSet::ALL.into_iter().filter(|set| set.is_available()) {
        println!(
            "\n{:<12}{:>7}{:>7}{:>7}{:>7}{:>7}{:>7}",
            set.to_string(),
            "sum",
            "prod",
            "max",
            "min",
            "ns",
            "divide"
        );
        for data_type in DataType::ALL {
            print!("{:<12}", data_type.name());
            for operator in [Operator::Sum, Operator::Prod, Operator::Max, Operator::Min] {
                print!("{:>7.1}", BYTES as f64 / nanoseconds(set, data_type, operator, BYTES));
            }
            print!("{:>7.1}", nanoseconds(set, data_type, Operator::Sum, 8));
            if data_type.is_integer() {
                print!("{:>7.1}", BYTES as f64 / nanoseconds_to_divide(set, data_type));
            }
            println!();
        }
    }
}

fn nanoseconds(set: InstructionSet, data_type: DataType, operator: Operator, bytes: usize) -> f64 {
    let reducer = Reducer::using(set, data_type, operator).expect("the set is available");
    let count = bytes / data_type.size();
    let filled = |value: f64| element(data_type, value)[..data_type.size()].repeat(count);
    let (first, second, mut out) = (filled(2.0), filled(3.0), filled(0.0));
    fastest((BYTES / bytes).clamp(8, 1000), || {
        let inputs = black_box([first.as_ptr(), second.as_ptr()]);
        // SAFETY: three separate buffers of `count` elements.
        unsafe { reducer.reduce(out.as_mut_ptr(), &inputs, count) };
    })
}

fn nanoseconds_to_divide(set: InstructionSet, data_type: DataType) -> f64 {
    let (mut data, count) = (vec![0x5a; BYTES], BYTES / data_type.size());
    // SAFETY: a buffer of `count` elements.
    fastest(8, || unsafe { divide_using(set, data_type, data.as_mut_ptr(), count, black_box(3)) })
}

/// The best of several trials, since other work on the machine only ever adds time.
fn fastest(calls: usize, mut call: impl FnMut()) -> f64 {
    let mut trial = || {
        let start = Instant::now();
        (0..calls).for_each(|_| call());
        start.elapsed().as_nanos() as f64 / calls as f64
    };
    (0..20).map(|_| trial()).fold(f64::INFINITY, f64::min)
}
