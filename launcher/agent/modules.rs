//! Compares a Python script's modules on this host with the user's. The head judges the result.

use std::path::Path;

use crate::base::os;
use crate::files::modules::{file_of, import_path};
use crate::protocol::{HostCode, Module, ProgramSpec, Script};

/// The working directory is the ranks'. On a restart, a script that was edited here together with its
/// modules must run with them, so `program` then asks for no copy.
pub fn compare(script: &Script, program: &mut ProgramSpec) -> HostCode {
    let name = Path::new(&program.command[0]);
    // A module that the host lacks fails by itself, and only if it is imported.
    let differing = |module: &Module| {
        let usual = name.with_file_name(&module.path);
        let file = if module.is_imported { file_of(&import_path(&usual))? } else { usual };
        let digest = os::file_digest(&file).ok()?;
        (digest != module.digest).then(|| Module { digest, ..module.clone() })
    };
    let modules: Vec<Module> = script.modules.iter().filter_map(differing).collect();
    let own = os::file_digest(name).ok();
    let is_edited = modules.iter().any(|it| it.is_imported);
    if script.is_restart && own.is_some() && is_edited {
        program.digest = None;
    }
    HostCode { script: own, modules }
}
