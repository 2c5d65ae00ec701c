//! A short test of every core and of some memory for `rcx health`, with results that are checked.

use std::hint::black_box;
use std::thread;
use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::time::ClockId;
use nix::unistd::Pid;

use super::{host, pattern};
use crate::protocol::readings::Stress;

const SIDE: usize = 24;
const THIS_THREAD: Pid = Pid::from_raw(0);

type Matrix = [[f64; SIDE]; SIDE];

pub fn run(is_deep: bool) -> Stress {
    let (milliseconds, bytes) = if is_deep { (500, 1 << 30) } else { (5, 32 << 20) };
    let usable = sched_getaffinity(THIS_THREAD).unwrap_or_default();
    let mut cpus: Vec<usize> =
        (0..CpuSet::count()).filter(|&cpu| usable.is_set(cpu) == Ok(true)).collect();
    if cpus.is_empty() {
        cpus.push(0);
    }
    let time = Duration::from_millis(milliseconds);
    let results: Vec<(f64, bool)> = thread::scope(|scope| {
        let start = |&cpu: &usize| scope.spawn(move || multiply_on(cpu, time));
        let threads: Vec<_> = cpus.iter().map(start).collect();
        threads.into_iter().map(|it| it.join().unwrap_or_default()).collect()
    });
    let wrong = cpus.iter().zip(&results).filter(|(_, (_, is_right))| !is_right);
    let mut speeds: Vec<f64> = results.iter().map(|&(speed, _)| speed).collect();
    speeds.sort_by(f64::total_cmp);
    // Use only a part of the free memory, so that the test cannot exhaust it.
    let (bytes_per_second, wrong_bytes) = sweep(bytes.min(host::memory().free / 8) as usize);
    Stress {
        operations_per_second: speeds[speeds.len() / 2],
        wrong_cpus: wrong.map(|(&cpu, _)| cpu as u32).collect(),
        bytes_per_second,
        wrong_bytes,
    }
}

/// Returns the operations per second, and whether every product was right.
fn multiply_on(cpu: usize, time: Duration) -> (f64, bool) {
    let mut only = CpuSet::new();
    let _ = only.set(cpu).and_then(|()| sched_setaffinity(THIS_THREAD, &only));
    let mut random = fastrand::Rng::with_seed(cpu as u64);
    let mut matrix = || [(); SIDE].map(|()| [(); SIDE].map(|()| f64::from(random.i16(..))));
    let (start, mut products, mut is_right) = (own_time(), 0, true);
    while own_time() - start < time {
        let (left, right) = (matrix(), matrix());
        is_right &= is_product(&multiply(black_box(&left), black_box(&right)), &left, &right);
        products += 1;
    }
    ((products * 2 * SIDE.pow(3)) as f64 / (own_time() - start).as_secs_f64(), is_right)
}

fn multiply(left: &Matrix, right: &Matrix) -> Matrix {
    left.map(|factors| {
        let mut sums = [0.0; SIDE];
        for (factor, row) in factors.iter().zip(right) {
            sums.iter_mut().zip(row).for_each(|(sum, it)| *sum += factor * it);
        }
        sums
    })
}

/// Checks the product's row sums against integer arithmetic. All values are exact in `f64`.
fn is_product(product: &Matrix, left: &Matrix, right: &Matrix) -> bool {
    let sums = right.map(|row| row.iter().map(|&it| it as i64).sum::<i64>());
    product.iter().zip(left).all(|(row, factors)| {
        let expected: i64 = factors.iter().zip(sums).map(|(&it, sum)| it as i64 * sum).sum();
        row.iter().sum::<f64>() == expected as f64
    })
}

/// Writes and reads memory. Returns the bytes per second, and how many bytes were wrong.
fn sweep(bytes: usize) -> (f64, u64) {
    let mut memory = vec![0; bytes.max(pattern::PERIOD)];
    let (mut best, mut wrong) = (0.0, 0);
    // The first pass is slowed by its page faults.
    for pass in 0..3 {
        let start = own_time();
        pattern::fill(&mut memory, pass);
        wrong += pattern::wrong_bytes(black_box(&memory), pass);
        let seconds = (own_time() - start).as_secs_f64().max(1e-6);
        best = f64::max(best, 2.0 * memory.len() as f64 / seconds);
    }
    (best, wrong)
}

/// This thread's CPU time, which other load on the host does not inflate.
fn own_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().expect("every thread has this clock").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_element_spoils_a_product() {
        let left: Matrix = std::array::from_fn(|i| std::array::from_fn(|j| (i * j) as f64 - 99.0));
        let mut product = multiply(&left, &left);
        assert!(is_product(&product, &left, &left));
        product[SIDE - 1][3] += 1.0;
        assert!(!is_product(&product, &left, &left));
    }
}
