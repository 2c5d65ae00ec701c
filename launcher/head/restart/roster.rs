//! Chooses the hosts of the next attempt: replaces or leaves out the bad ones, and takes back those
//! that have recovered. The caller runs the checks that it asks for, so it has no I/O.

use std::collections::HashMap;
use std::time::Duration;

use super::suspects::{self, Advice, Failure};
use crate::base::format::counted;
use crate::spec::{Host, Job};

/// A host that is given a rest misses at most this many restarts.
const LONGEST_REST: u32 = 16;
/// After an attempt this long, waiting for a silent host's checks costs little.
const LONG_ATTEMPT: Duration = Duration::from_secs(600);

/// The result of a host's checks.
#[derive(Clone, Debug, PartialEq)]
pub enum Health {
    Passed,
    /// With what was found.
    Failed(String),
    Unreachable,
}

/// What went wrong in an attempt. Hosts are given by their indices in it.
#[derive(Default)]
pub struct Trouble {
    pub lost: Vec<usize>,
    /// Those of the lost hosts that a login has just failed to reach.
    pub unreachable: Vec<usize>,
    /// The fault was probably this machine's, so a lost host that passes its checks stays.
    pub was_head_cut_off: bool,
    /// The host in whose ranks the failure began.
    pub origin: Option<usize>,
    pub lasted: Duration,
    /// Whether hosts that were left out earlier may come back.
    pub takes_back: bool,
}

#[derive(Default)]
pub struct Roster {
    failures: Vec<Failure>,
    bench: Bench,
    /// The hosts that the attempt before this one lost.
    lost_before: Vec<Host>,
    /// The job's hosts and spares, and the bench, before a suspect that passed was left out.
    before_trial: Option<(Vec<Host>, Vec<Host>, Bench)>,
    restarts: u32,
    /// Suspects that were left out, and hosts that did not answer when the job had room for them.
    suspects: Rests,
    silent: Rests,
}

/// By host: the length of its last rest, and the restart at which that ends.
#[derive(Default)]
struct Rests(HashMap<String, (u32, u32)>);

impl Rests {
    /// Each rest is twice as long as the last.
    fn give(&mut self, host: &Host, now: u32, first: u32) {
        let last = self.0.get(&host.to_string());
        let length = last.map_or(first, |(length, _)| (2 * length).min(LONGEST_REST));
        self.0.insert(host.to_string(), (length, now + length));
    }

    fn is_over(&self, host: &Host, now: u32) -> bool {
        self.0.get(&host.to_string()).is_none_or(|&(_, end)| end <= now)
    }
}

/// The hosts that have been left out.
#[derive(Clone, Default)]
struct Bench {
    /// Lost, or failed their checks.
    faulty: Vec<Host>,
    /// Their ranks kept failing. Checks find nothing there, so for a few restarts they are only a
    /// last resort. Then they count as faulty, since the program may have been to blame.
    suspected: Vec<Host>,
}

/// A choice that waits for checks.
pub struct Choice {
    pub to_check: Vec<Host>,
    trouble: Trouble,
    suspect: Option<(usize, Advice)>,
    /// The hosts that alone have what their ranks saved.
    unshared: Vec<Host>,
    /// For the user.
    notes: Vec<String>,
}

impl Choice {
    /// Lets these hosts stay if they pass their checks. Returns those that it adds to `to_check`.
    pub fn prefer(&mut self, job: &Job, unshared: &[Host]) -> Vec<Host> {
        self.unshared = unshared.into();
        let unreachable = self.trouble.unreachable.iter().map(|&it| &job.hosts[it]);
        let is_new =
            |host: &&Host| !unreachable.clone().chain(&self.to_check).any(|it| it.is(host));
        let new: Vec<Host> = unshared.iter().filter(is_new).cloned().collect();
        self.to_check.extend_from_slice(&new);
        new
    }
}

impl Roster {
    /// Whether the job has any way to go on without one of its hosts.
    pub fn has_alternative(&self, job: &Job) -> bool {
        let Bench { faulty, suspected } = &self.bench;
        job.may_shrink() || [&job.spares, faulty, suspected].iter().any(|it| !it.is_empty())
    }

