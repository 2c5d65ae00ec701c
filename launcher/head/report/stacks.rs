//! Renders the ranks' stacks: a headline at the user's own code, and then each group's frames.

use std::path::Path;

use super::names::{agree, placed, ranks};
use crate::base::format::plain;
use crate::protocol::{Frame, Worker};
use crate::registry::{StackOverview, WorkerOverview};
use crate::supervise::{JobState, StackGroup};

/// The limits that make a summary fit a screen.
const GROUPS_WITH_FRAMES: usize = 2;
const GROUPS_IN_A_LINE: usize = 3;
const MOST_FRAMES: usize = 5;
const MOST_WORKERS: usize = 2;

/// For warnings and reports. The groups of `culprits` come first.
pub fn summary(job: &JobState, culprits: &[u32]) -> Vec<String> {
    let mut groups = job.stack_groups();
    groups.sort_by_key(|group| !group.ranks.iter().any(|it| culprits.binary_search(it).is_ok()));
    let mut lines = Vec::from_iter(headline(job, &groups));
    // The oddest group and the largest show the difference best.
    if let Some(largest) = largest(&groups) {
        groups[1..=largest].rotate_right(1);
    }
    for group in groups.iter().take(GROUPS_WITH_FRAMES).filter(|it| !it.stack.frames.is_empty()) {
        lines.push(format!("  {}:", placed(job, &group.ranks)));
        lines.extend(group.stack.problem.iter().map(|why| format!("    ({})", plain(why))));
        lines.extend(group.stack.native.first().map(|it| format!("    {}", frame(it))));
        lines.extend(abridged(&group.stack.frames).into_iter().map(|it| format!("    {it}")));
        let is_own = |(worker, _): &&(&Worker, Vec<u32>)| Frame::own(&worker.frames).is_some();
        for (worker, owners) in group.workers.iter().filter(is_own).take(MOST_WORKERS) {
            lines.push(format!("    {} is {}", owned(worker, owners), place(&worker.frames, None)));
        }
    }
    let mut rest = groups.iter().skip(GROUPS_WITH_FRAMES);
    let line = |it: &StackGroup<'_>| format!("  {}", clause(&placed(job, &it.ranks), it));
    lines.extend(rest.by_ref().take(GROUPS_IN_A_LINE).map(line));
    if let others @ 1.. = rest.map(|it| it.ranks.len()).sum::<usize>() {
        lines.push(format!("  {others} more are elsewhere"));
    }
    lines
}

/// For `rcx status --stacks`: every group, with every frame.
pub fn in_full(job: &JobState) -> String {
    let groups = job.stack_groups();
    let mut lines = Vec::from_iter(headline(job, &groups));
    for StackGroup { ranks, stack, workers } in &groups {
        lines.push(format!("\n{}:", placed(job, ranks)));
        lines.extend(stack.problem.iter().map(|why| format!("  ({})", plain(why))));
        lines.extend(stack.native.iter().chain(&stack.frames).map(|it| format!("  {}", frame(it))));
        for (worker, owners) in workers {
            lines.push(format!("  {}:", owned(worker, owners)));
            lines.extend(worker.frames.iter().map(|it| format!("    {}", frame(it))));
        }
    }
    lines.into_iter().map(|line| line + "\n").collect()
}

/// For report.json and `rcx status --json`.
pub fn records(job: &JobState) -> Vec<StackOverview> {
    let worker = |(worker, ranks): (&Worker, Vec<u32>)| WorkerOverview {
        ranks,
        is_thread: worker.is_thread,
        frames: worker.frames.clone(),
    };
    let record = |StackGroup { ranks, stack, workers }: StackGroup<'_>| StackOverview {
        ranks,
        frames: stack.frames.clone(),
        native_frames: stack.native.clone(),
        waits_in: stack.waits_in.clone(),
        workers: workers.into_iter().map(worker).collect(),
        error: stack.problem.clone(),
    };
    job.stack_groups().into_iter().map(record).collect()
}

