//! The head's side of `--sync`: brings each host's mirrors of the project and of the Python
//! environment up to date.
//!
//! After its first reply, which never waits for a lock, each host goes at its own pace. If one waited
//! for another while it held its mirror's lock, two jobs could wait for each other.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{fs, io, mem, thread};

use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::setup::{Result, SetupError, recv, unexpected_reply};
use super::{Head, staging, virtual_env};
use crate::base::error::Error;
use crate::base::format::counted;
use crate::base::{log, os};
use crate::files::listing::{self, Listing, Rules};
use crate::files::stream::{self, Outgoing};
use crate::files::{self, shown};
use crate::install::cache;
use crate::protocol::files::{FileReply, FileRequest, Terms, Tree};
use crate::protocol::{SetupReply, SetupRequest, VirtualEnv};
use crate::remote::pool::AgentPool;
use crate::spec::Job;

/// After this many `Busy` replies from one host, which take about two seconds, the user is told.
const BUSY_PATIENCE: u32 = 40;

/// A directory that hosts get.
#[derive(Serialize, Deserialize)]
pub struct Source {
    pub tree: Tree,
    /// On a `--head`: its private mirror, which stands for the user's directory.
    mirror: Option<OsString>,
    /// On a `--head`: what is still in that mirror, though the user has since excluded it.
    excluded: RefCell<HashSet<OsString>>,
    /// By this a mirror knows that an earlier attempt has used it, and which files are this job's.
    pub job: u64,
    /// In the last round, no host needed a mirror.
    #[serde(skip)]
    is_everywhere: Cell<bool>,
    /// Made when the first host needs it, and used for all attempts.
    #[serde(skip)]
    listing: RefCell<Option<Rc<Listing>>>,
}

/// The project first. Empty without `--sync`.
pub fn sources(job: &Job, environment: Option<&VirtualEnv>) -> Vec<Source> {
    let Some((source, destination)) = &job.transfers.project else { return Vec::new() };
    let new = |source: &Path, destination: &Path, is_environment, may_move| {
        let mode = files::effective_mode(source);
        let (source, destination) = (source.into(), destination.into());
        let tree = Tree {
            source,
            destination,
            mode,
            may_move,
            is_environment,
            is_for_head: false,
            token: 0,
            host: 0,
        };
        Source {
            tree,
            mirror: None,
            excluded: RefCell::default(),
            job: os::random(),
            is_everywhere: Cell::new(false),
            listing: RefCell::default(),
        }
    };
    let mut sources = vec![new(source, destination, false, source == destination)];
    let active = environment.and_then(|it| Path::new(&it.bin).parent()).map(PathBuf::from);
    for root in &BTreeSet::from_iter(active.into_iter().chain(virtual_env::named(job))) {
        sources.extend(virtual_env::own_interpreter(root).map(|it| new(&it, &it, true, false)));
        sources.push(new(root, root, true, true));
    }
    sources
}

impl Head<'_> {
    pub async fn sync(&self, agents: &mut AgentPool) -> Result<()> {
        for source in &self.payload.sources {
            let attempt = (self.settings.restarts > 0).then_some(self.attempt);
            source.send(agents, &self.job, attempt, &|note| self.console.say(note)).await?;
        }
        Ok(())
    }
}

/// What the head still owes one host.
#[derive(Default)]
struct Upload {
    files: Outgoing,
    /// Sent after the last file.
    commit: Option<FileRequest>,
    is_committing: bool,
    /// The hosts that share its directory, and wait for it.
    followers: Vec<usize>,
    directory: Option<OsString>,
    busy_replies: u32,
}

impl Source {
    /// Mirrors the directory to the job's only host, which is to be its head.
    pub async fn hand_over(&mut self, agents: &mut AgentPool, job: &Job) -> Result<()> {
        self.tree.is_for_head = true;
        let mut directories = self.send(agents, job, None, &|note| log::say(note)).await?;
        (self.tree.is_for_head, self.mirror) = (false, directories.pop().flatten());
        Ok(())
    }

    /// Whether the last round has left this file of the user's on every host.
    pub fn covers(&self, file: &Path) -> bool {
        let Ok(inner) = file.strip_prefix(&self.tree.source) else { return false };
        let inner: PathBuf = inner.components().collect();
        let is_listed = |it: &Rc<Listing>| it.files.contains_key(inner.as_os_str());
        self.is_everywhere.get() || self.listing.borrow().as_ref().is_some_and(is_listed)
    }

