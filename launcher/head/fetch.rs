//! The head's side of `--fetch`. It starts new agents once the job has ended, since the job's own
//! may have been killed or cut off.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::payload::Payload;
use super::sync::ask;
use super::{Head, staging};
use crate::base::error::{Result, code};
use crate::base::format::counted;
use crate::base::os;
use crate::files::inbox::{Inbox, Slot};
use crate::files::{self, shown, some_of, stream};
use crate::install::cache;
use crate::protocol::files::{FileReply, FileRequest, Kind, Listed, Piece, Results, Tree};
use crate::protocol::{SetupReply, ToHead};
use crate::registry::JobPhase;
use crate::remote::pool::{AgentEvent, AgentPool};
use crate::spec::{Host, Job, RemoteOptions};

/// How many faults are printed.
const MOST_FAULTS: usize = 10;

/// What is to be fetched, from wherever the job has run.
#[derive(Serialize, Deserialize)]
pub struct Order {
    wdir: PathBuf,
    paths: Vec<PathBuf>,
    local_wdir: PathBuf,
    project: Option<(Tree, u64)>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct UsedHosts {
    /// Those on which ranks have started, in any attempt.
    pub all: Vec<Host>,
    /// Those of the last such attempt.
    last: Vec<Host>,
}

impl Head<'_> {
    /// `hosts` are indices into the job's.
    pub fn will_fetch_from(&self, hosts: &[usize]) {
        if self.job.transfers.fetched.is_empty() {
            return;
        }
        let UsedHosts { all, last } = &mut *self.payload.used_hosts.borrow_mut();
        *last = hosts.iter().map(|&it| self.job.hosts[it].clone()).collect();
        let new = last.iter().filter(|new| !all.iter().any(|it| it.is(new)));
        let new: Vec<Host> = new.cloned().collect();
        all.extend(new);
    }

    /// Takes the job's exit code, and returns rcx's. Under `--head`, the user's machine fetches.
    pub async fn fetch(&self, exit_code: u8) -> u8 {
        let order = Order::new(&self.job, &self.payload);
        let Some(order) = order.filter(|_| !self.job.remote.is_handed_over) else {
            return exit_code;
        };
        let (hosts, stopped) =
            (self.payload.used_hosts.borrow().clone(), self.next_stop(JobPhase::Stopping));
        if order.fetch(&hosts, &self.job.remote, stopped, &|it| self.console.say(it)).await {
            return exit_code;
        }
        self.console.say("To try again, run `true` there with the same options.");
        without_results(exit_code)
    }
}

/// A job whose results are missing has not succeeded.
pub fn without_results(exit_code: u8) -> u8 {
    if exit_code == 0 { code::LAUNCH } else { exit_code }
}

impl Order {
    /// `None` without `--fetch`.
    pub fn new(job: &Job, payload: &Payload) -> Option<Self> {
        (!job.transfers.fetched.is_empty()).then(|| Self {
            wdir: job.wdir.clone(),
            paths: job.transfers.fetched.clone(),
            local_wdir: job.transfers.local_wdir.clone(),
            project: payload.sources.first().map(|it| (it.tree.clone(), it.job)),
        })
    }

    /// Returns whether everything has arrived.
    pub async fn fetch(
        &self,
        hosts: &UsedHosts,
        options: &RemoteOptions,
        stopped: impl Future<Output = Signal>,
        say: &dyn Fn(String),
    ) -> bool {
        if hosts.all.is_empty() {
            return true;
        }
        let mut agents = AgentPool::open(&hosts.all, options);
        let (mut notes, mut warnings, mut faults) = (Vec::new(), Vec::new(), Vec::new());
        let mut fetch = Fetch {
            agents: &mut agents,
            hosts: &hosts.all,
            last_hosts: &hosts.last,
            notes: &mut notes,
            warnings: &mut warnings,
            faults: &mut faults,
        };
        let failure = tokio::select! {
            result = fetch.run(self) => result.err().map(|it| it.to_string()),
            signal = stopped => Some(format!("the rest: rcx received {signal}")),
        };
        agents.finish().await;
        faults.extend(failure);
        notes.into_iter().for_each(say);
        warnings.iter().for_each(|it| say(format!("warning: {it}")));
        faults.iter().take(MOST_FAULTS).for_each(|it| say(format!("cannot fetch {it}")));
        if !faults.is_empty() {
            let faults = counted(faults.len(), "fault");
            say(format!("--fetch met {faults}; what it could not bring is still on the hosts"));
        }
        faults.is_empty()
    }
}

