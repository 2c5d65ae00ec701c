//! Makes an agent that came through SSH part of the head's PBS job, so that its ranks get the job's
//! GPUs and cores, and PBS limits and accounts for them.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs};

use super::rank_env::RankEnv;
use crate::base::error::{Error, Result};
use crate::base::format;
use crate::base::program::is_executable;

const ATTACH: &str = "pbs_attach";

/// An agent may serve several attempts, and joins the job only in the first.
static IS_ATTACHED: AtomicBool = AtomicBool::new(false);

/// Does nothing outside a PBS job.
pub fn join_job(env: &mut RankEnv, host: &str) -> Result<()> {
    // An agent that has the variable itself was started inside the job.
    let job = env.get("PBS_JOBID").filter(|&id| env::var_os("PBS_JOBID").is_none_or(|it| it != id));
    let Some(job) = job else { return Ok(()) };
    let Some(attach) = env.which(ATTACH).or_else(|| installed(env)) else {
        return Err(Error::launch(format!(
            "cannot join PBS job {} on {host}: {ATTACH} is not on the PATH\n\
             Add it, or unset PBS_JOBID if the job has its hosts to itself.",
            job.display()
        )));
    };
    if !IS_ATTACHED.load(Ordering::Relaxed) {
        run_attach(&attach, job, env, host)?;
        IS_ATTACHED.store(true, Ordering::Relaxed);
    }
    // The cgroups hook lists this host's devices in a file beside the node file.
    let file = env.get("PBS_NODEFILE").map(|nodes| Path::new(nodes).with_added_extension("env"));
    let settings = file.and_then(|it| fs::read_to_string(it).ok()).unwrap_or_default();
    for (name, value) in settings.lines().filter_map(|line| line.split_once('=')) {
        env.set_default(name, value);
    }
    Ok(())
}

fn run_attach(attach: &Path, job: &OsStr, env: &RankEnv, host: &str) -> Result<()> {
    // PBS follows the session of this process, and the ranks stay in it.
    let mut command = env.command(attach);
    command.arg("-j").arg(job).arg("-p").arg(process::id().to_string());
    let failure = match command.stdin(Stdio::null()).output() {
        Ok(output) if output.status.success() => None,
        Ok(output) => Some(format::plain(String::from_utf8_lossy(&output.stderr).trim())),
        Err(error) => Some(error.to_string()),
    };
    if let Some(reason) = failure {
        return Err(Error::launch(format!(
            "cannot join PBS job {} on {host}: {reason}\n\
             Name only the job's hosts, or unset PBS_JOBID to run outside it.",
            job.display()
        )));
    }
    Ok(())
}

/// The CPUs that PBS has granted to one process, if this is a PBS job.
pub fn cpus(env: &RankEnv) -> Option<usize> {
    env.get("PBS_JOBID").and(env.get("NCPUS"))?.to_str()?.parse().ok().filter(|&cpus| cpus > 0)
}

fn installed(env: &RankEnv) -> Option<PathBuf> {
    let config = fs::read_to_string(env.get("PBS_CONF_FILE").unwrap_or("/etc/pbs.conf".as_ref()));
    let root = PathBuf::from(config.ok()?.lines().find_map(|it| it.strip_prefix("PBS_EXEC="))?);
    Some(root.join("bin").join(ATTACH)).filter(|it| is_executable(it))
}
