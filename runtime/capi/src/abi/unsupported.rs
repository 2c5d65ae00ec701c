//! Names that rcx exports only to refuse them.
//!
//! Programs import them whether or not they call them. If NCCL is loaded too, a name missing here
//! would bind to it and hand it one of rcx's communicators. The arguments are never read.

use std::ffi::c_int;

use rcx_runtime::{Error, Result};

/// What NCCL's functions for teams return.
#[derive(Default)]
#[repr(C)]
struct Team {
    ranks: c_int,
    rank: c_int,
    stride: c_int,
}

fn refuse(name: &str, family: &str) -> Result<()> {
    Err(Error::usage(format!(
        "rcx does not offer {name}, which is part of {family}; turn that feature off"
    )))
}

const DEVICE_API: &str = "NCCL's device-side API";
const NEWER_API: &str = "the API of NCCL after 2.28";

macro_rules! refused {
    ($family:expr => $($name:ident)*) => {
        export! { $(fn $name() { refuse(stringify!($name), $family) })* }
    };
    ($family:expr, returning $value:expr, $type:ty => $($name:ident)*) => {
        export! { $(fn $name() => $type {
            super::status::report(|| refuse(stringify!($name), $family));
            $value
        })* }
    };
}

refused!(DEVICE_API => ncclDevCommCreate ncclDevCommDestroy ncclLsaBarrierCreateRequirement
    ncclGinBarrierCreateRequirement ncclLLA2ACreateRequirement);
refused!(DEVICE_API, returning Team::default(), Team => ncclTeamWorld ncclTeamLsa ncclTeamRail);
refused!(DEVICE_API, returning -1, c_int => ncclTeamRankToWorld ncclTeamRankToLsa ncclLLA2ACalcSlots);
refused!(NEWER_API => ncclCommQueryProperties ncclCommGetUniqueId ncclCommGrow ncclCommSuspend
    ncclCommResume ncclCommMemStats ncclWinGetUserPtr ncclPutSignal ncclSignal ncclWaitSignal ncclAllReduceConfig ncclBroadcastConfig ncclReduceConfig ncclAllGatherConfig
    ncclReduceScatterConfig ncclAlltoAllConfig ncclGatherConfig ncclScatterConfig);

/// RCCL's C++ function `ncclCommDump`, which PyTorch for ROCm imports. It adds nothing to the map.
#[unsafe(export_name = "_Z12ncclCommDumpP8ncclCommRSt13unordered_mapINSt7__cxx1112basic_string\
    IcSt11char_traitsIcESaIcEEES7_St4hashIS7_ESt8equal_toIS7_ESaISt4pairIKS7_S7_EEE")]
extern "C" fn dump() -> c_int {
    0
}
