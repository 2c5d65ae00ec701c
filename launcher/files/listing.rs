//! Lists a directory with the digest of each file. A cache spares reading the files whose stamps
//! have not changed.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ignore::{DirEntry, WalkBuilder, WalkState};
use sha2::{Digest as _, Sha256};

use super::inbox::Inbox;
use super::stream::{Original, Outgoing};
use super::{PYCACHE, STATE, at, describe, finish, is_code, look, record};
use crate::install::cache;
use crate::protocol::files::{Digest, Entry, Kind};
use crate::protocol::stage::Stamp;

/// A listing travels in this many parts, and only those that a host lacks.
pub const BUCKETS: usize = 256;
/// How many bytes [`Listing::keep`] copies at most.
const MOST_KEPT: u64 = 256 << 20;

type Digests = HashMap<OsString, (Stamp, Digest)>;

#[derive(Clone, Copy, PartialEq)]
pub enum Rules {
    /// Leaves out what git's ignore files and `.rcxignore` exclude, and what `--fetch` brought.
    Project,
    /// Leaves out the downloads and the other environments in conda's base environment.
    Environment,
    /// For a mirror, to which the rules have been applied already.
    Mirror,
}

pub struct Listing {
    pub buckets: Vec<Vec<Entry>>,
    pub digests: Vec<Digest>,
    pub files: HashMap<OsString, Original>,
    /// The files that are left out because `--fetch` brought them.
    pub results: Vec<OsString>,
    began: SystemTime,
}

impl Listing {
    pub fn new(
        root: &Path,
        rules: Rules,
        excluded: &HashSet<OsString>,
        cache: &Path,
    ) -> io::Result<Self> {
        let key = cache::key(&Sha256::digest(root.as_os_str().as_encoded_bytes()));
        let store = cache.join(key).join("digests");
        let known: Digests = record::load(&store).ok().flatten().unwrap_or_default();
        let (began, (sender, found)) = (SystemTime::now(), mpsc::channel());
        walker(root, rules).build_parallel().run(|| {
            Box::new(|entry| {
                let Some(result) = read(root, entry, &known).transpose() else {
                    return WalkState::Continue;
                };
                let next = if result.is_ok() { WalkState::Continue } else { WalkState::Quit };
                let _ = sender.send(result);
                next
            })
        });
        drop(sender);
        let mut found: Vec<(Entry, Stamp)> = found.into_iter().collect::<io::Result<_>>()?;
        found.retain(|(entry, _)| !excluded.contains(&entry.path));

        let original = |(entry, stamp): &(Entry, Stamp)| {
            Some((entry.path.clone(), original(root.join(&entry.path), &entry.kind, *stamp)?))
        };
        let mut files: HashMap<OsString, Original> = found.iter().filter_map(original).collect();
        let settled = files.iter().filter(|(_, it)| is_settled(it.stamp, began));
        let digests: Digests =
            settled.map(|(path, it)| (path.clone(), (it.stamp, it.digest))).collect();
        if digests != known {
            // Without the cache, the next listing is only slower.
            let _ = DirBuilder::new().mode(0o700).create(store.with_file_name(""));
            let _ = record::save(&store, &digests);
        }
        let mut results = Vec::new();
        if rules == Rules::Project {
            results = take_results(root, &mut found, &Inbox::new(cache));
            results.retain(|it| files.remove(it).is_some());
        }
        let buckets = into_buckets(found.into_iter().map(|(entry, _)| entry));
        Ok(Self {
            digests: buckets.iter().map(|it| digest(it)).collect(),
            buckets,
            files,
            results,
            began,
        })
    }

