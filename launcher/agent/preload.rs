//! `--runtime`: which library a program that was built for NCCL or RCCL gets.

use std::env;
use std::ffi::OsString;
use std::path::Path;

use crate::protocol::{EnvChanges, PreloadMode};

impl PreloadMode {
    /// The variables for ranks on a host whose libraries are in `lib_dir`.
    pub fn variables(self, lib_dir: &Path) -> EnvChanges {
        let (name, libraries): (&str, &[&str]) = match self {
            Self::Auto => return EnvChanges::new(),
            // The last two are empty but for their names, which keep the vendors' libraries out of
            // the process and lead a `dlopen` of either to the first.
            Self::Rcx => ("rcx", &["librcx.so", "preload/libnccl.so.2", "preload/librccl.so.1"]),
            Self::Watch => ("watch", &["preload/librcx-watch.so"]),
        };
        let own = libraries.iter().map(|library| lib_dir.join(library).into_os_string());
        let users = env::var_os("LD_PRELOAD").filter(|list| !list.is_empty());
        let list: Vec<OsString> = own.chain(users).collect();
        vec![
            ("LD_PRELOAD".into(), Some(list.join(":".as_ref()))),
            ("RCX_RUNTIME".into(), Some(name.into())),
        ]
    }
}
