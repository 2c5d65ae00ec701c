//! The agent's side of `--sync` and `--fetch`: answers the head's requests, and holds the mirrors in
//! which the ranks run.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io, thread};

use super::relocation::Relocations;
use super::stage_records::StagingRecords;
use crate::files::mirror::{BUSY_PAUSE, Mirror, Update};
use crate::files::side_copy::{self, Saved};
use crate::files::stream::{Original, Outgoing};
use crate::files::{self, STATE, listing, record, shown, some_of};
use crate::protocol::files::{Entry, FileReply, FileRequest, Listed, Outcome, Results, Tree};

/// How long one request waits for the disk.
const FLUSH_PATIENCE: Duration = Duration::from_millis(200);

pub struct FileServer {
    staged: StagingRecords,
    /// The last is the one that requests refer to.
    mirrors: Vec<(Tree, Mirror)>,
    update: Option<Update>,
    pub relocations: Relocations,
    /// One for each entry of `Listed`.
    results: Vec<Option<Original>>,
    outgoing: Outgoing,
}

impl FileServer {
    pub fn new(cache: &Path) -> Self {
        let (mirrors, update, relocations, results, outgoing) = Default::default();
        Self { staged: StagingRecords::new(cache), mirrors, update, relocations, results, outgoing }
    }

    pub fn handle(&mut self, request: FileRequest) -> FileReply {
        self.answer(request).unwrap_or_else(|error| {
            self.update = None;
            let words = |remedy| format!("cannot take {error}\n{remedy}");
            match error.kind() {
                io::ErrorKind::Other => {
                    FileReply::Refused(words("Run the job again, or list the file in .rcxignore."))
                }
                _ => FileReply::Failed(words(
                    "Make room there, or give --wdir a directory that you can write to.",
                )),
            }
        })
    }

    /// Gives up the mirrors, once the ranks have ended. Returns notes for the user.
    pub fn leave(&mut self, host: &str) -> Vec<String> {
        self.update = None;
        let leave = |(_, mut mirror): (Tree, Mirror)| {
            mirror.leave().unwrap_or_else(|error| vec![format!("cannot tidy up {error}")])
        };
        self.mirrors.drain(..).flat_map(leave).map(|note| format!("on {host}, {note}")).collect()
    }

    fn answer(&mut self, request: FileRequest) -> io::Result<FileReply> {
        let not_open = || io::Error::other("files after an error");
        Ok(match request {
            FileRequest::Open(tree) => self.open(tree)?,
            FileRequest::Compare(differing, terms) => {
                let update = self.update.as_mut().ok_or_else(not_open)?;
                match update
                    .compare(differing, terms, &|path, stamp| self.staged.is_ours(path, stamp))?
                {
                    [] => FileReply::Wanted { files: update.wanted(), unlisted: update.unlisted() },
                    conflicts => FileReply::Refused(format!(
                        "has its own version of {} in {}\n\
                         rcx overwrites nothing that was written or changed there. Move it away, or list it in .rcxignore.",
                        some_of(conflicts),
                        shown(&self.mirrors.last().ok_or_else(not_open)?.1.root)
                    )),
                }
            }
            FileRequest::Data(pieces) => {
                let update = self.update.as_mut().ok_or_else(not_open)?;
                pieces.iter().try_for_each(|piece| update.receive(piece))?;
                FileReply::Received
            }
            FileRequest::Commit { ignored } => {
                if !self.update.as_mut().ok_or_else(not_open)?.is_flushed(FLUSH_PATIENCE)? {
                    return Ok(FileReply::Flushing);
                }
                let (tree, mirror) = self.mirrors.last_mut().ok_or_else(not_open)?;
                let mut outcome =
                    mirror.commit(self.update.take().ok_or_else(not_open)?, ignored)?;
                if mirror.root != tree.destination && !tree.is_for_head {
                    let (usual, used) = (shown(&tree.destination), shown(&mirror.root));
                    outcome
                        .notes
                        .push(format!("{usual} cannot be written to, so {used} stands for it"));
                }
                self.relocations.add(tree, outcome.directory.as_ref());
                FileReply::Committed(outcome)
            }
            FileRequest::Join(directory) => {
                let (tree, mirror) = self.mirrors.last_mut().ok_or_else(not_open)?;
                mirror.join(directory.as_ref())?;
                self.relocations.add(tree, directory.as_ref());
                FileReply::Committed(Outcome { directory, ..Outcome::default() })
            }
            FileRequest::List(results) => FileReply::Listed(self.list(results)?),
            FileRequest::Read(indices) => {
                self.outgoing.extend(indices.iter().filter_map(|&it| self.results[it].clone()));
                FileReply::Data(self.outgoing.batch())
            }
        })
    }

