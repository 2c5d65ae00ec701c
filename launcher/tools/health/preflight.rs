//! `rcx run --preflight`: checks a job's hosts, and puts spares in the place of bad ones.

use rcx_runtime::SocketConfig;

use super::report::text;
use super::run::{HealthOptions, check};
use super::verdict::{Disposition, Status, Verdict, judge};
use crate::base::error::{Error, Result};
use crate::base::{format, log};
use crate::spec::{Host, Job, Timeout};

/// Checks the hosts in rounds until all have passed together. `host_timeout` is the flag's value,
/// if the user gave it.
pub fn preflight(
    job: &mut Job,
    network: &SocketConfig,
    host_timeout: Option<Timeout>,
) -> Result<()> {
    let options = HealthOptions::for_job(job, network, host_timeout);
    // An entry is `None` while its host has failed and no spare has passed.
    let mut places: Vec<Option<Host>> = job.hosts.iter().cloned().map(Some).collect();
    let mut spares: Vec<Host> = Vec::new();
    let mut told = Vec::new();
    loop {
        let candidates: Vec<Host> = places.iter().flatten().chain(&spares).cloned().collect();
        let measurements = check(&candidates, &options)?;
        let verdict = judge(&measurements);
        tell(&verdict, &mut told);
        if verdict.has_failed_as_a_whole() {
            return Err(refusal("the hosts failed together"));
        }
        let mut passed = verdict.hosts.iter().map(|it| it.disposition == Disposition::Usable);
        places.iter_mut().for_each(|place| _ = place.take_if(|_| passed.next() == Some(false)));
        spares.retain(|_| passed.next() == Some(true));
        for (index, place) in places.iter_mut().enumerate().filter(|(_, it)| it.is_none()) {
            let suited = |(at, spare)| Some((at, job.in_place_of(spare, index)?));
            let Some((at, spare)) = spares.iter().enumerate().find_map(suited) else {
                continue;
            };
            spares.remove(at);
            let lost = &job.hosts[index];
            log::say(format_args!("preflight: {spare} takes the place of {lost}"));
            *place = Some(spare);
        }
        let lacking: Vec<usize> = (0..places.len()).filter(|&it| places[it].is_none()).collect();
        job.spares.splice(..0, spares);
        spares = job.spares_to_check(job.spares.iter().filter(|_| !lacking.is_empty()), &lacking);
        job.spares.retain(|it| !spares.iter().any(|chosen| chosen.is(it)));
        let (least, good) =
            (job.elastic.map_or(places.len(), |it| it.least), places.len() - lacking.len());
        if spares.is_empty() && good >= least {
            let left_out: Vec<Host> = lacking.iter().map(|&it| job.hosts[it].clone()).collect();
            left_out.iter().for_each(|it| log::say(format_args!("preflight: {it} is left out")));
            let (hosts, time) = (format::counted(good, "host"), format::time(measurements.elapsed));
            log::say(format_args!("preflight: {hosts} passed in {time}"));
            job.hosts = places.into_iter().flatten().collect();
            // A restart takes them back once they pass.
            job.spares.extend(left_out);
            return Ok(());
        }
        if good + spares.len() < least {
            let names = format::some_of(
                lacking.iter().map(|&it| format::plain(&job.hosts[it].to_string())),
            );
            return Err(refusal(&format!("there are too few spare hosts to replace {names}")));
        }
    }
}

/// Prints each problem once, however many rounds find it.
fn tell(verdict: &Verdict, told: &mut Vec<(String, Status)>) {
    let mut problems = text::problems(verdict);
    problems.retain(|it| !told.contains(&(it.subject.clone(), it.finding.status)));
    told.extend(problems.iter().map(|it| (it.subject.clone(), it.finding.status)));
    text::describe(&problems).lines().for_each(|it| log::say(format_args!("preflight: {it}")));
}

fn refusal(why: &str) -> Error {
    Error::launch(format!(
        "preflight: no rank was started, since {why}\n\
         Mend that, list more hosts than -n needs, or get a list that works from \
         `rcx health --write-hosts FILE`."
    ))
}
