//! The flags of mpirun, mpiexec and torchrun, and the rcx flags that `arguments` replaces them
//! with.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use crate::base::error::{Error, Result};
use crate::base::log;

/// One of rcx's own flags, by its long name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flag {
    pub name: String,
    pub value: Option<OsString>,
}

#[derive(Clone, Copy)]
pub enum Alias {
    /// Another name for this flag.
    Same(&'static str),
    /// A switch that stands for this flag and value.
    Fixed(&'static str, &'static str),
    /// Its value is turned into flags.
    Convert(fn(&OsStr) -> Result<Vec<Flag>>),
    /// `KEY VALUE`, which sets that variable.
    Variable,
    /// `KEY VALUE`, one of Open MPI's parameters.
    Mca,
    /// It asks for what rcx does anyway.
    Redundant,
    /// A flag with this many values that changes neither what runs nor where. It is ignored, with a
    /// message that gives this reason.
    Ignored(usize, &'static str),
    /// A flag that cannot be ignored without changing the job. The text is the remedy.
    Refused(&'static str),
}

const RENDEZVOUS: &str = "rcx arranges the rendezvous itself";

/// `name` has no leading dashes, and dashes for underscores.
pub fn find(name: &str) -> Option<Alias> {
    use Alias::*;
    Some(match name {
        "np" | "c" => Same("ranks"),
        "N" | "ppn" | "npernode" => Same("per-host"),
        "host" => Same("hosts"),
        "wd" => Same("wdir"),
        "tag-output" | "prepend-rank" | "l" => Same("tag"),
        "output-filename" => Same("log-dir"),
        "max-restarts" => Same("restarts"),
        "pernode" => Fixed("per-host", "1"),
        "bynode" => Fixed("map-by", "node"),
        "byslot" => Fixed("map-by", "slot"),
        "hostfile" | "machinefile" | "f" => Convert(host_file),
        "nproc-per-node" => Convert(processes_per_node),
        "map-by" => Convert(map_by),
        "bind-to" => Convert(bind_to),
        "genvlist" | "envlist" => Convert(variable_list),
        "master-port" => Convert(|port| Ok(vec![variable("MASTER_PORT", port)])),
        "node-rank" => Convert(node_rank),
        "genv" => Variable,
        "mca" | "gmca" => Mca,
        "prefix" => Convert(|root| Ok(vec![flag("mpi-prefix", root)])),
        "launcher" | "bootstrap" => Convert(launcher),
        "oversubscribe" | "allow-run-as-root" | "standalone" | "no-python" | "genvall"
        | "envall" => Redundant,
        "master-addr" | "rdzv-endpoint" | "rdzv-backend" | "rdzv-id" | "rdzv-conf" => {
            Ignored(1, RENDEZVOUS)
        }
        "report-bindings" | "display-map" => Ignored(0, "--dry-run shows the placement"),
        "tee" | "redirects" => Ignored(1, "--log-dir keeps each rank's output"),
        "outfile-pattern" | "errfile-pattern" => Refused("Use --log-dir."),
        "monitor-interval" | "start-method" => Ignored(1, "rcx watches its ranks itself"),
        "rankfile" | "rf" | "rankmap" | "rank-by" => {
            Refused("Use counts in --hosts, with --map-by and --bind.")
        }
        "cpu-set" | "cpu-list" | "numa-binding" => Refused("Use --bind."),
        "app" | "configfile" => Refused("Write the programs as `-n 1 ./a : -n 4 ./b`."),
        _ => return None,
    })
}

pub fn refusal(flag: &str, advice: &str) -> Error {
    Error::usage(format!("{flag} has no meaning in rcx. {advice}"))
}

pub fn flag(name: &str, value: impl Into<OsString>) -> Flag {
    Flag { name: name.into(), value: Some(value.into()) }
}

pub fn variable(key: impl Into<OsString>, value: &OsStr) -> Flag {
    let mut setting: OsString = key.into();
    setting.extend(["=".as_ref(), value]);
    flag("env", setting)
}

pub fn host_file(path: &OsStr) -> Result<Vec<Flag>> {
    // The slash keeps a missing file from being read as a host's name.
    Ok(vec![flag("hosts", Path::new(".").join(path))])
}

fn processes_per_node(count: &OsStr) -> Result<Vec<Flag>> {
    Ok(match count.to_str() {
        Some("auto" | "gpu") => Vec::new(),
        Some("cpu") => vec![flag("gpus", "none")],
        _ => vec![flag("per-host", count)],
    })
}

pub fn map_by(policy: &OsStr) -> Result<Vec<Flag>> {
    let text = policy.to_string_lossy().to_lowercase();
    let parts: Vec<&str> = text.split(':').filter(|&part| part != "oversubscribe").collect();
    match parts[..] {
        [] => Ok(Vec::new()),
        ["slot" | "core"] => Ok(vec![flag("map-by", "slot")]),
        ["node"] => Ok(vec![flag("map-by", "node")]),
        ["ppr", count, "node"] => Ok(vec![flag("per-host", count)]),
        _ => Err(refusal(
            &format!("--map-by {text}"),
            "Use slot, node or ppr:K:node; --bind chooses the cores.",
        )),
    }
}

pub fn bind_to(unit: &OsStr) -> Result<Vec<Flag>> {
    let text = unit.to_string_lossy().to_lowercase();
    match text.strip_suffix(":overload-allowed").unwrap_or(&text) {
        unit @ ("none" | "core" | "numa") => Ok(vec![flag("bind", unit)]),
        "socket" | "package" => {
            log::say(format_args!("--bind-to {text} is taken as --bind numa"));
            Ok(vec![flag("bind", "numa")])
        }
        _ => Err(refusal(&format!("--bind-to {text}"), "Use core, numa or none.")),
    }
}

fn variable_list(names: &OsStr) -> Result<Vec<Flag>> {
    Ok(names.to_string_lossy().split(',').map(|name| flag("env", name)).collect())
}

pub fn launcher(name: &OsStr) -> Result<Vec<Flag>> {
    match name.to_str() {
        // No arguments, but they make rcx use the command even inside an allocation.
        Some("ssh") => Ok(vec![flag("mpi-rsh-args", "")]),
        Some("rsh") => Ok(vec![flag("mpi-rsh-agent", "rsh")]),
        // rcx uses these inside their allocations, and nobody can elsewhere.
        Some("slurm" | "pbs" | "tm" | "lsf" | "sge") => Ok(Vec::new()),
        _ => Err(refusal(&format!("the launcher {}", name.display()), "Use --hosts and --rsh.")),
    }
}

fn node_rank(index: &OsStr) -> Result<Vec<Flag>> {
    if index == "0" {
        return Ok(Vec::new());
    }
    Err(refusal("--node-rank", "Run rcx once, on one machine, and name all hosts with --hosts."))
}
