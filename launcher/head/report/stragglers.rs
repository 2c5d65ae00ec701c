//! Renders stragglers: the warning when one is found, and what each has cost when the job ends.

use std::time::Duration;

use super::names::{agree, placed};
use crate::base::format::elapsed;
use crate::registry::StragglerCost;
use crate::supervise::{JobState, Straggler};

const MOST_LINES: usize = 4;

/// `ranks` have just been found to be stragglers.
pub fn warning(ranks: &[u32], job: &JobState) -> String {
    let found = ranks.iter().map(|rank| &job.stragglers[rank]);
    let worst = found.max_by(|a, b| a.lag.loss().total_cmp(&b.lag.loss()));
    let Straggler { lag, since, .. } = worst.expect("a finding names a rank");
    let mut lines = vec![format!(
        "{} {} made every step {}{:.0}% longer since {} into the job",
        placed(job, ranks),
        agree(ranks, "has", "have"),
        at_most(job, lag.rank),
        100.0 * lag.slowdown(),
        elapsed(*since),
    )];
    lines.push(format!(
        "  rank {} spends {:.0}% of its time in calls, and its peers {:.0}%",
        lag.rank,
        100.0 * lag.waits.min(1.0),
        100.0 * lag.peers_wait.min(1.0),
    ));
    let mut has_symptoms = false;
    for &rank in ranks {
        let symptoms = job.stragglers[&rank].symptoms.as_deref().unwrap_or_default();
        if !symptoms.is_empty() {
            lines.push(format!("  {}: {}", placed(job, &[rank]), symptoms.join("; ")));
            has_symptoms = true;
        }
    }
    if !has_symptoms && job.stragglers[&ranks[0]].symptoms.is_some() {
        let host = &job.host_of(ranks[0]).name;
        lines.push(format!(
            "{host} shows no fault, so check that rank's data and its share of the work."
        ));
    }
    lines.join("\n")
}

/// One line for each of the costliest.
pub fn summary(job: &JobState) -> Vec<String> {
    let line = |StragglerCost { rank, seconds, .. }: &StragglerCost| {
        let cost = elapsed(Duration::from_secs_f64(*seconds));
        let (named, at_most) = (placed(job, &[*rank]), at_most(job, *rank));
        format!("{named} was a straggler, and cost the job {at_most}{cost}")
    };
    let costs = costs(job);
    let more = costs.len().checked_sub(MOST_LINES).filter(|&it| it > 0);
    let more = more.map(|it| format!("the job had {it} more stragglers"));
    costs.iter().take(MOST_LINES).map(line).chain(more).collect()
}

/// The costliest first.
pub fn costs(job: &JobState) -> Vec<StragglerCost> {
    let cost = |(&rank, it): (&u32, &Straggler)| StragglerCost {
        rank,
        host: job.host_of(rank).name.clone(),
        seconds: (it.cost * 1000.0).round() / 1000.0,
    };
    let mut costs: Vec<StragglerCost> = job.stragglers.iter().map(cost).collect();
    costs.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    costs
}

/// A GPU may compute while it waits, so not all of a wait is lost.
fn at_most(job: &JobState, rank: u32) -> &'static str {
    let pace = job.ranks[rank as usize].pace.as_ref();
    if pace.is_some_and(|it| it.waits_on_gpu) { "up to " } else { "" }
}