    pub fn begin(&mut self, job: &mut Job, trouble: Trouble) -> Choice {
        let (mut notes, mut suspect, before_trial) = (Vec::new(), None, self.before_trial.take());
        if let Some(index) = trouble.origin.filter(|_| trouble.lost.is_empty()) {
            let (host, hosts) = (job.hosts[index].to_string(), job.hosts.len());
            let lasted = trouble.lasted;
            self.failures.push(Failure { host, index, hosts, lasted, was_left_out: false });
            match (suspects::advise(&self.failures), before_trial) {
                (Advice::Undo, Some(before)) => {
                    (job.hosts, job.spares, self.bench) = before;
                    let host = &self.failures[self.failures.len() - 2].host;
                    notes.push(format!("the fault follows the program, so {host} is taken back"));
                }
                (Advice::Keep | Advice::Undo, _) => {}
                (advice, _) => suspect = self.has_alternative(job).then_some((index, advice)),
            }
        }
        self.restarts += u32::from(trouble.takes_back);
        let rested = |it: &mut Host| self.suspects.is_over(it, self.restarts);
        self.bench.faulty.extend(self.bench.suspected.extract_if(.., rested));
        let places: Vec<usize> =
            trouble.lost.iter().copied().chain(suspect.map(|(index, _)| index)).collect();
        let is_due = |it: &&Host| {
            !places.is_empty()
                || trouble.lasted >= LONG_ATTEMPT
                || self.silent.is_over(it, self.restarts)
        };
        let mut to_check = job.spares_to_check(job.spares.iter().filter(is_due), &places);
        let faulty =
            self.bench.faulty.iter().filter(|it| trouble.takes_back && job.can_use(it, &places));
        to_check.extend(faulty.filter(is_due).cloned());
        // Checking a dead host takes a whole timeout, so it is done only if the host might stay.
        let might_stay = match trouble.was_head_cut_off {
            true => self.has_alternative(job),
            false => job.may_shrink() && to_check.len() < trouble.lost.len(),
        };
        let lost = trouble.lost.iter().filter(|it| might_stay && !trouble.unreachable.contains(it));
        let own = lost.copied().chain(suspect.map(|(index, _)| index));
        to_check.extend(own.map(|index| job.hosts[index].clone()));
        Choice { to_check, trouble, suspect, unshared: Vec::new(), notes }
    }

    /// The hosts that may leave the job, and those from outside it that may take their places.
    pub fn moves(&self, job: &Job, choice: &Choice, results: &[Health]) -> (Vec<Host>, Vec<Host>) {
        let leaving = choice.trouble.lost.iter().copied().chain(choice.suspect.map(|it| it.0));
        let outside = |is_fit: fn(&Health) -> bool| -> Vec<Host> {
            let fit = choice.to_check.iter().zip(results).filter(|(_, it)| is_fit(it));
            fit.map(|(it, _)| it)
                .filter(|it| !job.hosts.iter().any(|own| own.is(it)))
                .cloned()
                .collect()
        };
        let mut spares = outside(|it| *it == Health::Passed);
        if spares.is_empty() && !job.may_shrink() {
            spares = outside(|it| *it != Health::Unreachable);
            spares.extend_from_slice(&self.bench.suspected);
        }
        (leaving.map(|it| job.hosts[it].clone()).collect(), spares)
    }

