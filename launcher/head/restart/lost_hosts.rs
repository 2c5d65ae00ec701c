//! Asks the hosts that an attempt lost what became of their ranks, before the job is restarted. The
//! ranks may have succeeded meanwhile, or may still run.

use std::time::Duration;

use crate::base::error::Error;
use crate::head::Head;
use crate::head::setup::{self, SetupError};
use crate::protocol::{AgentId, RECONNECT_FOR, SetupReply, SetupRequest};
use crate::remote::pool::AgentPool;
use crate::spec::Host;
use crate::supervise::{self, Cause, JobState};

/// How long a restart waits for a login to a host that it does not need.
const TIME_FOR_REPLACED: Duration = Duration::from_secs(10);

/// An attempt whose end the head did not see on all hosts.
pub struct Unsettled {
    attempt: u32,
    job_state: JobState,
    /// The hosts that have yet to answer, each with its agent.
    hosts: Vec<(Host, AgentId)>,
    /// Nothing but the loss of these hosts is known to have gone wrong.
    may_have_succeeded: bool,
}

pub enum Verdict {
    /// With the hosts that are still out of reach, and so were not asked.
    Restart(Vec<(Host, Error)>),
    /// The attempt with this number succeeded after all.
    Succeeded(u32, Box<JobState>),
    /// The ranks on this host may still run.
    MayOverlap(String),
}

impl Head<'_> {
    /// Call this before spares replace the lost hosts. Returns `None` if no answer could matter.
    pub fn unsettled(&self, cause: &Cause, job_state: &JobState) -> Option<Unsettled> {
        let cut_off = &self.restarts.cut_off;
        let is_cut_off = |host: usize| cut_off.iter().any(|&(it, _)| it == host);
        let may_have_succeeded = matches!(cause, Cause::Host(..))
            && job_state.failures.is_empty()
            && (job_state.ranks.iter().zip(0..))
                .all(|(rank, number)| job_state.has_finished(number) || is_cut_off(rank.host));
        let hosts: Vec<(Host, AgentId)> =
            cut_off.iter().map(|&(host, id)| (self.job.hosts[host].clone(), id)).collect();
        (!hosts.is_empty() && (may_have_succeeded || !self.has_leases())).then(|| Unsettled {
            attempt: self.attempt,
            job_state: job_state.clone(),
            hosts,
            may_have_succeeded,
        })
    }

    /// Whether an agent that is cut off ends its ranks by itself.
    pub fn has_leases(&self) -> bool {
        self.job.remote.timeout.is_some()
    }

    /// `is_needed` if the job has no way to go on without the lost hosts.
    pub async fn settle(&self, unsettled: &mut Unsettled, is_needed: bool) -> Verdict {
        let failures = self.ask(unsettled, is_needed).await;
        let Unsettled { attempt, job_state, hosts, may_have_succeeded } = unsettled;
        let has_succeeded = |rank| {
            job_state.exit(rank).is_some_and(|it| !it.was_terminated && it.status.is_success())
        };
        if *may_have_succeeded
            && (0..job_state.size()).all(has_succeeded)
            && supervise::mismatch(job_state).is_none()
        {
            return Verdict::Succeeded(*attempt, Box::new(job_state.clone()));
        }
        if let Some((host, _)) = hosts.first().filter(|_| !self.has_leases()) {
            return Verdict::MayOverlap(host.to_string());
        }
        Verdict::Restart(failures)
    }

    /// Records the answers in `unsettled`, and returns the hosts that could not be reached.
    async fn ask(&self, unsettled: &mut Unsettled, is_needed: bool) -> Vec<(Host, Error)> {
        let (hosts, ids): (Vec<Host>, Vec<AgentId>) = unsettled.hosts.iter().cloned().unzip();
        let mut options = self.job.remote.clone();
        let longest = if is_needed { Duration::MAX } else { TIME_FOR_REPLACED };
        options.timeout = Some(options.timeout.unwrap_or(RECONNECT_FOR).min(longest));
        let (mut agents, mut failures) = (AgentPool::open(&hosts, &options), Vec::new());
        for (host, &id) in ids.iter().enumerate() {
            agents.to(host).send(SetupRequest::Settle(id));
        }
        for _ in &hosts {
            let host = match setup::recv(&mut agents).await {
                Ok((host, SetupReply::Settled { exits: Some(exits), note })) => {
                    note.inspect(|it| self.console.say(it));
                    unsettled.hosts.retain(|&(_, id)| id != ids[host]);
                    for (rank, exit) in exits {
                        unsettled.job_state.ranks[rank as usize].exit = Some(exit);
                    }
                    host
                }
                Ok((host, _)) => host,
                Err(SetupError { host: Some(host), error }) => {
                    failures.push((hosts[host].clone(), error));
                    host
                }
                Err(SetupError { host: None, .. }) => break,
            };
            agents.close(host);
        }
        agents.finish().await;
        failures
    }
}