    fn open(&mut self, tree: Tree) -> io::Result<FileReply> {
        if self.mirrors.last().is_none_or(|(last, _)| *last != tree) {
            let root = Mirror::locate(&tree);
            let is_needed = match tree.is_environment {
                true => !is_hosts_own(tree.destination.as_ref()) && !is_hosts_own(&root),
                false if tree.is_for_head => !files::has_marker(tree.source.as_ref(), tree.token),
                false => !files::has_marker(tree.destination.as_ref(), tree.token),
            };
            if !is_needed {
                return Ok(FileReply::NotNeeded);
            }
            // If the tree comes again, this job's own lock must not call for a side copy.
            self.mirrors.retain(|(_, mirror)| mirror.root != root);
            let mut mirror = Mirror::open(root, tree.mode)?;
            let (writer, host) = (mirror.elect_writer(tree.token, tree.host)?, tree.host);
            self.mirrors.push((tree, mirror));
            if writer != host {
                return Ok(FileReply::SharedWith(writer));
            }
        }
        self.update = self.mirrors.last().map_or(Ok(None), |(_, mirror)| mirror.begin())?;
        Ok(self.update.as_ref().map(Update::digests).map(FileReply::Opened).unwrap_or_else(|| {
            thread::sleep(BUSY_PAUSE);
            FileReply::Busy
        }))
    }

