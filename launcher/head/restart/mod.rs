//! Runs one attempt at a job after another: decides whether and when to restart, and on which
//! hosts. Two attempts never overlap, and a job that has finished never runs again.

mod agents;
mod lost_hosts;
mod roster;
mod storage;
mod suspects;

use std::time::Duration;

use tokio::time::Instant;

use self::agents::IdleAgents;
use self::lost_hosts::{Unsettled, Verdict};
pub use self::roster::Health;
use self::roster::{Roster, Trouble};
use self::storage::Storage;
use super::{Head, input};
use crate::protocol::AgentId;
use crate::remote::is_heads_fault;
use crate::spec::{Host, Timeout};
use crate::supervise::{Cause, HostFailure, JobState};

/// The pause after the second short attempt in a row. There is none after the first.
const FIRST_BACK_OFF: Duration = Duration::from_millis(500);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);
/// Ranks that ran for less than this may be failing in a loop.
const SHORT_ATTEMPT: Duration = Duration::from_secs(60);
/// How long after the grace a cut-off host's ranks are taken to be dead.
const TIME_TO_KILL: Duration = Duration::from_secs(1);

/// What earlier attempts leave for the next one.
#[derive(Default)]
pub struct Restarts {
    roster: Roster,
    pub storage: Storage,
    /// When the last attempt began, on the job's clock.
    began: Duration,
    /// How many attempts in a row were short.
    short_attempts: u32,
    /// When every host that the last attempt lost will have stopped its ranks, and the host that
    /// takes longest.
    old_ranks_stop: Option<(Instant, String)>,
    idle_agents: Option<IdleAgents>,
    /// The agents of earlier attempts, each with its host and that host's index.
    earlier_agents: Vec<(usize, Host, AgentId)>,
    /// Those of the last attempt that had ranks, were lost, and may have lived on.
    cut_off: Vec<(usize, AgentId)>,
}

