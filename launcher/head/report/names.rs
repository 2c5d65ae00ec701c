//! How reports name ranks: by number, host and pid.

use rcx_runtime::topology::format_cpu_list;

use crate::supervise::JobState;

const MOST_RANGES: usize = 8;
const MOST_HOSTS: usize = 4;

/// `rank 3` or `ranks 0-2,5`. The numbers must ascend.
pub fn ranks(numbers: &[u32]) -> String {
    let shown: usize =
        numbers.chunk_by(|a, b| a + 1 == *b).take(MOST_RANGES).map(<[u32]>::len).sum();
    let list = format_cpu_list(&numbers[..shown]);
    match numbers.len() {
        1 => format!("rank {list}"),
        all if all > shown => format!("ranks {list} and {} more", all - shown),
        _ => format!("ranks {list}"),
    }
}

/// `rank 3 on host2`, or `ranks 0-1 on host1 and rank 3 on host2`.
pub fn placed(job: &JobState, numbers: &[u32]) -> String {
    let host = |rank: &u32| job.ranks[*rank as usize].host;
    let runs: Vec<&[u32]> = numbers.chunk_by(|a, b| host(a) == host(b)).collect();
    if runs.len() > MOST_HOSTS {
        return ranks(numbers);
    }
    let each = runs.iter().map(|run| format!("{} on {}", ranks(run), job.host_of(run[0]).name));
    each.collect::<Vec<String>>().join(" and ")
}

/// `rank 3 on host2 (pid 4242)`
pub fn process(job: &JobState, rank: u32) -> String {
    let pid = job.ranks[rank as usize].pid.map_or(String::new(), |pid| format!(" (pid {pid})"));
    placed(job, &[rank]) + &pid
}

/// Chooses the singular or the plural for this many ranks.
pub fn agree<'a>(numbers: &[u32], one: &'a str, several: &'a str) -> &'a str {
    if numbers.len() == 1 { one } else { several }
}
