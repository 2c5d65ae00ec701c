//! The head's side of `--stage`: offers the files to the agents, sends those that they want and
//! shows the progress.

use std::collections::BTreeSet;

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

use super::setup::{Result, SetupError, recv, unexpected_reply};
use crate::base::error::Error;
use crate::base::format::counted;
use crate::protocol::stage::{FromReceiver, ToReceiver};
use crate::protocol::{SetupReply, SetupRequest};
use crate::remote::pool::AgentPool;
use crate::spec::Job;

/// Files in one offer. An agent checks a whole offer before it polls again, so this is kept small.
const OFFER_SIZE: usize = 256;
const BAR: &str = "rcx: {prefix} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}";

/// It counts bytes, and draws only on a terminal.
pub fn progress_bar(activity: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template(BAR).expect("the template is valid");
    ProgressBar::new(0)
        .with_style(style)
        .with_prefix(activity)
        .with_finish(ProgressFinish::AndClear)
}

/// Returns a note if anything had to be copied.
pub async fn stage(agents: &mut AgentPool, job: &Job) -> Result<Option<String>> {
    let manifest = &job.stage;
    if manifest.entries.is_empty() {
        return Ok(None);
    }
    let mut awaited: usize = 0;
    for (first, entries) in (0..).step_by(OFFER_SIZE).zip(manifest.entries.chunks(OFFER_SIZE)) {
        let offer = ToReceiver::Offer { first, entries: entries.into() };
        agents.broadcast(SetupRequest::Stage(offer));
        awaited += job.hosts.len();
    }
    let bar = progress_bar("staging");
    let (mut unanswered_offers, mut unsent) = (awaited, Vec::new());
    let (mut files, mut hosts) = (BTreeSet::new(), BTreeSet::new());
    while awaited > 0 {
        let (host, SetupReply::Stage(answer)) = recv(agents).await? else {
            return Err(unexpected_reply());
        };
        match answer {
            FromReceiver::Wanted(wanted) => {
                awaited = awaited + wanted.len() - 1;
                unanswered_offers -= 1;
                unsent.extend(wanted.into_iter().map(|(index, name)| (index, host, name)));
                // A relay is sent one copy for those of its hosts that get a file at the same time.
                if agents.has_tree && unanswered_offers > 0 {
                    continue;
                }
                unsent.sort_unstable();
                for (index, host, name) in unsent.drain(..) {
                    if manifest.has_changed(index) {
                        let error = Error::launch(format!(
                            "cannot stage {} to {}: it has changed since the launch, so the hosts would differ\n\
                             Start the job again, to give all of them the new version.",
                            manifest.sources[index].display(),
                            job.hosts[host]
                        ));
                        return Err(SetupError { host: Some(host), error });
                    }
                    files.insert(index);
                    hosts.insert(host);
                    bar.inc_length(manifest.entries[index].stamp.map_or(0, |it| it.size));
                    agents.to(host).send_file(manifest.sources[index].clone(), name);
                    agents.to(host).send(SetupRequest::Stage(ToReceiver::Commit(index)));
                }
            }
            FromReceiver::Received(bytes) => bar.inc(bytes),
            FromReceiver::Committed => awaited -= 1,
            FromReceiver::Failed(words) => {
                let error = Error::launch(format!("{} {words}", job.hosts[host]));
                return Err(SetupError { host: Some(host), error });
            }
            FromReceiver::Refused(words) => {
                return Err(Error::launch(format!("{} {words}", job.hosts[host])).into());
            }
        }
    }
    Ok((!files.is_empty()).then(|| {
        let [files, hosts] =
            [(files, "file"), (hosts, "host")].map(|(it, noun)| counted(it.len() as u64, noun));
        format!("staged {files} to {hosts} ({} in all)", HumanBytes(bar.position()))
    }))
}