struct Fetch<'a> {
    agents: &'a mut AgentPool,
    hosts: &'a [Host],
    /// Those that had ranks in the last attempt.
    last_hosts: &'a [Host],
    notes: &'a mut Vec<String>,
    warnings: &'a mut Vec<String>,
    /// Each is to follow "cannot fetch ".
    faults: &'a mut Vec<String>,
}

/// What is to come from one host.
#[derive(Default)]
struct Download {
    /// Indices into its listing.
    wanted: Vec<usize>,
    slots: VecDeque<Slot>,
    /// For the first slot. After an error, the rest of that file is dropped.
    draft: Option<io::Result<NamedTempFile>>,
}

/// One content of a path, and the first host that has it.
struct Version<'a> {
    host: usize,
    index: usize,
    kind: &'a Kind,
}

impl Fetch<'_> {
    async fn run(&mut self, order: &Order) -> Result<()> {
        let Order { wdir, paths, local_wdir: here, project } = order;
        let (token, mut listings) = (os::random(), vec![None; self.hosts.len()]);
        let marker = files::create_marker(here, token);
        let names = paths.iter().map(Into::into).collect();
        let results = Results { wdir: wdir.into(), project: project.clone(), token, paths: names };
        (0..self.hosts.len())
            .for_each(|host| ask(self.agents, host, FileRequest::List(results.clone())));
        let mut awaited: BTreeSet<usize> = (0..self.hosts.len()).collect();
        let mut lost = BTreeSet::new();
        while !awaited.is_empty() {
            let (host, reply) = self.next().await;
            awaited.remove(&host);
            match reply {
                Some(FileReply::Listed(listed)) => listings[host] = Some(listed),
                _ => _ = lost.insert(host),
            }
        }
        drop(marker);
        lost.iter().for_each(|&host| listings[host] = None);
        for (index, path) in paths.iter().enumerate() {
            if lost.is_empty() && !listings.iter().flatten().any(|it| it.found.contains(&index)) {
                self.notes
                    .push(format!("there is nothing to fetch at {}: no host has it", shown(path)));
            }
        }
        let mut inbox = Inbox::new(&cache::install()?.root);
        let roots: Vec<PathBuf> =
            paths.iter().map(|it| here.join(it).components().collect()).collect();
        let downloads = self.plan(&mut inbox, &roots, &listings, here);
        self.download(&inbox, downloads).await;
        Ok(())
    }

    /// The next reply. `None` if that host has failed, which is noted.
    async fn next(&mut self) -> (usize, Option<FileReply>) {
        loop {
            let (host, reason) = match self.agents.next().await {
                (host, AgentEvent::Message(ToHead::Setup(SetupReply::Files(reply)))) => match reply
                {
                    FileReply::Failed(words) | FileReply::Refused(words) => (host, words),
                    reply => return (host, Some(reply)),
                },
                (host, AgentEvent::Message(ToHead::Failed(error)) | AgentEvent::Lost(error)) => {
                    (host, error.to_string())
                }
                _ => continue,
            };
            self.agents.close(host);
            let name = &self.hosts[host];
            if self.last_hosts.iter().any(|it| it.is(name)) {
                self.faults.push(format!("from {name}: {reason}"));
            } else {
                self.warnings.push(format!(
                    "cannot fetch from {name}, which had no rank in the last attempt: {reason}"
                ));
            }
            return (host, None);
        }
    }

    /// Makes the directories and links, and gives each version of each file a name.
    fn plan(
        &mut self,
        inbox: &mut Inbox,
        roots: &[PathBuf],
        listings: &[Option<Listed>],
        here: &Path,
    ) -> Vec<Download> {
        let mut paths: BTreeMap<(usize, &Path), Vec<Version<'_>>> = BTreeMap::new();
        let mut listings: Vec<(usize, &Listed)> = listings
            .iter()
            .enumerate()
            .filter_map(|(host, it)| Some((host, it.as_ref()?)))
            .collect();
        // Losing any other host is only a warning, so none is asked for a file that these have.
        listings
            .sort_by_key(|&(host, _)| !self.last_hosts.iter().any(|it| it.is(&self.hosts[host])));
        for (host, listed) in listings {
            self.faults
                .extend(listed.faults.iter().map(|it| format!("from {}: {it}", self.hosts[host])));
            self.notes
                .extend(listed.notes.iter().map(|it| format!("on {}, {it}", self.hosts[host])));
            for (index, (root, entry)) in listed.entries.iter().enumerate() {
                let versions = paths.entry((*root, entry.path.as_ref())).or_default();
                if !versions.iter().any(|it| it.kind.has_content_of(&entry.kind)) {
                    versions.push(Version { host, index, kind: &entry.kind });
                }
            }
        }
        let mut downloads: Vec<Download> = self.hosts.iter().map(|_| Download::default()).collect();
        let (mut differing, mut diverted, mut outdated) = (Vec::new(), Vec::new(), Vec::new());
        for ((root, path), versions) in &paths {
            let (root, is_only) = (&roots[*root], versions.len() == 1);
            let usual: PathBuf = root.join(path).components().collect();
            if !is_only && usual.is_file() {
                outdated.push(usual.strip_prefix(here).unwrap_or(&usual).to_owned());
            }
            for &Version { host, index, kind } in versions {
                let label = label(&self.hosts[host]);
                let mut settle = || {
                    let usual = match (kind, path.parent().zip(path.file_name())) {
                        (&Kind::Directory { mode }, _) => {
                            return inbox.directory(root, path, mode, &label).map(drop);
                        }
                        (_, Some((folder, name))) => {
                            inbox.directory(root, folder, 0o777, &label)?.join(name)
                        }
                        (_, None) => {
                            std::fs::create_dir_all(root.with_file_name(""))?;
                            root.clone()
                        }
                    };
                    let Some(slot) = inbox.place(&usual, kind, &label, is_only)? else {
                        return Ok(());
                    };
                    if slot.path != root.join(path) {
                        let name = slot.path.strip_prefix(here).unwrap_or(&slot.path).to_owned();
                        if is_only { &mut diverted } else { &mut differing }.push(name);
                    }
                    if let Kind::Link(target) = kind {
                        return inbox.deliver_link(&slot, target.as_ref());
                    }
                    downloads[host].wanted.push(index);
                    downloads[host].slots.push_back(slot);
                    Ok(())
                };
                self.faults.extend(settle().err().map(|it| it.to_string()));
            }
        }
        for (names, reason) in [
            (differing, "the hosts' files differ"),
            (diverted, "you have other files of those names"),
        ] {
            self.notes.extend(
                (!names.is_empty())
                    .then(|| format!("{reason}, so rcx fetches {}", some_of(&names))),
            );
        }
        if !outdated.is_empty() {
            self.notes.push(format!("what you had as {} is not from this job", some_of(&outdated)));
        }
        downloads
    }

    async fn download(&mut self, inbox: &Inbox, mut downloads: Vec<Download>) {
        let (bar, mut count) = (staging::progress_bar("fetching"), 0_u64);
        bar.set_length(
            downloads.iter().flat_map(|it| &it.slots).filter_map(|it| it.kind.size()).sum(),
        );
        let mut awaited: BTreeSet<usize> =
            (0..downloads.len()).filter(|&it| !downloads[it].slots.is_empty()).collect();
        for &host in &awaited {
            for _ in 0..stream::window(awaited.len()) {
                ask(
                    self.agents,
                    host,
                    FileRequest::Read(std::mem::take(&mut downloads[host].wanted)),
                );
            }
        }
        while !awaited.is_empty() {
            let (host, reply) = self.next().await;
            let download = &mut downloads[host];
            let Some(FileReply::Data(pieces)) = reply else {
                *download = Download::default();
                awaited.remove(&host);
                continue;
            };
            for piece in &pieces {
                bar.inc(piece.bytes.len() as u64);
                match download.receive(piece, inbox) {
                    Some(Ok(())) => count += 1,
                    Some(Err(fault)) => {
                        self.faults.push(format!("from {}: {fault}", self.hosts[host]))
                    }
                    None => {}
                }
            }
            if download.slots.is_empty() {
                awaited.remove(&host);
            } else {
                ask(self.agents, host, FileRequest::Read(Vec::new()));
            }
        }
        let note =
            || format!("fetched {} ({})", counted(count, "file"), HumanBytes(bar.position()));
        self.notes.extend((count > 0).then(note));
    }
}

impl Download {
    /// After a file's last piece, returns whether it is in place.
    fn receive(&mut self, piece: &Piece, inbox: &Inbox) -> Option<std::result::Result<(), String>> {
        let slot = self.slots.front()?;
        let draft = self.draft.take().unwrap_or_else(|| slot.draft());
        let draft =
            draft.and_then(|it| stream::write(it.as_file(), piece, &slot.kind).map(|()| it));
        let Some(end) = piece.end.clone() else {
            self.draft = Some(draft);
            return None;
        };
        let replaces = slot.path.exists();
        let delivered = draft.and_then(|it| {
            stream::settle(it.as_file(), &slot.kind, replaces)?;
            inbox.deliver(slot, it)
        });
        let explain = |error| format!("cannot write {}: {}", shown(&slot.path), os::reason(&error));
        let result = end.and(delivered.map_err(explain));
        self.slots.pop_front();
        Some(result)
    }
}

/// What is added to the names of a host's files.
fn label(host: &Host) -> String {
    host.port.map_or_else(|| host.name.clone(), |port| format!("{}-{port}", host.name))
}
