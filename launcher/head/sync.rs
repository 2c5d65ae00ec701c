//! The head's side of `--sync`: brings each host's mirrors of the project and of the Python
//! environment up to date.
//!
//! Each host goes through the steps at its own pace. If one waited for another while it held its
//! mirror's lock, two jobs could wait for each other.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::rc::Rc;
use std::{fs, io, thread};

use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::setup::{Result, recv, unexpected_reply};
use super::{Head, staging, virtual_env};
use crate::base::error::Error;
use crate::base::format::counted;
use crate::base::os;
use crate::files::listing::{Listing, Rules};
use crate::files::stream::{self, Outgoing};
use crate::files::{self, shown};
use crate::install::cache;
use crate::protocol::files::{FileReply, FileRequest, Tree};
use crate::protocol::{SetupReply, SetupRequest, VirtualEnv};
use crate::remote::pool::AgentPool;
use crate::spec::Job;

/// A directory that hosts get.
#[derive(Serialize, Deserialize)]
pub struct Source {
    pub tree: Tree,
    /// On a `--head`: its private mirror, which stands for the user's directory.
    mirror: Option<OsString>,
    /// Made when the first host needs it, and used for all attempts.
    #[serde(skip)]
    listing: RefCell<Option<Rc<Listing>>>,
}

/// The project first. Empty without `--sync`.
pub fn sources(job: &Job, environment: Option<&VirtualEnv>) -> Vec<Source> {
    let Some((source, destination)) = &job.transfers.project else { return Vec::new() };
    let new = |source: &Path, destination: &Path, is_environment, may_move| {
        let (source, destination) = (source.into(), destination.into());
        let tree = Tree {
            source,
            destination,
            may_move,
            is_environment,
            is_for_head: false,
            token: 0,
            host: 0,
        };
        Source { tree, mirror: None, listing: RefCell::default() }
    };
    let mut sources = vec![new(source, destination, false, source == destination)];
    if let Some(root) = environment.and_then(|it| Path::new(&it.bin).parent()) {
        sources.extend(virtual_env::own_interpreter(root).map(|it| new(&it, &it, true, false)));
        sources.push(new(root, root, true, true));
    }
    sources
}

impl Head<'_> {
    pub async fn sync(&self, agents: &mut AgentPool) -> Result<()> {
        for source in &self.payload.sources {
            let notes = source.sync(agents, &self.job, self.settings.restarts > 0).await?;
            notes.into_iter().for_each(|note| self.console.say(note));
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
    /// The hosts that share its directory, and wait for it.
    followers: Vec<usize>,
    directory: Option<OsString>,
}

/// What one round of syncing did.
struct Round {
    /// For the user.
    notes: Vec<String>,
    /// For each host, where it has the tree. `None` if it did not need it.
    directories: Vec<Option<OsString>>,
}

impl Source {
    /// Mirrors the directory to the job's only host, which is to be its head. Returns notes for the user.
    pub async fn hand_over(&mut self, agents: &mut AgentPool, job: &Job) -> Result<Vec<String>> {
        self.tree.is_for_head = true;
        let Round { notes, mut directories } = self.send(agents, job, false).await?;
        (self.tree.is_for_head, self.mirror) = (false, directories.pop().flatten());
        Ok(notes)
    }

    fn root(&self) -> &Path {
        self.mirror.as_ref().unwrap_or(&self.tree.source).as_ref()
    }

    /// Returns notes for the user. With `keeps`, a later call sends the files as they are now.
    async fn sync(&self, agents: &mut AgentPool, job: &Job, keeps: bool) -> Result<Vec<String>> {
        let earlier = self.listing.borrow().clone();
        let Round { mut notes, directories } = self.send(agents, job, keeps).await?;
        let is_shared = directories.contains(&None);
        if let Some(earlier) = earlier.filter(|_| is_shared && !self.tree.is_environment) {
            // Ranks in the user's own directory get the edits, so all others must too.
            self.listing.take();
            if self.listing(keeps).await?.digests != earlier.digests {
                notes = self.send(agents, job, keeps).await?.notes;
                notes.push(
                    "all hosts get your edits, since one of them uses this directory itself".into(),
                );
            }
        }
        Ok(notes)
    }

    async fn send(&self, agents: &mut AgentPool, job: &Job, keeps: bool) -> Result<Round> {
        let (root, token, count) = (self.root(), os::random(), job.hosts.len());
        let _marker = (!self.tree.is_environment).then(|| files::create_marker(root, token));
        let open = |host| FileRequest::Open(Tree { token, host, ..self.tree.clone() });
        (0..count).for_each(|host| ask(agents, host, open(host)));
        let mut uploads: Vec<Upload> = (0..count).map(|_| Upload::default()).collect();
        let mut notes: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        let (bar, mut awaited) = (staging::progress_bar("syncing"), count);
        let (mut sent, mut removed) = (0_u64, 0);
        while awaited > 0 {
            let (host, SetupReply::Files(reply)) = recv(agents).await? else {
                return Err(unexpected_reply());
            };
            let mut batches = 0;
            match reply {
                FileReply::NotNeeded => awaited -= 1,
                FileReply::Busy => ask(agents, host, open(host)),
                FileReply::SharedWith(writer) => match &uploads[writer].directory {
                    Some(directory) => ask(agents, host, FileRequest::Join(directory.clone())),
                    None => uploads[writer].followers.push(host),
                },
                FileReply::Opened(digests) => {
                    let differing = self.listing(keeps).await?.differing(&digests);
                    ask(agents, host, FileRequest::Compare(differing));
                }
                FileReply::Wanted { files, unlisted: mut ignored } => {
                    let listing = self.listing(keeps).await?;
                    let originals = || files.iter().filter_map(|it| listing.files.get(it));
                    sent += files.len() as u64;
                    bar.inc_length(originals().map(|it| it.stamp.size).sum());
                    uploads[host].files.extend(originals().cloned());
                    ignored.retain(|it| listing.excludes(root, it.as_ref()));
                    uploads[host].commit = Some(FileRequest::Commit { ignored });
                    batches = stream::window(count);
                }
                FileReply::Received => batches = 1,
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
                    return Err(Error::launch(format!("{} {words}", job.hosts[host])).into());
                }
                FileReply::Listed(_) | FileReply::Data(_) => return Err(unexpected_reply()),
            }
            for _ in 0..batches {
                let pieces = uploads[host].files.batch();
                if pieces.is_empty() {
                    uploads[host].commit.take().into_iter().for_each(|it| ask(agents, host, it));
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
        let notes = summary.into_iter().chain(notes.into_iter().map(on_hosts)).collect();
        Ok(Round { notes, directories: uploads.into_iter().map(|it| it.directory).collect() })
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
        let list = move || -> io::Result<Listing> {
            let mut listing = Listing::new(&fs::canonicalize(root)?, rules, &cache)?;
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

pub fn ask(agents: &AgentPool, host: usize, request: FileRequest) {
    agents.to(host).send(SetupRequest::Files(request));
}

fn unreadable(reason: impl std::fmt::Display) -> Error {
    Error::launch(format!(
        "cannot sync {reason}\nCorrect that and run the job again, or list it in .rcxignore."
    ))
}