    /// Whether this is a `--head` that does not see the user's directory.
    pub fn is_mirrored(&self) -> bool {
        self.mirror.is_some()
    }

    fn root(&self) -> &Path {
        self.mirror.as_ref().unwrap_or(&self.tree.source).as_ref()
    }

    /// `attempt` is `None` unless the job may restart. Returns where each host has the tree, or
    /// `None` for one that did not need it.
    async fn send(
        &self,
        agents: &mut AgentPool,
        job: &Job,
        attempt: Option<u32>,
        say: &dyn Fn(String),
    ) -> Result<Vec<Option<OsString>>> {
        let (keeps, is_restart) = (attempt.is_some(), attempt > Some(0));
        let (root, token, count) = (self.root(), os::random(), job.hosts.len());
        let _marker = (!self.tree.is_environment).then(|| files::create_marker(root, token));
        let open = |host| FileRequest::Open(Tree { token, host, ..self.tree.clone() });
        (0..count).for_each(|host| ask(agents, host, open(host)));
        let mut replies = VecDeque::new();
        while replies.len() < count {
            replies.push_back(next_reply(agents).await?);
        }
        let unneeded = replies.iter().filter(|(_, it)| *it == FileReply::NotNeeded).count();
        let is_shared = unneeded > 0 && !self.tree.is_environment;
        let is_read_only = self.tree.is_environment || self.tree.is_for_head;
        let is_fetched_later = job.is_fetched_later();
        let terms =
            Terms { job: self.job, may_restart: keeps, is_fetched_later, is_shared, is_read_only };
        self.is_everywhere.set(unneeded == count);
        // Ranks in the user's own directory get the edits, so all others must too.
        if let Some(earlier) = is_shared.then(|| self.listing.take()).flatten()
            && self.listing(keeps).await?.digests != earlier.digests
        {
            say("all hosts get your edits, since one of them uses this directory itself".into());
        }
        let mut uploads: Vec<Upload> = (0..count).map(|_| Upload::default()).collect();
        let mut notes: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        let (bar, mut awaited) = (staging::progress_bar("syncing"), count);
        let (mut sent, mut removed) = (0_u64, 0);
        while awaited > 0 {
            let (host, reply) = match replies.pop_front() {
                Some(first) => first,
                None => next_reply(agents).await?,
            };
            let failure = |words| Error::launch(format!("{} {words}", job.hosts[host]));
            let mut batches = 0;
            match reply {
                FileReply::NotNeeded => awaited -= 1,
                FileReply::Busy => {
                    uploads[host].busy_replies += 1;
                    if uploads[host].busy_replies == BUSY_PATIENCE {
                        let (name, place) = (&job.hosts[host], shown(&self.tree.destination));
                        bar.suspend(|| say(format!(
                            "waiting for another job that is changing {place} on {name}; if it is suspended, resume or stop it"
                        )));
                    }
                    ask(agents, host, open(host));
                }
                FileReply::SharedWith(writer) => match &uploads[writer].directory {
                    Some(directory) => ask(agents, host, FileRequest::Join(directory.clone())),
                    None => uploads[writer].followers.push(host),
                },
                FileReply::Opened(digests) => {
                    let listing = self.listing(keeps).await?;
                    if listing::is_empty(&digests) && !listing.results.is_empty() {
                        let note = format!(
                            "the new mirror does not get what --fetch brought here: {}; --stage PATH sends it",
                            files::some_of(&listing.results)
                        );
                        notes.entry(note).or_default().push(host);
                    }
                    let differing = listing.differing(&digests);
                    ask(agents, host, FileRequest::Compare(differing, terms));
                }
                FileReply::Wanted { files, unlisted: mut ignored } => {
                    let listing = self.listing(keeps).await?;
                    let originals = || files.iter().filter_map(|it| listing.files.get(it));
                    sent += files.len() as u64;
                    bar.inc_length(originals().map(|it| it.stamp.size).sum());
                    uploads[host].files.extend(originals().cloned());
                    ignored.retain(|it| listing.excludes(root, it.as_ref()));
                    if self.tree.is_for_head {
                        self.excluded.replace(ignored.iter().cloned().collect());
                    }
                    uploads[host].commit = Some(FileRequest::Commit { ignored });
                    batches = stream::window(count);
                }
                FileReply::Received => batches = 1,
                FileReply::Flushing => (uploads[host].is_committing, batches) = (false, 1),
                FileReply::Committed(outcome) => {
                    for follower in uploads[host].followers.drain(..) {
                        ask(agents, follower, FileRequest::Join(outcome.directory.clone()));
                    }
                    uploads[host].directory = Some(outcome.directory);
                    outcome
                        .notes
                        .into_iter()
                        .for_each(|it| notes.entry(it).or_default().push(host));
                    (awaited, removed) = (awaited - 1, removed + outcome.removed);
                }
                FileReply::Failed(words) => {
                    return Err(SetupError { host: Some(host), error: failure(words) });
                }
                // At the launch the user can settle a conflict. Later, only another host can help.
                FileReply::Refused(words) => {
                    return Err(SetupError {
                        host: is_restart.then_some(host),
                        error: failure(words),
                    });
                }
                FileReply::Listed(_) | FileReply::Data(_) => return Err(unexpected_reply()),
            }
            for _ in 0..batches {
                let pieces = uploads[host].files.batch();
                if pieces.is_empty() {
                    if !mem::replace(&mut uploads[host].is_committing, true) {
                        uploads[host].commit.iter().for_each(|it| ask(agents, host, it.clone()));
                    }
                    break;
                }
                pieces
                    .iter()
                    .filter_map(|it| it.end.clone())
                    .try_for_each(|it| it.map_err(unreadable))?;
                bar.inc(pieces.iter().map(|it| it.bytes.len() as u64).sum());
                ask(agents, host, FileRequest::Data(pieces));
            }
        }
        let what = if self.tree.is_environment {
            format!(" of {}", shown(&self.tree.source))
        } else {
            String::new()
        };
        let mut summary =
            format!("synced {}{what} ({})", counted(sent, "file"), HumanBytes(bar.position()));
        if removed > 0 {
            summary += &format!(", and removed {removed}");
        }
        let on_hosts = |(note, hosts): (String, Vec<usize>)| {
            let first = &job.hosts[hosts.iter().copied().min().unwrap_or_default()];
            match hosts.len() - 1 {
                0 => format!("on {first}, {note}"),
                more => format!("on {first} and {more} more, {note}"),
            }
        };
        let summary = (sent + removed > 0).then_some(summary);
        drop(bar);
        summary.into_iter().chain(notes.into_iter().map(on_hosts)).for_each(say);
        Ok(uploads.into_iter().map(|it| it.directory).collect())
    }