impl Head<'_> {
    /// Returns the job's exit code.
    pub async fn run_attempts(&mut self) -> u8 {
        let (mut cause, mut job_state) = self.attempt().await;
        let mut unsettled: Option<Unsettled> = None;
        loop {
            let code = self.report(cause.as_ref(), &job_state);
            let lasted = self.clock.now().saturating_sub(self.restarts.began);
            self.on_failure(cause.as_ref(), &job_state).await;
            let Some(failure) = cause.filter(|it| it.is_retryable()) else { return code };
            if self.interrupt.get().is_some() {
                return code;
            }
            let trouble = self.trouble(&failure, &job_state, lasted);
            if unsettled.is_none() && self.can_start_without(&trouble, &job_state) {
                let chosen = self.choose_hosts(Trouble { takes_back: false, ..trouble }).await;
                (cause, job_state) = match chosen {
                    Ok(()) => self.attempt().await,
                    Err(cause) => (Some(cause), self.job_state([])),
                };
                continue;
            }
            if self.attempt >= self.settings.restarts || !self.can_restart(&job_state) {
                return code;
            }
            unsettled = unsettled.or_else(|| self.unsettled(&failure, &job_state));
            // A spare may have other slots, but a restart must have the same number of ranks.
            if self.job.elastic.is_none() {
                self.job.ranks = self.job.ranks.or(Some(job_state.size()).filter(|&it| it > 0));
            }
            (cause, job_state) = match self.prepare_restart(trouble, unsettled.as_mut()).await {
                Ok(Verdict::Restart(_)) => {
                    unsettled = None;
                    self.attempt().await
                }
                Ok(Verdict::Succeeded(attempt, job_state)) => {
                    self.console.say("the job is not restarted, since all its ranks had succeeded");
                    self.attempt = attempt;
                    (None, *job_state)
                }
                Ok(Verdict::MayOverlap(host)) => {
                    self.console.say(format!(
                        "the job is not restarted, since its ranks may still run on {host}\n\
                         With --host-timeout off they do not end by themselves. See that they have \
                         gone before you start it again."
                    ));
                    return code;
                }
                Err(cause) => (Some(cause), self.job_state([])),
            };
        }
    }

    fn trouble(&self, cause: &Cause, job_state: &JobState, lasted: Duration) -> Trouble {
        let failure = |host: usize| match cause {
            Cause::Host(blamed, failure) if *blamed == host => Some(failure),
            _ => job_state.hosts[host].error.as_ref(),
        };
        let lost: Vec<usize> =
            (0..job_state.hosts.len()).filter(|&host| failure(host).is_some()).collect();
        let blames_head = |&host: &usize| matches!(failure(host), Some(HostFailure::Error(it)) if is_heads_fault(it));
        Trouble {
            unreachable: if job_state.size() == 0 { lost.clone() } else { Vec::new() },
            was_head_cut_off: lost.iter().any(blames_head),
            lost,
            origin: suspects::origin(cause, job_state),
            lasted,
            takes_back: true,
        }
    }

    /// Whether no rank has started, and `--nnodes MIN:MAX` allows leaving out the host at fault.
    /// That costs no restart.
    fn can_start_without(&self, trouble: &Trouble, job_state: &JobState) -> bool {
        job_state.size() == 0 && !trouble.lost.is_empty() && self.job.may_shrink()
    }

    /// Says why not, if another attempt would lack its input or run beside this one.
    fn can_restart(&mut self, job_state: &JobState) -> bool {
        if !self.rewind_input() {
            return false;
        }
        let survivor = job_state.hosts.iter().find(|it| it.has_survivor);
        let say = |host: &str| {
            self.console.say(format!(
                "the job is not restarted, since a process of it still runs on {host} as another user\n\
                 End that process before you start the job again."
            ));
        };
        survivor.inspect(|it| say(&it.name)).is_none()
    }

    /// Returns whether another attempt would get all of its input.
    fn rewind_input(&mut self) -> bool {
        let say = |why: &String| {
            self.console.say(format!(
                "the job is not restarted, since a rank could not get its input again: {why}\n\
                 Give it a file in place of the pipe."
            ));
        };
        let arguments = self.job.programs.iter().flat_map(|it| &it.command);
        let named = input::inherited_pipe(arguments).map(|it| format!("{it} is a pipe"));
        named.map_or_else(|| self.input.stdin.rewind(), Err).inspect_err(say).is_ok()
    }

    /// Waits until the old ranks have gone, asks the lost hosts, and chooses the next ones.
    async fn prepare_restart(
        &mut self,
        mut trouble: Trouble,
        unsettled: Option<&mut Unsettled>,
    ) -> Result<Verdict, Cause> {
        self.pause(trouble.lasted).await?;
        let verdict = match unsettled {
            Some(unsettled) => {
                let is_needed = !self.restarts.roster.has_alternative(&self.job);
                self.unless_stopped(self.settle(unsettled, is_needed)).await?
            }
            None => Verdict::Restart(Vec::new()),
        };
        let Verdict::Restart(unasked) = &verdict else { return Ok(verdict) };
        trouble.unreachable.extend(unasked.iter().filter_map(|(host, _)| self.index_of(host)));
        self.choose_hosts(trouble).await?;
        // A second login that worked would start the ranks without having asked.
        let needed = unasked.iter().find_map(|(host, error)| {
            Some(Cause::Host(self.index_of(host)?, HostFailure::Error(error.clone())))
        });
        needed.map_or(Ok(verdict), Err)
    }

    fn index_of(&self, host: &Host) -> Option<usize> {
        self.job.hosts.iter().position(|it| it.is(host))
    }

    /// Counts and announces the restart, and waits for its time.
    async fn pause(&mut self, lasted: Duration) -> Result<(), Cause> {
        let short = &mut self.restarts.short_attempts;
        *short = if lasted < SHORT_ATTEMPT { *short + 1 } else { 0 };
        let doubled = short.checked_sub(2).map(|times| FIRST_BACK_OFF * (1 << times.min(16)));
        let pause = doubled.unwrap_or_default().min(LONGEST_BACK_OFF);
        // Two attempts must never run at once, since they write to the same files.
        let grace = self.settings.policy.grace_after_failure + TIME_TO_KILL;
        let old_ranks = self.restarts.old_ranks_stop.take().map(|(end, host)| {
            let left = (end + grace).saturating_duration_since(Instant::now());
            let reason = format!(", when the ranks on {host} will have been ended");
            (Duration::from_secs(left.as_secs_f64().ceil() as u64), reason)
        });
        let (pause, reason) =
            old_ranks.filter(|&(left, _)| left > pause).unwrap_or((pause, String::new()));
        self.attempt += 1;
        let restart = format!("restart {} of {}", self.attempt, self.settings.restarts);
        if pause.is_zero() {
            self.console.say(restart);
            return Ok(());
        }
        self.console.say(format!("{restart} in {}{reason}", Timeout(Some(pause))));
        self.close_idle_agents().await;
        self.unless_stopped(tokio::time::sleep(pause)).await
    }

    async fn check(&self, hosts: &[Host], lost: &[Host]) -> Result<Vec<Health>, Cause> {
        let Some(check) = self.settings.check_hosts.as_ref().filter(|_| !hosts.is_empty()) else {
            return Ok(vec![Health::Passed; hosts.len()]);
        };
        let is_good = |it: &&Host| !lost.iter().chain(hosts).any(|other| other.is(it));
        let partner = self.job.hosts.iter().find(is_good);
        self.unless_stopped(check(&self.job, hosts, partner)).await
    }

    async fn choose_hosts(&mut self, trouble: Trouble) -> Result<(), Cause> {
        let lost: Vec<Host> = trouble.lost.iter().map(|&it| self.job.hosts[it].clone()).collect();
        let mut choice = self.restarts.roster.begin(&mut self.job, trouble);
        if !choice.to_check.is_empty() {
            // They still hold their ranks' cores and ports.
            self.close_idle_agents().await;
        }
        let mut results = self.check(&choice.to_check, &lost).await?;
        let (leaving, spares) = self.restarts.roster.moves(&self.job, &choice, &results);
        let unshared = self.restarts.storage.unshared(&self.job, &leaving, &lost, &spares);
        let unshared = self.unless_stopped(unshared).await?;
        let unchecked = choice.prefer(&self.job, &unshared);
        results.extend(self.check(&unchecked, &lost).await?);
        let notes = self.restarts.roster.finish(&mut self.job, choice, &results);
        notes.into_iter().for_each(|note| self.console.say(note));
        if self.attempt > 0 {
            self.job.stage.note_restart();
        }
        let gone = unshared.iter().filter(|it| self.index_of(it).is_none());
        let gone: Vec<String> = gone.map(Host::to_string).collect();
        if !gone.is_empty() {
            self.console.warn(format!(
                "what the ranks on {} saved in {} is still there, and the new attempt will not find \
                 it, since the other hosts do not share that directory",
                gone.join(", "),
                self.job.wdir.display()
            ));
        }
        Ok(())
    }
}