    /// `results` are for the choice's hosts. Changes the job's hosts, and returns notes on that.
    pub fn finish(&mut self, job: &mut Job, choice: Choice, results: &[Health]) -> Vec<String> {
        let Choice { to_check, trouble, suspect, unshared, mut notes } = choice;
        let checked = || to_check.iter().zip(results);
        let health = |host: &Host| checked().find(|(it, _)| it.is(host)).map(|(_, health)| health);
        let passed = |host: &Host| health(host) == Some(&Health::Passed);
        for (host, health) in checked() {
            if *health != Health::Unreachable {
                self.silent.0.remove(&host.to_string());
            } else if trouble.lost.is_empty() {
                self.silent.give(host, self.restarts, 1);
            }
            if let Health::Failed(found) = health {
                notes.push(format!("{host} failed its checks: {found}"));
            }
        }
        let lost: Vec<Host> = trouble.lost.iter().map(|&it| job.hosts[it].clone()).collect();
        let lost_before = std::mem::replace(&mut self.lost_before, lost);
        let mut bad = trouble.lost.clone();
        bad.retain(|&index| !(trouble.was_head_cut_off && passed(&job.hosts[index])));
        // Without such a host, the job would silently start from its beginning.
        let is_needed = |host: &Host| passed(host) && unshared.iter().any(|it| it.is(host));
        bad.retain(|&index| {
            let host = &job.hosts[index];
            !is_needed(host) || lost_before.iter().any(|it| it.is(host))
        });
        let (before, mut on_trial) = ((job.hosts.clone(), job.spares.clone()), None);
        let stays = |host: &&Host| is_needed(host) && !suspects::is_persistent(&self.failures);
        if let Some(host) = suspect.map(|(index, _)| &job.hosts[index]).filter(stays) {
            notes.push(format!(
                "ranks keep failing on {host}, which stays for now, since it passes its checks and other \
                 hosts would not find what they saved there"
            ));
        } else if let Some((index, advice)) = suspect {
            let host = &job.hosts[index];
            let verdict = if passed(host) { ", though it passes its checks" } else { "" };
            notes.push(format!("ranks keep failing on {host}{verdict}"));
            on_trial = passed(host).then(|| (host.clone(), self.bench.clone()));
            bad.extend((advice == Advice::Replace || !passed(host)).then_some(index));
        }

        bad.retain(|&index| !self.replace(job, index, &passed, &mut notes));
        // A host that was lost once and passes is better than none. One that is lost again is not.
        bad.retain(|&index| {
            let host = &job.hosts[index];
            !passed(host) || on_trial.is_some() || lost_before.iter().any(|it| it.is(host))
        });
        let size = job.hosts.len();
        let may_join = |it: &Host| passed(it) && !on_trial.iter().any(|(host, _)| host.is(it));
        while job.room() > 0
            && let Some(host) = self.take(job, &may_join)
        {
            notes.push(format!("{host} has passed its checks, and joins the job"));
            job.hosts.push(host);
        }
        while job.may_shrink()
            && let Some(index) = bad.pop()
        {
            // The last host takes over its ranks, so that all others keep theirs.
            let host = job.hosts.swap_remove(index);
            notes.push(format!("{host} is left out"));
            self.bench.faulty.push(host);
        }
        if job.hosts.len() != size {
            notes.push(format!("the job goes on with {}", counted(job.hosts.len(), "host")));
        }
        // Any host that answers is worth a try in the place of one that is lost.
        let suspected = self.bench.suspected.clone();
        let answers = |host: &Host| {
            matches!(health(host), Some(Health::Failed(_)))
                || (trouble.takes_back && suspected.iter().any(|it| it.is(host)))
        };
        for index in bad.into_iter().filter(|_| suspect.is_none()) {
            self.replace(job, index, &answers, &mut notes);
        }

        if let Some((host, bench)) = on_trial
            && let Some(at) = self.bench.faulty.iter().position(|it| it.is(&host))
        {
            self.suspects.give(&host, self.restarts, 2);
            self.bench.suspected.push(self.bench.faulty.remove(at));
            self.failures.last_mut().expect("a suspect has failed").was_left_out = true;
            self.before_trial = Some((before.0, before.1, bench));
        }
        notes
    }

    /// Returns whether a host for which `is_good` holds has taken the place.
    fn replace(
        &mut self,
        job: &mut Job,
        index: usize,
        is_good: &impl Fn(&Host) -> bool,
        notes: &mut Vec<String>,
    ) -> bool {
        let others = job.spares.iter().chain(&self.bench.faulty).chain(&self.bench.suspected);
        let found = others.filter(|it| is_good(it)).find_map(|it| job.in_place_of(it, index));
        let Some(spare) = found else { return false };
        self.take(job, &|it| it.is(&spare));
        notes.push(format!("{spare} takes the place of {}", job.hosts[index]));
        self.bench.faulty.push(std::mem::replace(&mut job.hosts[index], spare));
        true
    }

    /// Removes the first such host from the spares or the bench.
    fn take(&mut self, job: &mut Job, is_wanted: &impl Fn(&Host) -> bool) -> Option<Host> {
        let lists = [&mut job.spares, &mut self.bench.faulty, &mut self.bench.suspected];
        lists.into_iter().find_map(|list| Some(list.remove(list.iter().position(is_wanted)?)))
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::spec::Cluster;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        cluster: Cluster,
    }

    /// Hosts have names of one letter. After each step, `hosts` of the job are compared.
    struct Story {
        job: Job,
        roster: Roster,
        checks: usize,
    }

    impl Story {
        fn new(flags: &str) -> Self {
            let line = format!("rcx --rsh false --per-host 2 {flags}");
            let job = Job::new(Line::parse_from(line.split(' ')).cluster, vec!["true".into()]);
            Self { job: job.unwrap(), roster: Roster::default(), checks: 0 }
        }

        fn index(&self, name: char) -> usize {
            self.job.hosts.iter().position(|it| it.name.starts_with(name)).unwrap()
        }