    /// Copies the files into one nameless file in `cache`, so that they can still be sent after the
    /// user has edited them. Code comes first, and then the smallest.
    pub fn keep(&mut self, cache: &Path) -> io::Result<()> {
        let mut files: Vec<&mut Original> = self.files.values_mut().collect();
        files.sort_by_cached_key(|it| (!is_code(&it.path), it.stamp.size));
        let (store, mut end) = (Arc::new(tempfile::tempfile_in(cache).map_err(at(cache))?), 0);
        for file in files {
            if end + file.stamp.size > MOST_KEPT {
                continue;
            }
            let mut reader = Outgoing::default();
            reader.extend([file.clone()]);
            while let [piece] = &reader.batch()[..] {
                piece.end.clone().transpose().map_err(io::Error::other)?;
                (&*store).write_all(&piece.bytes).map_err(at(cache))?;
            }
            file.kept = Some((store.clone(), end));
            end += file.stamp.size;
        }
        Ok(())
    }

    /// Whether a path that is not listed is under `root` all the same. One that the user has made
    /// since the listing belongs to a later job.
    pub fn excludes(&self, root: &Path, path: &Path) -> bool {
        let is_older = |found: Metadata| found.created().map_or(true, |it| it <= self.began);
        fs::symlink_metadata(root.join(path)).is_ok_and(is_older)
    }

    /// The buckets whose digests are not `theirs`.
    pub fn differing(&self, theirs: &[Digest]) -> Vec<(usize, Vec<Entry>)> {
        let differs = |&index: &usize| theirs.get(index) != Some(&self.digests[index]);
        (0..BUCKETS).filter(differs).map(|index| (index, self.buckets[index].clone())).collect()
    }
}

/// Removes what `--fetch` brought and the user has not changed, and returns its paths. The hosts
/// may have newer versions by now, or have deleted it. Code stays, since every host needs it.
fn take_results(root: &Path, found: &mut Vec<(Entry, Stamp)>, inbox: &Inbox) -> Vec<OsString> {
    let is_result = |(it, _): &mut (Entry, Stamp)| {
        !is_code(it.path.as_ref()) && inbox.has_brought(&root.join(&it.path), &it.kind)
    };
    let mut results: Vec<(Entry, Stamp)> = found.extract_if(.., is_result).collect();
    let folders: HashSet<&Path> = found
        .iter()
        .filter_map(|(it, _)| Path::new(&it.path).parent())
        .flat_map(Path::ancestors)
        .collect();
    let needed: Vec<(Entry, Stamp)> =
        results.extract_if(.., |(it, _)| folders.contains(Path::new(&it.path))).collect();
    found.extend(needed);
    let mut paths: Vec<OsString> = results.into_iter().map(|(it, _)| it.path).collect();
    paths.sort_unstable();
    paths
}

/// Whether these are the digests of a mirror that holds nothing of the user's yet.
pub fn is_empty(digests: &[Digest]) -> bool {
    let empty = digest(&[]);
    digests.iter().all(|it| *it == empty)
}

/// `None` unless it is a file.
pub fn original(path: PathBuf, kind: &Kind, stamp: Stamp) -> Option<Original> {
    let &Kind::File { digest, .. } = kind else { return None };
    Some(Original { path, stamp, digest, kept: None })
}

pub(super) fn into_buckets(entries: impl Iterator<Item = Entry>) -> Vec<Vec<Entry>> {
    let mut buckets = vec![Vec::new(); BUCKETS];
    for entry in entries {
        let mut hasher = DefaultHasher::new();
        entry.path.hash(&mut hasher);
        buckets[hasher.finish() as usize % BUCKETS].push(entry);
    }
    buckets.iter_mut().for_each(|it| it.sort_unstable_by(|a: &Entry, b| a.path.cmp(&b.path)));
    buckets
}

pub(super) fn digest(bucket: &[Entry]) -> Digest {
    let bytes = postcard::to_stdvec(bucket).expect("entries hold only plain data");
    finish(Sha256::new_with_prefix(bytes))
}

