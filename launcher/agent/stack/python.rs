//! Reads a CPython process's frames with py-spy, without stopping it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use proc_maps::MapRange;
use py_spy::binary_parser::BinaryInfo;
use py_spy::config::LockingStrategy;
use py_spy::python_process_info::{PythonProcessInfo, PythonProcessLayout};
use py_spy::{Config, PythonSpy, StackTrace};

use super::binary::Binaries;
use crate::protocol::Frame;

const MOST_FRAMES: usize = 200;
/// A thread may change its frames while they are read, which makes the read fail.
const TRIES: usize = 3;
/// The interpreter's variable from which all its state is reached.
const RUNTIME: &str = "_PyRuntime";
/// Only a free-threaded interpreter exports this. Its objects have a layout that py-spy does not know.
const FREE_THREADED: &str = "_Py_DecRefShared";

pub struct Thread {
    /// From the innermost outward.
    pub frames: Vec<Frame>,
    /// The values of the program's local variables. They may be secrets, so they are only hashed.
    pub variables: Vec<String>,
}

/// py-spy parses the interpreter's binary for each process, which for a thousand ranks would take
/// most of the time. So one reader is kept for each binary, and pointed at one process after another.
#[derive(Default)]
pub struct Interpreters(HashMap<PathBuf, PythonSpy>);

/// The binary that holds the process's interpreter, if it has one.
pub fn interpreter(maps: &[MapRange]) -> Option<&Path> {
    let named = |start: &str| {
        let mut code = maps.iter().filter(|it| it.is_exec()).filter_map(MapRange::filename);
        code.find(|path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            // This one only forwards to the library that has the version in its name.
            name.starts_with(start) && name != "libpython3.so"
        })
    };
    named("libpython").or_else(|| named("python"))
}

impl Interpreters {
    /// The process's threads, the main one first. `None` if it is not Python.
    pub fn threads(
        &mut self,
        pid: Pid,
        maps: &[MapRange],
        binaries: &mut Binaries,
    ) -> Option<Result<Vec<Thread>, String>> {
        let binary = interpreter(maps)?;
        if binaries.address_of(pid, maps, binary, FREE_THREADED).is_some() {
            return Some(Err("the interpreter is a free-threaded build".into()));
        }
        let runtime = binaries.address_of(pid, maps, binary, RUNTIME);
        let mut traces = self.traces(pid, maps, binary, runtime);
        for _ in 1..TRIES {
            traces = traces.or_else(|_| self.traces(pid, maps, binary, runtime));
        }
        // CPython lists the newest thread first.
        Some(traces.map(|all| all.into_iter().rev().map(thread).collect()))
    }

    fn traces(
        &mut self,
        pid: Pid,
        maps: &[MapRange],
        binary: &Path,
        runtime: Option<u64>,
    ) -> Result<Vec<StackTrace>, String> {
        let config = Config {
            blocking: LockingStrategy::NonBlocking,
            dump_locals: 1,
            full_filenames: true,
            collect_thread_names: false,
            ..Config::default()
        };
        if let Some((spy, runtime)) = self.0.get_mut(binary).zip(runtime) {
            point_at(spy, pid, maps, runtime)?;
        } else {
            let spy = PythonSpy::new(pid.as_raw(), &config).map_err(|it| it.to_string())?;
            self.0.insert(binary.into(), spy);
        }
        let spy = self.0.get_mut(binary).expect("it was found or inserted above");
        spy.get_stack_traces().map_err(|it| it.to_string())
    }
}

/// Makes a reader serve another process of the same interpreter, which has [`RUNTIME`] at `runtime`.
fn point_at(spy: &mut PythonSpy, pid: Pid, maps: &[MapRange], runtime: u64) -> Result<(), String> {
    let info = PythonProcessInfo {
        python_binary: Some(BinaryInfo {
            symbols: [(RUNTIME.into(), runtime)].into(),
            // py-spy scans this if a read is torn. It must be unreadable and not empty: an empty
            // one makes py-spy build a misaligned slice.
            bss_addr: 0,
            bss_size: 8,
            pyruntime_addr: 0,
            pyruntime_size: 0,
            addr: 0,
            size: 0,
        }),
        libpython_binary: None,
        maps: Box::new(maps.to_vec()),
        python_filename: PathBuf::new(),
        dockerized: false,
    };
    (spy.pid, spy.process.pid) = (pid.as_raw(), pid.as_raw());
    spy.addresses = PythonProcessLayout::new(&info, &spy.process, &spy.version, &spy.config)
        .map_err(|it| it.to_string())?;
    Ok(())
}

fn thread(trace: StackTrace) -> Thread {
    // A forked worker also has the frames that its parent had at the fork.
    let is_own = |it: &py_spy::Frame| {
        !(it.name.ends_with("_bootstrap") && it.filename.ends_with("multiprocessing/process.py"))
    };
    let mut thread = Thread { frames: Vec::new(), variables: Vec::new() };
    for frame in trace.frames.into_iter().take_while(is_own).take(MOST_FRAMES) {
        let in_program = !is_installed(&frame.filename);
        let locals = frame.locals.into_iter().flatten().filter(|_| in_program);
        thread.variables.extend(locals.filter_map(|it| it.repr));
        thread.frames.push(Frame {
            file: frame.filename,
            line: u32::try_from(frame.line).ok().filter(|&line| line > 0),
            function: frame.name,
            in_program,
        });
    }
    thread
}

/// Whether the file belongs to Python, to an installed package or to rcx.
fn is_installed(file: &str) -> bool {
    let places = ["/site-packages/", "/dist-packages/", "/lib/python3", "/lib64/python3"];
    let of_rcx = ["/python/_rcx/", "/python/pdb.py"];
    file.starts_with("<frozen ") || places.iter().chain(&of_rcx).any(|place| file.contains(place))
}
