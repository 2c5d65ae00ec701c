//! Every case in which `--sync` replaces or deletes a file, without a network.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::inbox::Inbox;
use super::listing::{Listing, Rules};
use super::mirror::{Mirror, Update};
use super::side_copy::{self, Saved};
use super::stream::Outgoing;
use super::{STATE, record};
use crate::protocol::files::{Entry, Kind, Outcome, Terms};
use crate::protocol::stage::Stamp;

struct Bed {
    folder: tempfile::TempDir,
    here: PathBuf,
    host: PathBuf,
    terms: Terms,
}

/// It runs until it is dropped.
struct Job {
    mirror: Mirror,
    outcome: Outcome,
    sent: usize,
}

impl Bed {
    fn new(files: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (here, host) = (folder.path().join("here"), folder.path().join("host/job"));
        fs::create_dir(&here).unwrap();
        files.iter().for_each(|name| put(&here, name, "1"));
        Self { folder, here, host, terms: Terms::default() }
    }

    fn list(&self) -> Listing {
        Listing::new(&self.here, Rules::Project, &Default::default(), self.folder.path()).unwrap()
    }

    /// Up to the commit. The error names the conflicts, or the reason.
    fn send(&self, listing: &Listing) -> Result<(Mirror, Update, usize), String> {
        let mirror = Mirror::open(self.host.clone(), super::effective_mode(&self.here)).unwrap();
        let mut update = mirror.begin().unwrap().unwrap();
        let job = if self.terms.may_restart { self.terms.job } else { crate::base::os::random() };
        let conflicts = update
            .compare(listing.differing(&update.digests()), Terms { job, ..self.terms }, &|_, _| {
                false
            })
            .unwrap();
        if !conflicts.is_empty() {
            return Err(super::some_of(conflicts));
        }
        let (wanted, mut outgoing) = (update.wanted(), Outgoing::default());
        outgoing.extend(wanted.iter().map(|it| listing.files[it].clone()));
        for piece in
            std::iter::repeat_with(|| outgoing.batch()).take_while(|it| !it.is_empty()).flatten()
        {
            update.receive(&piece).map_err(|it| it.to_string())?;
        }
        while !update.is_flushed(Duration::from_secs(1)).unwrap() {}
        Ok((mirror, update, wanted.len()))
    }

    fn start_with(&self, listing: &Listing) -> Result<Job, String> {
        let (mut mirror, update, sent) = self.send(listing)?;
        let mut ignored = update.unlisted();
        ignored.retain(|it| listing.excludes(&self.here, it.as_ref()));
        Ok(Job { outcome: mirror.commit(update, ignored).unwrap(), mirror, sent })
    }

    fn start(&self) -> Result<Job, String> {
        self.start_with(&self.list())
    }

    fn sync(&self) -> usize {
        self.start().unwrap().sent
    }

    fn refusal(&self) -> String {
        let before = contents(&self.host);
        let refusal = self.start().err().unwrap();
        assert_eq!(contents(&self.host), before);
        refusal
    }

    fn on_host(&self) -> String {
        text(&self.host)
    }
}

impl Job {
    fn directory(&self) -> &Path {
        self.outcome.directory.as_ref()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.mirror.leave().unwrap();
    }
}

fn put(root: &Path, name: &str, text: &str) {
    assert!(try_put(root, name, text));
}

fn try_put(root: &Path, name: &str, text: &str) -> bool {
    let path = root.join(name);
    fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).is_ok()
}

fn remove(root: &Path, name: &str) {
    let _ = fs::remove_file(root.join(name)).or_else(|_| fs::remove_dir_all(root.join(name)));
}

/// The files that a program finds under `root`, less rcx's own.
fn contents(root: &Path) -> BTreeMap<String, String> {
    let mut found = BTreeMap::new();
    for entry in
        fs::read_dir(root).into_iter().flatten().flatten().filter(|it| it.file_name() != STATE)
    {
        let name = entry.file_name().into_string().unwrap();
        found.extend(
            contents(&entry.path())
                .into_iter()
                .map(|(inner, text)| (format!("{name}/{inner}"), text)),
        );
        found.extend(fs::read_to_string(entry.path()).map(|text| (name, text)));
    }
    found
}

