//! Finds how many GPUs the job has on each node, so that each agent's step can ask for just those.
//!
//! A step inherits the job's request. One that counts GPUs by task or for the whole job would give
//! a step of one task on each node too few, or could not be met at all.

use std::collections::HashMap;
use std::env;

use tokio::process::Command;

use crate::spec::parse_hosts;

/// Slurm sets one of these for such a request. srun must not see them.
pub const NOT_BY_NODE: [&str; 5] = [
    "SLURM_GPUS",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_TRES_PER_TASK",
];

/// By the node's name. It is empty if a step gets the right GPUs by itself.
pub async fn counts() -> Result<HashMap<String, u32>, String> {
    let is_set = |name: &&str| {
        env::var(name).is_ok_and(|value| !name.contains("TRES") || value.contains("gpu"))
    };
    let job = env::var_os("SLURM_JOB_ID").filter(|_| NOT_BY_NODE.iter().any(is_set));
    let Some(job) = job else { return Ok(HashMap::new()) };
    let mut command = Command::new("scontrol");
    command.args(["--details", "show", "job"]).arg(job).kill_on_drop(true);
    let reason = match command.output().await {
        Ok(output) if output.status.success() => {
            return Ok(parse(&String::from_utf8_lossy(&output.stdout)));
        }
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(error) => error.to_string(),
    };
    Err(format!(
        "scontrol cannot list the job's GPUs: {reason}\nAsk Slurm for them with --gpus-per-node."
    ))
}

/// The options of a step on nodes that each have `count` GPUs.
pub fn options(count: u32, counts: &HashMap<String, u32>) -> Vec<String> {
    if count == 0 {
        return vec!["--gres=none".into()];
    }
    // Slurm 22.05 refuses the step if other nodes of the job have fewer, unless they are excluded.
    let smaller = counts.iter().filter(|&(_, &other)| other < count);
    let smaller: Vec<&str> = smaller.map(|(node, _)| node.as_str()).collect();
    let exclude = (!smaller.is_empty()).then(|| format!("--exclude={}", smaller.join(",")));
    [format!("--gpus-per-node={count}")].into_iter().chain(exclude).collect()
}

/// Reads lines like `Nodes=n[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:a100:2(IDX:0,3),nic:1(IDX:0)`.
fn parse(details: &str) -> HashMap<String, u32> {
    let mut counts: HashMap<String, u32> = HashMap::new();
    for line in details.lines().map(str::trim).filter(|line| line.starts_with("Nodes=")) {
        let field = |name| line.split(' ').find_map(|it| it.strip_prefix(name)).unwrap_or_default();
        let gpus = field("GRES=").split(',').filter_map(|it| it.strip_prefix("gpu:"));
        let count = |it: &str| it.split('(').next()?.rsplit(':').next()?.parse::<u32>().ok();
        let count: u32 = gpus.filter_map(count).sum();
        let nodes = parse_hosts("scontrol", field("Nodes=")).unwrap_or_default();
        counts.extend(nodes.into_iter().map(|node| (node.name, count)));
    }
    // A format that shows no counts is no reason to take the GPUs away.
    if counts.values().all(|&count| count == 0) { HashMap::new() } else { counts }
}

#[cfg(test)]
mod tests {
    #[test]
    fn gpus_of_all_types_count_and_other_resources_do_not() {
        let counts = super::parse(
            "   NumNodes=4 JOB_GRES=gpu:7\n\
             Nodes=n[1,3] CPU_IDs=0-3 Mem=0 GRES=gpu:2(IDX:0,3)\n\
             Nodes=n2 CPU_IDs=0 Mem=0 GRES=nic:4(IDX:0-3),gpu:a100:2(IDX:0-1),gpu:v100:1(IDX:2)\n\
             Nodes=n4 CPU_IDs=0 Mem=0 GRES=\n",
        );
        assert_eq!(["n1", "n2", "n3", "n4"].map(|node| counts[node]), [2, 3, 2, 0]);
    }
}