    fn list(&mut self, Results { wdir, project, token, paths }: Results) -> io::Result<Listed> {
        let mut wdir = PathBuf::from(wdir);
        let is_shared = files::has_marker(&wdir, token);
        let (project, job) = project.unzip();
        let mirror = project.filter(|_| !is_shared).map(|tree| (Mirror::locate(&tree), tree));
        let mirror = mirror.filter(|(place, _)| place.join(STATE).exists());
        // Without --sync, an earlier job's results may still be in a mirror that has another path.
        let earlier = Mirror::elsewhere(&wdir).filter(|_| mirror.is_none() && !is_shared);
        let earlier = earlier.filter(|it| it.is_dir());
        let root = match &mirror {
            Some((place, _)) => Some(&**place),
            None => earlier.iter().flat_map(|it| it.ancestors()).find(|it| it.join(STATE).exists()),
        };
        let (mut listed, mut record) = (Listed::default(), record::Record::new());
        if let Some(root) = root {
            // An agent that was killed has left its ranks' files in their side copy.
            let left = Mirror::open(root.into(), 0o777)?.leave();
            listed.faults.extend(left.err().map(|it| it.to_string()));
            record = record::read(root)?;
        }
        let read = |((place, _), job): (&(PathBuf, Tree), u64)| {
            Saved::read(place, &side_copy::job_file(place, job))
        };
        let saved = mirror.as_ref().zip(job).map(read).transpose()?;
        let later_files = saved.as_ref().map(Saved::later_files);
        let is_later = |file: &Path, stamp| {
            let name = root.and_then(|it| file.strip_prefix(it).ok());
            later_files.as_ref().zip(name).is_some_and(|(is_later, name)| is_later(name, stamp))
        };
        let (named, mut displaced, mut later) = (wdir.clone(), Vec::new(), Vec::new());
        if let Some(((place, tree), saved)) = mirror.as_ref().zip(saved.as_ref()) {
            displaced.extend(saved.displaced().map(|(a, b)| (place.join(a), place.join(b))));
            self.relocations.add(tree, place);
            wdir = self.relocations.moved(&wdir).unwrap_or(wdir);
        } else if !wdir.is_dir() {
            // The ranks started where the agent does.
            wdir = env::current_dir()?;
        }
        let was_synced = |path: &Path, found: &fs::Metadata| {
            let known = root.and_then(|root| record.get(path.strip_prefix(root).ok()?.as_os_str()));
            known.is_some_and(|it| it.is_ours && it.is_intact(path, found).unwrap_or(false))
        };
        for (index, path) in paths.iter().map(Path::new).enumerate() {
            let mut top: PathBuf =
                self.relocations.moved(path).unwrap_or(wdir.join(path)).components().collect();
            if is_shared && top.starts_with(&wdir) {
                listed.found.extend(top.exists().then_some(index));
                continue;
            }
            let other = earlier.as_ref().and_then(|_| Mirror::elsewhere(&named.join(path)));
            if let Some(other) = other.filter(|it| it.exists()) {
                let note = if top.exists() && !holds_home(&top) {
                    format!("there is also {}, which --sync --fetch brings", shown(other))
                } else {
                    top = other.components().collect();
                    format!("{} is fetched from the mirror of an earlier --sync", shown(&top))
                };
                listed.notes.push(note);
            }
            if holds_home(&top) {
                listed.found.push(index);
                listed.faults.push(format!(
                    "{} holds your keys and settings; name the results in it",
                    shown(&top)
                ));
                continue;
            }
            if let Some((_, own)) = displaced.iter().find(|(usual, _)| *usual == top) {
                top = own.clone();
            }
            let Some(entries) = listing::results(&top, was_synced) else { continue };
            listed.found.push(index);
            for entry in entries {
                match entry {
                    Ok((mut entry, stamp)) => {
                        let file = whole(&top, &entry);
                        let Some(name) = own_name(&file, &displaced) else { continue };
                        if !entry.kind.is_directory() && is_later(&file, stamp) {
                            later.push(file);
                            continue;
                        }
                        entry.path = name.strip_prefix(&top).map_or(entry.path, Into::into);
                        self.results.push(listing::original(file, &entry.kind, stamp));
                        listed.entries.push((index, entry));
                    }
                    Err(error) => listed.faults.push(error.to_string()),
                }
            }
        }
        if !later.is_empty() {
            listed.notes.push(format!(
                "a later job has written {}, so that is not fetched",
                some_of(&later)
            ));
        }
        Ok(listed)
    }
}

/// The name that the job gave a file of the mirror. `None` if another job's has taken its name.
fn own_name(file: &Path, displaced: &[(PathBuf, PathBuf)]) -> Option<PathBuf> {
    if displaced.iter().any(|(usual, _)| file.starts_with(usual)) {
        return None;
    }
    let renamed = |(usual, own): &(PathBuf, PathBuf)| {
        Some(usual.join(file.strip_prefix(own).ok()?).components().collect())
    };
    Some(displaced.iter().find_map(renamed).unwrap_or_else(|| file.into()))
}

/// Whether a path is the home directory, or one above it.
fn holds_home(path: &Path) -> bool {
    let home = env::home_dir().and_then(|it| it.canonicalize().ok());
    home.zip(path.canonicalize().ok()).is_some_and(|(home, path)| home.starts_with(path))
}

/// Joining an empty path would add a slash, which only a directory may have.
fn whole(top: &Path, entry: &Entry) -> PathBuf {
    top.join(&entry.path).components().collect()
}

/// Whether a directory holds files, and is no mirror.
fn is_hosts_own(directory: &Path) -> bool {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let names: Vec<OsString> = entries.map(|it| it.file_name()).collect();
    !names.is_empty() && !names.iter().any(|it| it == STATE)
}