fn walker(root: &Path, rules: Rules) -> WalkBuilder {
    let mut walker = WalkBuilder::new(root);
    walker.standard_filters(false);
    if rules == Rules::Project {
        // As for git, a parent's file counts only within the repository.
        let is_in_repository = root.ancestors().any(|it| it.join(".git").exists());
        walker.git_ignore(true).git_exclude(true).git_global(is_in_repository).current_dir(root);
        walker.parents(is_in_repository).require_git(is_in_repository);
        walker.add_custom_ignore_filename(".rcxignore");
    }
    walker.filter_entry(move |entry| {
        let is = |names: &[&str]| names.iter().any(|it| entry.file_name() == *it);
        let is_condas = rules == Rules::Environment && entry.depth() == 1 && is(&["pkgs", "envs"]);
        !(is_condas || is(&[".git"]) || is_never_copied(entry.file_name()))
    });
    walker
}

fn is_never_copied(name: &OsStr) -> bool {
    name == PYCACHE || name.as_encoded_bytes().starts_with(STATE.as_bytes())
}

/// `None` for the root, and for what cannot be copied or has just been deleted.
fn read(
    root: &Path,
    entry: Result<DirEntry, ignore::Error>,
    known: &Digests,
) -> io::Result<Option<(Entry, Stamp)>> {
    let entry = match entry {
        Ok(entry) if entry.depth() > 0 => entry,
        // Like git, pass over a pattern that is not valid.
        Err(error) if error.is_io() => return Err(io::Error::other(error)),
        _ => return Ok(None),
    };
    let whole = entry.path();
    if let Some(error) = entry.error().filter(|it| it.is_io()) {
        // Going on would copy what the user meant to exclude.
        return Err(io::Error::other(error.to_string()));
    }
    let path = whole.strip_prefix(root).map_err(io::Error::other)?.as_os_str();
    let Some(found) = look(whole).map_err(at(whole))? else { return Ok(None) };
    if found.is_symlink()
        && fs::metadata(whole).is_err_and(|it| it.raw_os_error() == Some(libc::ELOOP))
    {
        return Err(at(whole)(io::Error::other("it is a link that loops")));
    }
    let stamp = Stamp::of(&found);
    let digest = known.get(path).filter(|(known, _)| *known == stamp).map(|&(_, digest)| digest);
    let kind = describe(whole, &found, digest).map_err(at(whole))?;
    Ok(kind.map(|kind| (Entry { path: path.into(), kind }, stamp)))
}

/// Whether a later write is sure to change the stamp. File systems round times to a tick of the
/// kernel's clock, or to a second or two.
fn is_settled(Stamp { changed: (seconds, nanoseconds), .. }: Stamp, now: SystemTime) -> bool {
    let tick = Duration::from_millis(if nanoseconds == 0 { 2000 } else { 20 });
    UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanoseconds as u32) + tick < now
}

/// Lists a job's results at `root`, which may be a link, less the files that `is_known`. What
/// cannot be read is an error of its own. `None` if there is nothing at `root`.
pub fn results(
    root: &Path,
    is_known: impl Fn(&Path, &Metadata) -> bool,
) -> Option<Vec<io::Result<(Entry, Stamp)>>> {
    let top = match fs::metadata(root) {
        Err(error) if error.kind() == ErrorKind::NotFound => return None,
        Err(error) => return Some(vec![Err(at(root)(error))]),
        Ok(top) => top,
    };
    let read = |entry: Result<DirEntry, ignore::Error>| {
        let entry = entry.map_err(io::Error::other)?;
        let whole = entry.path();
        let found =
            if entry.depth() == 0 { Some(top.clone()) } else { look(whole).map_err(at(whole))? };
        let Some(found) = found.filter(|it| !is_known(whole, it)) else { return Ok(None) };
        let path = whole.strip_prefix(root).map_err(io::Error::other)?.into();
        let kind = describe(whole, &found, None).map_err(at(whole))?;
        Ok(kind.map(|kind| (Entry { path, kind }, Stamp::of(&found))))
    };
    let mut walker = WalkBuilder::new(root);
    walker.standard_filters(false).filter_entry(|entry| !is_never_copied(entry.file_name()));
    Some(walker.build().map(read).filter_map(Result::transpose).collect())
}
