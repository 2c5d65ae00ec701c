//! The settings that change what detection finds: the visible devices and the overlay file.

use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::base::settings::ConfigFiles;

/// An agent takes these from the environment that its ranks will get, not from its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Variables {
    pub cuda_visible_devices: Option<String>,
    pub cuda_device_order: Option<String>,
    pub rocr_visible_devices: Option<String>,
    pub hip_visible_devices: Option<String>,
    /// `NCCL_TOPO_FILE`
    pub overlay: Option<PathBuf>,
}

impl Variables {
    pub fn from_environment() -> Self {
        Self::from_lookup(|name| std::env::var_os(name))
    }

    pub fn from_lookup(lookup: impl Fn(&str) -> Option<OsString>) -> Self {
        let text = |name: &str| lookup(name).map(|value| value.to_string_lossy().into_owned());
        let overlay =
            lookup("NCCL_TOPO_FILE").or_else(|| ConfigFiles::read(&lookup).get("NCCL_TOPO_FILE"));
        Self {
            cuda_visible_devices: text("CUDA_VISIBLE_DEVICES"),
            cuda_device_order: text("CUDA_DEVICE_ORDER"),
            rocr_visible_devices: text("ROCR_VISIBLE_DEVICES"),
            hip_visible_devices: text("HIP_VISIBLE_DEVICES"),
            overlay: overlay.filter(|path| !path.is_empty()).map(PathBuf::from),
        }
    }
}
