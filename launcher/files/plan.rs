//! Decides what `--sync` does with each path of a mirror, from the head's listing, the record and
//! what is there now. It changes nothing.
//!
//! |Since the last sync|The host's file is unchanged|It was changed or made on the host|
//! |-|-|-|
//! |The user's is unchanged|stays|stays; a conflict if it is code|
//! |The user changed or made it|is replaced|a conflict, unless they are equal|
//! |The user deleted it|is removed, if rcx wrote it or it is code|stays|
//!
//! [`Context`] names the cases in which more stays.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Metadata};
use std::io;
use std::path::Path;

use super::record::{Known, Record};
use super::{PYCACHE, at, holds, is_code, look};
use crate::protocol::files::Entry;
use crate::protocol::stage::Stamp;

/// A larger file is not read again only because it has gained or lost a hard link.
const LARGE: u64 = 1 << 20;

pub enum Action {
    /// The host has it.
    Keep(Known),
    /// A job has written it. This is what the record is to say.
    Leave(Option<Known>),
    Create,
    /// What is there must still have this stamp.
    Replace {
        stamp: Stamp,
        is_ours: bool,
    },
}

#[derive(Default)]
pub struct Plan {
    /// A directory comes before what it holds.
    pub steps: Vec<(Entry, Action)>,
    /// In the record and not in the listing, with a directory after what it holds.
    pub unlisted: Vec<OsString>,
    pub conflicts: Vec<OsString>,
}

/// What is known about the host's files besides the record.
pub struct Context<'a> {
    /// Whether `--stage` wrote a file.
    pub was_staged: &'a dyn Fn(&Path, Stamp) -> bool,
    /// An earlier attempt of this job has used the mirror. The listing may then be older than the
    /// host's files, so only code and what rcx wrote is replaced.
    pub is_restart: bool,
    /// If some ranks run in the user's directory: the stamp of the mirror's first file. A file that
    /// both sides have changed since is taken for the ranks' output, and is no conflict.
    pub shared_since: Option<Stamp>,
}

impl Action {
    pub fn writes(&self) -> bool {
        matches!(self, Self::Create | Self::Replace { .. })
    }
}

impl Plan {
    pub fn new(
        root: &Path,
        mut entries: Vec<Entry>,
        record: &Record,
        context: &Context<'_>,
    ) -> io::Result<Self> {
        entries.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        let listed: HashSet<&OsString> = entries.iter().map(|it| &it.path).collect();
        let unlisted = record.keys().filter(|it| !listed.contains(it)).cloned().collect();
        let mut plan = Self { unlisted, ..Self::default() };
        plan.unlisted.sort_unstable_by(|a, b| b.cmp(a));
        // The directories that the host has. No path is looked up through anything else.
        let mut present: HashSet<OsString> = HashSet::from([OsString::new()]);
        for entry in entries {
            let whole = root.join(&entry.path);
            let parent = Path::new(&entry.path).parent().map_or(OsStr::new(""), Path::as_os_str);
            let found = if present.contains(parent) { look(&whole) } else { Ok(None) };
            let action = match found.map_err(at(&whole))? {
                Some(found) => decide(root, &entry, &found, record, context).map_err(at(&whole))?,
                None => Some(Action::Create),
            };
            match action {
                Some(action) => {
                    if entry.kind.is_directory() && !action.writes() {
                        present.insert(entry.path.clone());
                    }
                    plan.steps.push((entry, action));
                }
                None => plan.conflicts.push(entry.path),
            }
        }
        Ok(plan)
    }
}

/// `None` for a conflict.
fn decide(
    root: &Path,
    entry: &Entry,
    found: &Metadata,
    record: &Record,
    context: &Context<'_>,
) -> io::Result<Option<Action>> {
    let action = compare(root, entry, found, record, context.was_staged)?;
    let is_newer = |first: Stamp| Stamp::of(found).changed >= first.changed;
    let stays = match action {
        None => context.is_restart || context.shared_since.is_some_and(is_newer),
        Some(Action::Replace { is_ours: false, .. }) => context.is_restart,
        Some(_) => false,
    };
    let may_be_output = !entry.kind.is_directory() && !is_code(entry.path.as_ref());
    Ok(match stays && may_be_output {
        true => Some(Action::Leave(record.get(&entry.path).cloned())),
        false => action,
    })
}

/// Applies the table above.
fn compare(
    root: &Path,
    Entry { path, kind }: &Entry,
    found: &Metadata,
    record: &Record,
    was_staged: &dyn Fn(&Path, Stamp) -> bool,
) -> io::Result<Option<Action>> {
    let (whole, stamp, known) = (root.join(path), Stamp::of(found), record.get(path));
    let now = |stamp, is_ours| Known { kind: kind.clone(), stamp, is_ours };
    if found.is_dir() {
        return Ok(match kind.is_directory() {
            true => Some(Action::Keep(now(stamp, known.is_some_and(|it| it.is_ours)))),
            false => holds_only_ours(root, path.as_ref(), record)?
                .then_some(Action::Replace { stamp, is_ours: true }),
        });
    }
    let unedited = known.filter(|it| it.kind.has_content_of(kind));
    if let Some(known) = unedited.filter(|it| it.kind.mode() == kind.mode())
        && stamp.size > LARGE
        && known.stamp == (Stamp { changed: known.stamp.changed, ..stamp })
    {
        // The old stamp stays, so that the file is read before it is ever replaced.
        return Ok(Some(Action::Keep(now(known.stamp, known.is_ours))));
    }
    if let Some(known) = known
        && known.is_intact(&whole, found)?
    {
        let is_current = unedited.is_some() && known.kind.mode() == kind.mode();
        return Ok(Some(match is_current {
            true => Action::Keep(now(stamp, known.is_ours)),
            false => Action::Replace { stamp, is_ours: known.is_ours },
        }));
    }
    Ok(match unedited {
        Some(_) if kind.is_directory() || is_code(&whole) => None,
        Some(known) => Some(Action::Leave(Some(now(known.stamp, known.is_ours)))),
        None if holds(&whole, found, kind)? => {
            Some(Action::Keep(now(stamp, was_staged(&whole, stamp))))
        }
        None => was_staged(&whole, stamp).then_some(Action::Replace { stamp, is_ours: true }),
    })
}

/// Whether a directory holds nothing but bytecode and what rcx wrote.
fn holds_only_ours(root: &Path, directory: &Path, record: &Record) -> io::Result<bool> {
    for child in fs::read_dir(root.join(directory))? {
        let child = child?;
        let (path, found) = (directory.join(child.file_name()), child.metadata()?);
        let is_ours = match record.get(path.as_os_str()).filter(|it| it.is_ours) {
            Some(_) if found.is_dir() => holds_only_ours(root, &path, record)?,
            Some(known) => known.is_intact(&child.path(), &found)?,
            None => child.file_name() == PYCACHE,
        };
        if !is_ours {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Whether what the user deleted at `path` is to go from the mirror too.
pub fn is_removable(root: &Path, path: &Path, known: &Known) -> io::Result<bool> {
    let whole = root.join(path);
    let is_behind_link = path.ancestors().skip(1).any(|it| it != "" && root.join(it).is_symlink());
    match look(&whole)?.filter(|_| !is_behind_link && (known.is_ours || is_code(path))) {
        Some(found) => known.is_intact(&whole, &found),
        None => Ok(false),
    }
}