fn text(root: &Path) -> String {
    Vec::from_iter(contents(root).iter().map(|(name, text)| format!("{name}={text}"))).join(" ")
}

#[test]
fn only_changes_travel_and_deleted_files_go_with_their_bytecode() {
    let bed = Bed::new(&["a.py", "pkg/b.py", "out/old", "same"]);
    assert_eq!((bed.sync(), bed.sync()), (4, 0));
    for name in ["__pycache__/a.cpython-312.pyc", "pkg/__pycache__/b.cpython-312.pyc", "out/model"]
    {
        put(&bed.host, name, "job");
    }
    put(&bed.here, "a.py", "2");
    put(&bed.here, "same", "1");
    remove(&bed.here, "pkg");
    remove(&bed.here, "out");
    assert_eq!(bed.sync(), 1);
    assert_eq!(bed.on_host(), "a.py=2 out/model=job same=1");
    assert!(!bed.host.join("pkg").exists());

    fs::set_permissions(bed.here.join("same"), PermissionsExt::from_mode(0o700)).unwrap();
    remove(&bed.host, "a.py");
    assert_eq!(bed.sync(), 2);
    assert_eq!(bed.host.join("same").metadata().unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn what_was_changed_on_the_host_is_neither_replaced_nor_deleted() {
    let bed = Bed::new(&["log", "code.py"]);
    bed.sync();
    // An edit that keeps the size and the time.
    let modified = bed.host.join("log").metadata().unwrap().modified().unwrap();
    std::thread::sleep(Duration::from_millis(20));
    put(&bed.host, "log", "j");
    fs::File::open(bed.host.join("log")).unwrap().set_modified(modified).unwrap();
    assert!(bed.start().unwrap().outcome.notes[0].ends_with("stays as it is: log"));
    put(&bed.here, "log", "2");
    put(&bed.here, "new", "1");
    assert_eq!(bed.refusal(), "log");
    remove(&bed.here, "log");
    bed.sync();
    assert_eq!(bed.on_host(), "code.py=1 log=j new=1");

    put(&bed.host, "code.py", "patched");
    put(&bed.host, "model", "job");
    put(&bed.here, "model", "mine");
    assert_eq!(bed.refusal(), "code.py, model");
}

#[test]
fn a_file_that_rcx_found_equal_is_never_lost() {
    let bed = Bed::new(&["fetched", "edited", "gone.py"]);
    ["fetched", "edited", "gone.py"].iter().for_each(|name| put(&bed.host, name, "1"));
    assert_eq!(bed.sync(), 0);
    remove(&bed.here, "fetched");
    remove(&bed.here, "gone.py");
    put(&bed.here, "edited", "2");
    bed.sync();
    assert_eq!(bed.on_host(), "edited=2 fetched=1");
    assert_eq!(text(&bed.host.join(STATE).join("replaced")), "1/edited=1 1/gone.py=1");
}

#[test]
fn excluding_a_file_does_not_delete_it() {
    let bed = Bed::new(&["data/a", "x.log", "keep.log", "sub/y.tmp", ".git/HEAD"]);
    put(&bed.here, ".gitignore", "\u{feff}*.log\r\n");
    put(&bed.here, "sub/.gitignore", "*.tmp");
    put(&bed.here, ".rcxignore", "!keep.log\n.*ignore");
    bed.sync();
    assert_eq!(bed.on_host(), "data/a=1 keep.log=1");
    put(&bed.here, ".rcxignore", "!keep.log\n.*ignore\ndata/");
    bed.sync();
    assert_eq!(bed.on_host(), "data/a=1 keep.log=1");
    remove(&bed.here, "data");
    bed.sync();
    assert_eq!(bed.on_host(), "keep.log=1");
}

#[test]
fn a_folder_becomes_a_file_only_if_the_job_has_nothing_in_it() {
    let bed = Bed::new(&["x/inner", "y"]);
    bed.sync();
    ["x", "y"].iter().for_each(|name| remove(&bed.here, name));
    put(&bed.here, "x", "file");
    put(&bed.here, "y/inner", "2");
    put(&bed.host, "x/model", "job");
    assert_eq!(bed.refusal(), "x");
    remove(&bed.host, "x/model");
    bed.sync();
    assert_eq!(bed.on_host(), "x=file y/inner=2");
}

#[test]
fn nothing_is_written_or_deleted_through_a_link_or_outside_the_mirror() {
    let bed = Bed::new(&["data/a"]);
    bed.sync();
    let elsewhere = bed.folder.path().join("elsewhere");
    fs::rename(bed.host.join("data"), &elsewhere).unwrap();
    symlink(&elsewhere, bed.host.join("data")).unwrap();
    put(&bed.here, "data/a", "2");
    assert_eq!(bed.refusal(), "data");
    remove(&bed.here, "data");
    bed.sync();
    assert_eq!(text(&elsewhere), "a=1");

    let mut update = Mirror::open(bed.host.clone(), 0o700).unwrap().begin().unwrap().unwrap();
    let entry = Entry { path: "../x".into(), kind: Kind::Directory { mode: 0o700 } };
    let error = update.compare(vec![(0, vec![entry])], bed.terms, &|_, _| false).unwrap_err();
    assert_eq!(error.to_string(), "../x: it leads out of its folder");
    let mut inbox = Inbox::new(bed.folder.path());
    assert!(inbox.directory(&bed.here, "../x".as_ref(), 0o700, "host").is_err());
    symlink(&elsewhere, bed.here.join("link")).unwrap();
    let made = inbox.directory(&bed.here, "link/x".as_ref(), 0o700, "host").unwrap();
    assert_eq!(made, bed.here.join("link.host/x"));

    symlink("loop", bed.here.join("loop")).unwrap();
    let error = Listing::new(&bed.here, Rules::Project, &Default::default(), bed.folder.path())
        .err()
        .unwrap();
    assert!(error.to_string().ends_with("/loop: it is a link that loops"), "{error}");
}

#[test]
fn a_copy_that_fails_leaves_the_mirror_as_it_was() {
    let bed = Bed::new(&["a", "b"]);
    bed.sync();
    ["a", "b"].iter().for_each(|name| put(&bed.here, name, "2"));
    let listing = bed.list();
    drop(bed.send(&listing).unwrap());
    put(&bed.here, "b", "33");
    assert!(
        bed.start_with(&listing)
            .err()
            .unwrap()
            .ends_with("b: it changed while it was being copied")
    );
    assert_eq!(bed.on_host(), "a=1 b=1");
    assert!(!bed.host.join(STATE).join("drafts").exists());

    // A job writes between the plan and the commit, which stops after `a`.
    let (mut mirror, update, _) = bed.send(&bed.list()).unwrap();
    put(&bed.host, "b", "job");
    assert!(mirror.commit(update, Vec::new()).is_err());
    assert_eq!(bed.on_host(), "a=2 b=job");
    assert!(record::read(&bed.host).unwrap()[std::ffi::OsStr::new("a")].is_ours);
    put(&bed.here, "a", "4");
    remove(&bed.here, "b");
    bed.sync();
    assert_eq!(bed.on_host(), "a=4 b=job");
}

#[test]
fn a_kept_listing_sends_the_files_as_they_were() {
    let bed = Bed::new(&["edited", "deleted"]);
    put(&bed.here, "empty", "");
    put(&bed.here, "long", &"x".repeat(1 << 20));
    let (mut listing, before) = (bed.list(), contents(&bed.here));
    listing.keep(bed.folder.path()).unwrap();
    put(&bed.here, "edited", "2");
    put(&bed.here, "long", "2");
    remove(&bed.here, "deleted");
    bed.start_with(&listing).unwrap();
    assert!(contents(&bed.host) == before);
}

#[test]
fn a_running_job_keeps_its_files_and_what_both_jobs_write_ends_up_in_the_mirror() {
    let bed = Bed::new(&["a.py", "gone.py", "same"]);
    let first = bed.start().unwrap();
    put(&bed.host, "out/1", "first");
    put(&bed.host, "last", "first");
    put(&bed.here, "a.py", "2");
    remove(&bed.here, "gone.py");
    let second = bed.start().unwrap();
    let copy = second.directory().to_owned();
    assert_eq!(text(&copy), "a.py=2 last=first out/1=first same=1");
    for name in ["out/1", "out/2", "new/model", "draft", "same"] {
        put(&copy, name, "second");
    }
    fs::rename(copy.join("draft"), copy.join("last")).unwrap();
    drop(second);
    assert!(!copy.exists());
    let third = bed.start().unwrap();
    put(third.directory(), "new/model", "third");
    drop(third);
    let results = "last=first last.other-1=second new/model=third new/model.older-1=second \
                   out/1=first out/1.other-1=second out/2=second same=1 same.other-1=second";
    assert_eq!(bed.on_host(), format!("a.py=1 gone.py=1 {results}"));
    drop(first);
    assert_eq!(bed.start().unwrap().directory(), bed.host);
    assert_eq!(bed.on_host(), format!("a.py=2 {results}"));
}

#[test]
fn jobs_with_the_same_files_share_no_file_unless_it_is_read_only() {
    let mut bed = Bed::new(&["a.py", "data/set"]);
    let _first = bed.start().unwrap();
    let second = bed.start().unwrap();
    for name in ["a.py", "data/set", "log"] {
        put(second.directory(), name, "second");
    }
    assert_eq!(bed.on_host(), "a.py=1 data/set=1");
    bed.terms.is_read_only = true;
    assert_eq!(bed.start().unwrap().directory(), bed.host);
}

#[test]
fn a_copy_has_large_files_of_its_own_unless_the_running_job_wrote_them() {
    let bed = Bed::new(&["a.py"]);
    let _first = bed.start().unwrap();
    let large = |name: &str| fs::File::create(bed.host.join(name)).unwrap();
    ["data", "model"].iter().for_each(|name| large(name).set_len(257 << 20).unwrap());
    let data = fs::File::open(bed.host.join("data")).unwrap();
    data.set_modified(std::time::UNIX_EPOCH).unwrap();
    let second = bed.start().unwrap();
    assert_eq!(second.directory().join("data").metadata().unwrap().len(), 257 << 20);
    put(second.directory(), "data", "second");
    assert_eq!(data.metadata().unwrap().len(), 257 << 20);
    assert!(!second.directory().join("model").exists());
    assert!(second.outcome.notes[1].ends_with("has written: model"));

    large("data").set_len(1 << 43).unwrap();
    data.set_modified(std::time::UNIX_EPOCH).unwrap();
    let (mut mirror, update, _) = bed.send(&bed.list()).unwrap();
    let error = mirror.commit(update, Vec::new()).unwrap_err();
    assert!(error.to_string().contains("half of the free space"), "{error}");
}

#[test]
fn a_job_in_a_copy_restarts_from_its_own_checkpoints() {
    let mut bed = Bed::new(&["a.py", "log"]);
    let first = bed.start().unwrap();
    put(&bed.host, "out/last", "first");
    bed.terms = Terms { job: 1, may_restart: true, ..bed.terms };
    let second = bed.start().unwrap();
    ["log", "out/last", "own/last"].iter().for_each(|it| put(second.directory(), it, "second"));
    drop(second);
    let own = "a.py=1 log=second out/last=second own/last=second";
    assert_eq!(text(bed.start().unwrap().directory()), own);
    drop(first);
    let second = bed.start().unwrap();
    assert_eq!(text(second.directory()), own);
    assert_eq!(bed.on_host(), "a.py=1 log=1 out/last=first");
}

#[test]
fn a_job_in_the_mirror_restarts_from_its_own_checkpoints_after_another_has_ended() {
    let mut bed = Bed::new(&["a.py"]);
    let restarting = Terms { job: 1, may_restart: true, ..Terms::default() };
    bed.terms = restarting;
    let first = bed.start().unwrap();
    ["out/last", "state"].iter().for_each(|it| put(&bed.host, it, "first"));
    bed.terms = Terms::default();
    let second = bed.start().unwrap();
    put(second.directory(), "out/last", "second");
    drop((first, second));
    assert_eq!(bed.on_host(), "a.py=1 out/last=second out/last.older-1=first state=first");
    bed.terms = restarting;
    let again = bed.start().unwrap();
    assert_eq!(text(again.directory()), "a.py=1 out/last=first state=first");
    put(again.directory(), "state", "again");
    drop(again);
    let own = "a.py=1 out/last=first state=again state.older-1=first";
    assert_eq!(text(bed.start().unwrap().directory()), own);
}

#[test]
fn a_job_that_restarts_in_a_copy_tells_its_files_from_a_later_jobs() {
    let mut bed = Bed::new(&["a.py"]);
    let restarting = Terms { job: 1, may_restart: true, ..Terms::default() };
    bed.terms = restarting;
    bed.sync();
    bed.terms = Terms::default();
    let _other = bed.start().unwrap();
    bed.terms = restarting;
    let again = bed.start().unwrap();
    ["kept", "replaced"].iter().for_each(|it| put(again.directory(), it, "own"));
    drop(again);
    let future = SystemTime::now() + Duration::from_secs(9);
    for name in ["replaced", "new"] {
        fs::File::create(bed.host.join(name)).unwrap().set_modified(future).unwrap();
    }
    let saved = Saved::read(&bed.host, &side_copy::job_file(&bed.host, 1)).unwrap();
    let is_later = |name: &str| {
        let stamp = Stamp::of(&fs::metadata(bed.host.join(name)).unwrap());
        saved.later_files()(name.as_ref(), Stamp { modified: (i64::MAX, 0), ..stamp })
    };
    assert_eq!(["kept", "replaced", "new"].map(is_later), [false, true, true]);
}

#[test]
fn a_restart_rolls_no_checkpoint_back() {
    let mut bed = Bed::new(&["a.py", "ckpt", "config"]);
    let restarting = Terms { job: 1, may_restart: true, ..Terms::default() };
    let mut listing = bed.list();
    listing.keep(bed.folder.path()).unwrap();
    bed.terms = restarting;
    bed.start_with(&listing).unwrap();
    // The job saves, and the user fetches that and runs another job.
    [&bed.host, &bed.here].iter().for_each(|root| put(root, "ckpt", "22"));
    ["a.py", "config"].iter().for_each(|name| put(&bed.here, name, "22"));
    bed.terms = Terms::default();
    bed.sync();
    bed.terms = restarting;
    bed.start_with(&listing).unwrap();
    assert_eq!(bed.on_host(), "a.py=1 ckpt=22 config=1");
    put(&bed.host, "ckpt", "333");
    bed.start_with(&listing).unwrap();
    assert_eq!(bed.on_host(), "a.py=1 ckpt=333 config=1");

    // A spare's files are those of other jobs, and get no such protection.
    bed.host = bed.folder.path().join("spare");
    put(&bed.host, "config", "stale");
    assert_eq!(bed.start_with(&listing).err().unwrap(), "config");
}

#[test]
fn output_in_the_users_directory_is_no_conflict_with_a_hosts() {
    let mut bed = Bed::new(&["a.py", "old.log"]);
    put(&bed.host, "config", "stale");
    std::thread::sleep(Duration::from_millis(20));
    bed.terms.is_shared = true;
    bed.sync();
    for text in ["22", "333"] {
        for name in ["old.log", "new.log"] {
            put(&bed.here, name, &format!("here{text}"));
            put(&bed.host, name, text);
        }
        bed.sync();
        assert_eq!(bed.on_host(), format!("a.py=1 config=stale new.log={text} old.log={text}"));
    }
    put(&bed.here, "config", "mine");
    put(&bed.host, "a.py", "patched");
    assert_eq!(bed.refusal(), "a.py, config");
}

#[test]
fn a_mirror_is_as_private_as_its_project() {
    let set =
        |path: &Path, mode| fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    let bed = Bed::new(&[".env"]);
    set(&bed.here, 0o755);
    set(bed.folder.path(), 0o700);
    bed.sync();
    assert_eq!(mode(&bed.host), 0o700);
    set(&bed.host, 0o755);
    bed.sync();
    assert_eq!(mode(&bed.host), 0o700);
    // A directory that rcx did not make may serve others too.
    set(&bed.here, 0o755);
    Mirror::open(bed.here.clone(), 0o700).unwrap();
    assert_eq!(mode(&bed.here), 0o755);
}

#[test]
fn more_files_than_stay_open_are_flushed_and_arrive() {
    let bed = Bed::new(&[]);
    (0..70).for_each(|it| put(&bed.here, &it.to_string(), "1"));
    assert_eq!((bed.sync(), contents(&bed.host)), (70, contents(&bed.here)));
}

#[test]
fn a_job_that_ends_does_not_wait_for_ever_for_anothers_update() {
    let bed = Bed::new(&["a.py"]);
    let mut first = bed.start().unwrap();
    put(&bed.here, "a.py", "2");
    let mut second = bed.start().unwrap();
    put(second.directory(), "model", "second");
    let suspended = bed.send(&bed.list()).unwrap();
    first.mirror.leave().unwrap();
    assert!(second.mirror.leave().unwrap_err().to_string().contains("another job is changing it"));
    drop(suspended);
    bed.sync();
    assert_eq!(bed.on_host(), "a.py=2 model=second");
}

#[test]
fn random_edits_on_both_sides_lose_nothing_that_a_job_wrote() {
    const NAMES: [&str; 8] = ["a", "b.py", "d", "d/a", "d/e", "d/e/f.py", "g/a", "g/h"];
    let (mut started, mut refused, mut beside) = (0, 0, 0);
    for seed in 0..60 {
        let (bed, mut random) = (Bed::new(&[]), fastrand::Rng::with_seed(seed));
        let (mut jobs, mut written) = (Vec::<Job>::new(), Vec::<String>::new());
        for step in 0..60 {
            // Writes come faster than the clock of file times ticks, so each gets a size of its own.
            let tail = ".".repeat(2 * step);
            let name = NAMES[random.usize(..NAMES.len())];
            let job = (!jobs.is_empty()).then(|| random.usize(..jobs.len()));
            let directory = job.map_or(bed.host.clone(), |it| jobs[it].directory().into());
            let old = fs::read_to_string(directory.join(name)).ok();
            match random.u8(..12) {
                0..3 => _ = try_put(&bed.here, name, &format!("user{tail}")),
                3 => remove(&bed.here, name),
                // The user fetches a file.
                4 => _ = old.is_some_and(|text| try_put(&bed.here, name, &text)),
                5 if try_put(&directory, name, &format!("job{tail}")) => {
                    written.retain(|it| Some(it) != old.as_ref());
                    written.push(format!("job{tail}"));
                }
                6..9 => drop(job.map(|it| jobs.remove(it))),
                9.. => {
                    let before: Vec<_> = jobs.iter().map(|it| contents(it.directory())).collect();
                    let result = bed.start();
                    let after: Vec<_> = jobs.iter().map(|it| contents(it.directory())).collect();
                    // Only a job in the mirror itself keeps all the files that it sees there.
                    if jobs.iter().any(|it| it.directory() == bed.host) {
                        assert_eq!(before, after, "seed {seed}, step {step}");
                    }
                    let Ok(job) = result else {
                        refused += 1;
                        continue;
                    };
                    let (mine, seen) = (contents(&bed.here), contents(job.directory()));
                    let notes = job.outcome.notes.concat();
                    for (name, text) in &mine {
                        let is_right =
                            seen.get(name) == Some(text) || notes.contains("stays as it is");
                        assert!(is_right, "seed {seed}, step {step}: {name}");
                    }
                    for (name, text) in seen.iter().filter(|(name, _)| !name.contains(".older-")) {
                        let is_stale = text.starts_with("user") && mine.get(name) != Some(text);
                        assert!(!is_stale, "seed {seed}, step {step}: {name}");
                    }
                    (started, beside) =
                        (started + 1, beside + i32::from(job.directory() != bed.host));
                    jobs.push(job);
                }
                _ => {}
            }
        }
        jobs.clear();
        assert!(
            fs::read_dir(bed.host.with_file_name("")).into_iter().flatten().count() <= 1,
            "seed {seed}"
        );
        let mut kept = Vec::from_iter(contents(&bed.host).into_values());
        kept.extend(contents(&bed.host.join(STATE).join("replaced")).into_values());
        written.iter().for_each(|text| assert!(kept.contains(text), "seed {seed}: {text} is lost"));
    }
    assert!(started > 200 && refused > 20 && beside > 20, "{started} {refused} {beside}");
}