    /// It is made on another thread, so that the head still answers signals.
    async fn listing(&self, keeps: bool) -> Result<Rc<Listing>> {
        if let Some(listing) = self.listing.borrow().clone() {
            return Ok(listing);
        }
        let (root, cache) = (self.root().to_owned(), cache::install()?.root);
        let rules = match self.tree.is_environment {
            true => Rules::Environment,
            false if self.mirror.is_some() => Rules::Mirror,
            false => Rules::Project,
        };
        let excluded = self.excluded.borrow().clone();
        let list = move || -> io::Result<Listing> {
            let mut listing = Listing::new(&fs::canonicalize(root)?, rules, &excluded, &cache)?;
            if keeps && rules != Rules::Environment {
                listing.keep(&cache)?;
            }
            Ok(listing)
        };
        let (sender, result) = oneshot::channel();
        thread::Builder::new().spawn(move || sender.send(list()).is_ok()).map_err(Error::launch)?;
        let listing = Rc::new(result.await.map_err(Error::launch)?.map_err(unreadable)?);
        self.listing.replace(Some(listing.clone()));
        Ok(listing)
    }
}

async fn next_reply(agents: &mut AgentPool) -> Result<(usize, FileReply)> {
    match recv(agents).await? {
        (host, SetupReply::Files(reply)) => Ok((host, reply)),
        _ => Err(unexpected_reply()),
    }
}

pub fn ask(agents: &AgentPool, host: usize, request: FileRequest) {
    agents.to(host).send(SetupRequest::Files(request));
}

fn unreadable(reason: impl std::fmt::Display) -> Error {
    Error::launch(format!(
        "cannot sync {reason}\nCorrect that and run the job again, or list it in .rcxignore."
    ))
}
