//! What docs/security.md promises about other users of a host, and about secrets.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{fs, thread};

use crate::support::{Run, Running, program, rcx, scratch};

const OTHER_USER: u32 = 4242;
const TOKEN: &str = "a-token-from-the-users-environment";

/// Unlike the C library's function, the system call changes only the calling thread.
fn as_other_user<T: Send>(action: impl FnOnce() -> T + Send) -> T {
    let change_and_act = || {
        // SAFETY: it takes three integers.
        let status =
            unsafe { libc::syscall(libc::SYS_setresuid, OTHER_USER, OTHER_USER, OTHER_USER) };
        assert_eq!(status, 0, "the tests need root");
        action()
    };
    thread::scope(|scope| scope.spawn(change_and_act).join().unwrap())
}

/// All that a socket in the abstract namespace answers.
fn ask(name: &str, request: &[u8]) -> Vec<u8> {
    let address = SocketAddr::from_abstract_name(name).unwrap();
    let (mut socket, mut answer) = (UnixStream::connect_addr(&address).unwrap(), Vec::new());
    // A stranger may be dropped before it has spoken.
    let _ = socket.write_all(request).and_then(|()| socket.read_to_end(&mut answer));
    answer
}

/// Asks as rank 0 does, in whichever version of the exchange.
fn ask_for_the_id(agent: &str) -> Option<Vec<u8>> {
    let hello = |version: u8| [&b"rcxrank"[..], &[version], &[0; 4]].concat();
    (b'0'..=b'z').map(|version| ask(agent, &hello(version))).find(|answer| !answer.is_empty())
}

/// Rank 0 waits for a line before it joins. Returns the name of the agent's socket too.
fn start_job(name: &str, folder: &Path) -> (Running, String) {
    let script =
        "[ $RCX_RANK = 1 ] || { echo \"$RCX_AGENT waits\"; read -r line; }; exec \"$0\" rcx";
    let job = rcx()
        .current_dir(folder)
        .envs([("RCX_DEBUG", "info"), ("TOKEN", TOKEN)])
        .env("RCX_CACHE_DIR", folder)
        .args(["run", "-n2", "--name", name, "-xTOKEN", "--log-dir=logs", "--trace=trace.json"])
        .args(["sh", "-c", script])
        .arg(program("world"))
        .start_with(Stdio::piped());
    job.wait_for(" waits\n", 1);
    let agent = job.stdout().split(' ').next().unwrap().to_owned();
    (job, agent)
}

fn let_finish(mut job: Running) -> String {
    job.child.stdin.take().unwrap().write_all(b"\n").unwrap();
    let finished = job.finish().success();
    assert!(finished.stdout.contains("rank 1 of 2: 1"));
    finished.stdout + &finished.stderr
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let real = paths.filter(|it| !it.is_symlink());
    real.flat_map(|it| if it.is_dir() { files_under(&it) } else { vec![it] }).collect()
}

fn of_every_process(file: &str) -> Vec<u8> {
    let processes = fs::read_dir("/proc").unwrap().flatten();
    processes.flat_map(|it| fs::read(it.path().join(file)).unwrap_or_default()).collect()
}

fn holds(bytes: &[u8], part: &[u8]) -> bool {
    memchr::memmem::find(bytes, part).is_some()
}

#[test]
fn another_user_cannot_get_the_id_or_see_or_stop_the_job() {
    let (folder, name) = (scratch(), format!("guarded-{}", std::process::id()));
    let (job, agent) = start_job(&name, folder.path());
    let head = format!("rcx-job-0-{name}");
    as_other_user(|| {
        assert_eq!(ask_for_the_id(&agent), None);
        for request in [b"?", b"s", b"k"] {
            assert_eq!(ask(&head, request), b"");
        }
    });
    assert!(ask_for_the_id(&agent).is_some() && holds(&ask(&head, b"?"), name.as_bytes()));
    let_finish(job);
}

#[test]
fn secrets_reach_no_command_line_log_report_or_file() {
    let (folder, name) = (scratch(), format!("discreet-{}", std::process::id()));
    let (job, agent) = start_job(&name, folder.path());
    let answer = ask_for_the_id(&agent).unwrap();
    // The ID's first four bytes only mark it as rcx's.
    let secret = &answer[answer.len() - 128..][4..20];
    let hex: String = secret.iter().map(|byte| format!("{byte:02x}")).collect();
    let listed = format!("{secret:?}").replace(['[', ']'], "");
    let forms = [secret.into(), hex.into_bytes(), listed.replace(' ', "").into(), listed.into()];

    let environments = of_every_process("environ");
    assert!(holds(&environments, agent.as_bytes()));
    assert!(!forms.iter().any(|it: &Vec<u8>| holds(&environments, it)));

    let status = rcx().args(["status", "--json", &name]).finish().success().stdout;
    let mut places = vec![of_every_process("cmdline"), status.into(), let_finish(job).into()];
    let files = files_under(folder.path());
    assert!(files.contains(&folder.path().join("logs/report.json")));
    places.extend(files.iter().map(|it| fs::read(it).unwrap()));
    for (index, place) in places.iter().enumerate() {
        assert!(!forms.iter().any(|it| holds(place, it)), "place {index} has the job's secret");
        assert!(!holds(place, TOKEN.as_bytes()), "place {index} has the user's token");
    }
}

#[test]
fn another_user_cannot_plant_a_file_in_the_cache() {
    let shared = scratch();
    let shared = shared.path();
    fs::set_permissions(shared, PermissionsExt::from_mode(0o1777)).unwrap();
    // Prints where the rank's agent and its library are.
    let used = |cache: &str, flags: &[&str]| {
        let mut run = rcx();
        run.env("RCX_CACHE_DIR", shared.join(cache)).env("XDG_CACHE_HOME", shared.join("safe"));
        let script = "echo ${LD_LIBRARY_PATH%%:*}; readlink /proc/$PPID/exe";
        run.args(["run", "-n1"]).args(flags).args(["sh", "-c", script]).finish().success().stdout
    };
    for folder in ["owns-cache/rcx", "owns-parent/rcx", "links", "private"] {
        fs::create_dir_all(shared.join(folder)).unwrap();
        fs::set_permissions(shared.join(folder), PermissionsExt::from_mode(0o700)).unwrap();
    }
    for folder in ["owns-cache/rcx", "owns-parent"] {
        chown(shared.join(folder), Some(OTHER_USER), None).unwrap();
    }
    symlink(shared.join("private"), shared.join("links/rcx")).unwrap();

    let safe = shared.join("safe/rcx");
    for cache in ["owns-cache", "owns-parent", "links"] {
        let paths = used(cache, &["--hosts=elsewhere", "--rsh", "sh -c 'exec sh'"]);
        assert_eq!(paths.matches(safe.to_str().unwrap()).count(), 2, "{cache}: {paths}");
    }
    let files = files_under(&safe);
    as_other_user(|| {
        assert!(fs::write(shared.join("mine"), "").is_ok());
        assert!(fs::write(safe.join("planted"), "").is_err());
        assert!(files.iter().all(|it| fs::read(it).is_err() && fs::write(it, "").is_err()));
    });
}
