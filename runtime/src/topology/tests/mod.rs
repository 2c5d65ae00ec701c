//! Detection on machines that the tests make up.

mod amd;
mod cores;
mod files;
mod fuzz;
mod nics;
mod nvidia;

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use super::*;

struct Machine {
    root: TempDir,
    cpus: Vec<u32>,
}

impl Machine {
    fn new() -> Self {
        Self { root: tempfile::tempdir().unwrap(), cpus: (0..8).collect() }
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    fn write(&self, path: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    fn detect(&self, set: &[(&str, &str)]) -> HostTopology {
        let nvml = self.path("libnvidia-ml.so.1");
        detect_under(&Root(self.root.path()), nvml.as_os_str(), &self.cpus, &variables(set))
    }
}

fn variables(set: &[(&str, &str)]) -> Variables {
    Variables::from_lookup(|name| set.iter().find(|it| it.0 == name).map(|it| it.1.into()))
}

fn selectors(host: &HostTopology) -> Vec<&str> {
    host.gpus.iter().map(|gpu| gpu.selector.as_str()).collect()
}

fn buses(host: &HostTopology) -> Vec<String> {
    host.gpus.iter().map(|gpu| gpu.bus_id.to_string()[5..7].to_owned()).collect()
}

fn links(gpu: &Gpu) -> Vec<String> {
    gpu.links.iter().map(|link| format!("{} x{}", link.peer, link.count)).collect()
}
