//! A Python debugger in any rank, on rcx's terminal or through `rcx attach`.

use std::io::Write;
use std::process::Stdio;

use super::detached::{Detached, type_into};
use super::terminal::on_terminal;
use super::*;
use crate::support::{REPOSITORY, Run, scratch};

/// Stops in the ranks that its arguments name.
const SCRIPT: &str = "\
import os, sys
secret = 100 + int(os.environ['RANK'])
if os.environ['RANK'] in sys.argv:
    breakpoint()
    secret += 0
print('done', secret)
";

fn script(text: &str) -> (tempfile::TempDir, String) {
    let folder = scratch();
    let path = folder.path().join("train.py");
    fs::write(&path, text).unwrap();
    (folder, path.to_str().unwrap().into())
}

#[test]
fn ranks_at_breakpoints_take_turns_on_the_terminal_also_behind_a_pipe() {
    let (_folder, path) = script(SCRIPT);
    let mut job = on_terminal(&format!("$R run -n 3 --show-ranks 0 {path} 0 2 | cat"));
    for turn in 1..=2 {
        job.wait_for("gets what you type", turn);
        job.wait_for("(Pdb) ", 2 * turn - 1);
        type_into(&mut job, "p f'is {secret}'\n");
        job.wait_for("(Pdb) ", 2 * turn);
        type_into(&mut job, "continue\n");
    }
    let screen = job.finish().success().stdout;
    assert!(["'is 100'", "'is 102'", "done 100"].iter().all(|it| screen.contains(it)), "{screen}");
}

#[test]
fn a_detached_rank_waits_at_its_breakpoint_for_one_client_and_then_another() {
    let (_folder, path) = script(SCRIPT);
    let job = Detached::start("-n 3", &[&path, "2"]);
    job.ask("logs -f").start().wait_for(&format!("rcx attach {} --rank 2", job.name), 1);
    let status = job.ask("status").finish().success().stdout;
    let stopped: Vec<_> = status.lines().filter(|it| it.contains("at a breakpoint")).collect();
    assert!(stopped.len() == 1 && stopped[0].starts_with("2 "), "{status}");
    let mut first = job.ask("attach").start_with(Stdio::piped());
    type_into(&mut first, "secret = 7\n");
    first.wait_for("(Pdb) ", 2);
    drop(first);

    let mut second = job.ask("attach --rank 2").start_with(Stdio::piped());
    second.wait_for("train.py(", 1);
    type_into(&mut second, "next\ncontinue\n");
    second.child.stdin.take();
    assert!(second.finish().success().stdout.contains("done 7"));
}

#[test]
fn a_breakpoint_that_nobody_answers_ends_the_job_at_the_stall_timeout() {
    let (_folder, path) = script(SCRIPT);
    let job = run(&format!("-n 2 --stall-timeout 1s {path} 1")).finish();
    assert_ne!(job.says("rank 1 waits at a breakpoint").says("BdbQuit").code, 0);
}

#[test]
fn pdb_still_reads_a_pipe_and_runs_as_a_module() {
    let (_folder, path) = script(SCRIPT);
    for command in [format!("{path} 0"), format!("python3 -m pdb {path}")] {
        let mut job = run(&format!("-n 1 {command}")).start_with(Stdio::piped());
        job.child.stdin.take().unwrap().write_all(b"p 6 * 7\ncontinue\n").unwrap();
        let printed = job.finish().success().stdout;
        assert!(printed.contains("(Pdb) 42\n") && printed.contains("done 100"), "{printed}");
    }
}

#[test]
fn a_debugger_that_has_its_commands_waits_for_nobody() {
    let (folder, path) = script(SCRIPT);
    fs::write(folder.path().join("commands"), "continue\n").unwrap();
    for line in [
        format!("python3 {path} 0 1 <commands"),
        format!("python3 -m pdb -c 'until 6' -c 'p \"done\"' -c quit {path}"),
    ] {
        let job = shell("-n 2", &line).current_dir(&folder).finish().success();
        assert!(job.stdout.matches("done").count() >= 2 && !job.stderr.contains("rcx attach"));
    }
}

#[test]
fn pytorchs_distributed_breakpoint_works_on_another_host() {
    let cluster = crate::support::Cluster::up(2);
    let (_folder, path) = script(
        "import os, torch, torch.distributed as dist
dist.init_process_group('gloo')
value = torch.ones(1)
dist.breakpoint(rank=1)
dist.all_reduce(value)
# In one write, since a debugged rank's unfinished line is shown at once.
print(f'sum {value.item()}', flush=True)
# Gloo's worker thread can deadlock with the interpreter's shutdown, even after destroy_process_group.
os._exit(0)
",
    );
    let name = Detached::new();
    let peers =
        Command::new(Path::new(REPOSITORY).join("benches/install-peers")).arg("torch").finish();
    let python = Path::new(peers.success().stdout.trim()).join("torch/bin/python");
    let mut command = cluster.rcx();
    command.args(["run", "--hosts", "host1:1,host2:1", "--name", &name.name]).arg(python);
    let job = command.arg(cluster.share(Path::new(&path))).start();
    job.wait_for("rank 1 waits at a breakpoint", 1);
    let mut client = cluster.rcx().args(["attach", &name.name]).start_with(Stdio::piped());
    type_into(&mut client, "up\nvalue += 40\ncontinue\n");
    client.finish().success();
    let printed = job.finish().success().stdout;
    assert_eq!(printed.matches("sum 42.0").count(), 2, "{printed}");
}
