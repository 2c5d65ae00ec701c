//! Open MPI's `--mca KEY VALUE`. The library's parameters become variables. Those of mpirun itself
//! would reach nobody, so each is translated, known to be harmless, or refused.

use std::ffi::OsStr;

use super::aliases::{self, Flag, flag, refusal, variable};
use crate::base::error::Result;

/// The frameworks that only mpirun and its daemons have.
#[rustfmt::skip]
const LAUNCHERS_FRAMEWORKS: &[&str] = &[
    "errmgr", "ess", "filem", "grpcomm", "iof", "odls", "oob", "orte", "plm", "prte", "ras", "rmaps",
    "rml", "routed", "rtc", "schizo", "state",
];
/// Parameters that start like this only shape the traffic among mpirun's daemons, or its own files.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "oob", "routed", "rml", "grpcomm", "plm_rsh_no_tree_spawn", "plm_rsh_num_concurrent",
    "plm_rsh_assume_same_shell", "orte_base_help_aggregate", "orte_keep_fqdn_hostnames",
    "orte_tmpdir_base", "orte_allow_run_as_root",
];

pub fn flags(key: &str, value: &OsStr) -> Result<Vec<Flag>> {
    // Version 5 has renamed these.
    let name = key.replacen("prte_", "orte_", 1).replacen("plm_ssh", "plm_rsh", 1);
    let name = name.replacen("_default_mapping", "_base_mapping", 1);
    let name = name.replacen("_default_binding", "_base_binding", 1);
    let text = value.to_string_lossy();
    let is_on = matches!(&*text, "1" | "true" | "yes");
    let framework = key.split('_').next().unwrap_or(key);
    match &*name {
        // For Open MPI, `rsh` is the component that runs ssh.
        "plm" if text == "rsh" => aliases::launcher("ssh".as_ref()),
        "plm" => aliases::launcher(value),
        "plm_rsh_agent" | "orte_rsh_agent" => {
            // Alternatives are written `ssh : rsh`.
            Ok(vec![flag("mpi-rsh-agent", text.split(':').next().unwrap_or_default())])
        }
        "plm_rsh_args" => Ok(vec![flag("mpi-rsh-args", value)]),
        "orte_default_hostfile" => aliases::host_file(value),
        "rmaps_base_mapping_policy" => aliases::map_by(value),
        "hwloc_base_binding_policy" => aliases::bind_to(value),
        "mca_base_env_list" => {
            Ok(text.split(';').filter(|it| !it.is_empty()).map(|it| flag("env", it)).collect())
        }
        "rmaps_base_oversubscribe" | "orte_abort_on_non_zero_status" if is_on => Ok(Vec::new()),
        _ if HARMLESS.iter().any(|start| name.starts_with(start)) => Ok(Vec::new()),
        _ if !name.ends_with("_verbose")
            && (LAUNCHERS_FRAMEWORKS.contains(&framework)
                || name.starts_with("hwloc_base_cpu")) =>
        {
            Err(refusal(
                &format!("--mca {key}"),
                "It steers mpirun itself; leave it out, or use one of rcx run's own flags.",
            ))
        }
        _ => Ok(vec![variable(format!("OMPI_MCA_{key}"), value)]),
    }
}