/// The index of the largest group after the first.
fn largest(groups: &[StackGroup<'_>]) -> Option<usize> {
    (1..groups.len()).max_by_key(|&index| groups[index].ranks.len())
}

fn headline(job: &JobState, groups: &[StackGroup<'_>]) -> Option<String> {
    let odd = groups.first()?;
    let Some(usual) = largest(groups).map(|index| &groups[index]) else {
        let subject = match odd.ranks.len() {
            count @ 2.. if count == job.size() as usize => format!("all {count} ranks"),
            _ => placed(job, &odd.ranks),
        };
        return Some(clause(&subject, odd));
    };
    let others = match (usual.ranks.len(), groups.len()) {
        (1, _) => placed(job, &usual.ranks),
        (count, 2) => format!("the other {count}"),
        (count, _) => format!("{count} others"),
    };
    Some(format!("{}; {}", clause(&placed(job, &odd.ranks), odd), clause(&others, usual)))
}

/// `subject is at data.py:88 in next_batch`, or `subject wait at train.py:41 in all_reduce`.
fn clause(subject: &str, group: &StackGroup<'_>) -> String {
    let (stack, ranks) = (group.stack, &group.ranks);
    if let Some(why) = stack.problem.as_ref().filter(|_| stack.frames.is_empty()) {
        let noun = agree(ranks, "stack", "stacks");
        return format!("the {noun} of {subject} cannot be read: {}", plain(why));
    }
    let verb = match (stack.is_stopped, group.is_waiting()) {
        (true, _) => agree(ranks, "is stopped", "are stopped"),
        (_, true) => agree(ranks, "waits", "wait"),
        _ => agree(ranks, "is", "are"),
    };
    // A rank that waits inside a library may be waiting for its data loader's worker.
    let is_in_library =
        !group.is_waiting() && !stack.frames.first().is_some_and(|it| it.in_program);
    let worker =
        group.workers.iter().find(|(it, _)| !it.is_thread && Frame::own(&it.frames).is_some());
    let worker = worker.filter(|_| is_in_library).map_or(String::new(), |(worker, _)| {
        format!(", with a child process {}", place(&worker.frames, None))
    });
    format!("{subject} {verb} {}{worker}", place(&stack.frames, stack.waits_in.as_deref()))
}

/// The innermost place in the user's own code, with the library's call that it has made.
fn place(frames: &[Frame], call: Option<&str>) -> String {
    let Some(own) = Frame::own(frames).or(frames.first()) else { return "nowhere".into() };
    let (file, function) = (base_name(&own.file), &own.function);
    plain(&match (own.line, call) {
        (Some(line), _) => format!("at {file}:{line} in {}", call.unwrap_or(function)),
        (None, Some(call)) if own.in_program => format!("in {call}, called from {function}"),
        (None, _) => format!("in {function} ({file})"),
    })
}

fn owned(worker: &Worker, owners: &[u32]) -> String {
    let kind = if worker.is_thread { "another thread" } else { "a child process" };
    format!("{kind} of {}", ranks(owners))
}

/// The innermost frame and the program's own, with `...` for what lies between them.
fn abridged(frames: &[Frame]) -> Vec<String> {
    let is_wanted = |&index: &usize| {
        index == 0
            || frames[index].in_program
            || frames.len() <= MOST_FRAMES
            || Frame::own(frames).is_none()
    };
    let shown: Vec<usize> = (0..frames.len()).filter(is_wanted).take(MOST_FRAMES).collect();
    let line = |&index: &usize| {
        let skips = index + 1 < frames.len() && !shown.contains(&(index + 1));
        frame(&frames[index]) + if skips { " ..." } else { "" }
    };
    shown.iter().map(line).collect()
}

fn frame(Frame { file, line, function, in_program }: &Frame) -> String {
    let package = file.rsplit_once("-packages/").filter(|_| !in_program);
    let file = package.map_or(base_name(file), |it| it.1);
    plain(&format!("{function} ({file}{})", line.map_or(String::new(), |it| format!(":{it}"))))
}

fn base_name(file: &str) -> &str {
    Path::new(file).file_name().and_then(|name| name.to_str()).unwrap_or(file)
}