        /// `sick` hosts fail their checks, and those in capitals do not answer.
        fn after(&mut self, trouble: Trouble, sick: &str) -> String {
            let choice = self.roster.begin(&mut self.job, Trouble { takes_back: true, ..trouble });
            let health = |host: &Host| match &host.name {
                name if sick.contains(name) => Health::Failed("disk".into()),
                name if sick.contains(&name.to_uppercase()) => Health::Unreachable,
                _ => Health::Passed,
            };
            let results: Vec<Health> = choice.to_check.iter().map(health).collect();
            self.checks += results.len();
            self.roster.finish(&mut self.job, choice, &results);
            self.job.hosts.iter().map(|it| &*it.name).collect()
        }

        fn lose(&mut self, names: &str, sick: &str) -> String {
            let lost = names.chars().map(|it| self.index(it)).collect();
            self.after(Trouble { lost, ..Trouble::default() }, sick)
        }

        fn fail(&mut self, name: char, sick: &str) -> String {
            self.after(Trouble { origin: Some(self.index(name)), ..Trouble::default() }, sick)
        }
    }

    #[test]
    fn an_elastic_job_shrinks_to_its_least_and_grows_again_with_ranks_staying_put() {
        let mut story = Story::new("--hosts a,b,c,d --nnodes 2:4");
        assert_eq!(story.lose("a", "A"), "dbc");
        assert_eq!(story.fail('b', "a"), "dbc");
        assert_eq!(story.lose("dc", "ACD"), "db");
        assert_eq!(story.lose("d", "CD"), "ab");
        assert_eq!(story.fail('a', ""), "abcd");
    }

    #[test]
    fn a_lost_host_that_passes_stays_unless_it_is_lost_again() {
        let mut story = Story::new("--hosts a,b,c --nnodes 1:3");
        assert_eq!(story.lose("b", ""), "abc");
        assert_eq!(story.lose("b", ""), "ac");
    }

    #[test]
    fn a_sound_spare_comes_first_and_one_that_only_answers_is_a_last_resort() {
        let mut story = Story::new("--hosts a,b,s,t,u --nnodes 2");
        assert_eq!(story.lose("a", "ASt"), "ub");
        assert_eq!(story.lose("b", "ABSt"), "ut");
        assert_eq!(story.lose("t", "ABST"), "ut");
        assert_eq!(story.lose("t", "BST"), "ua");
    }

    #[test]
    fn a_head_that_was_cut_off_keeps_its_hosts() {
        let mut story = Story::new("--hosts a,b,s,t --nnodes 2");
        let trouble = Trouble { lost: vec![0, 1], was_head_cut_off: true, ..Trouble::default() };
        assert_eq!(story.after(trouble, "B"), "as");
    }

    #[test]
    fn a_fault_of_the_program_leaves_hosts_and_spares_as_they_were() {
        let mut story = Story::new("--hosts a,b,s,t --nnodes 2");
        assert_eq!((story.fail('b', ""), story.checks), ("ab".into(), 0));
        assert_eq!(story.fail('b', ""), "as");
        assert_eq!(story.fail('s', ""), "ab");
        (0..9).for_each(|_| assert_eq!(story.fail('b', ""), "ab"));
        assert_eq!(story.fail('b', "b"), "as");
    }

    #[test]
    fn failures_that_hit_any_host_do_not_shrink_a_job_for_good() {
        let mut story = Story::new("--hosts a,b,c,d --nnodes 2:4");
        let after: Vec<String> = "aabc".chars().map(|it| story.fail(it, "")).collect();
        assert_eq!(after, ["abcd", "dbc", "dbc", "dbca"]);
    }

    #[test]
    fn a_silent_host_is_checked_ever_less_often_unless_it_is_needed() {
        let mut story = Story::new("--hosts a,b,c --nnodes 2:3");
        assert_eq!(story.lose("a", "A"), "cb");
        story.checks = 0;
        (0..20).for_each(|_| _ = story.after(Trouble::default(), "A"));
        assert_eq!(story.checks, 5);
        assert_eq!(story.lose("b", "B"), "ca");
    }

    #[test]
    fn a_suspect_that_passes_its_checks_comes_back_at_once_if_it_is_needed() {
        let mut story = Story::new("--hosts a,b,c --nnodes 2:3");
        story.fail('a', "");
        assert_eq!(story.fail('a', ""), "cb");
        assert_eq!(story.fail('b', ""), "cb");
        assert_eq!(story.lose("c", "C"), "ab");
    }
}
