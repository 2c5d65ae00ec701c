//! Exports the functions of NCCL that rcx does not implement. Each reports an error that names its
//! feature.
//!
//! Programs import them whether or not they call them. If NCCL is loaded too, a name missing here
//! would bind to NCCL and hand it one of rcx's communicators. The arguments are never read, so only
//! the return types must match NCCL's.

use std::ffi::c_int;

use rcx_runtime::{Error, Result};

/// `ncclTeam_t`, which is returned by value.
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
const ONE_SIDED: &str = "NCCL's one-sided communication";
const GROWING: &str = "adding ranks to a communicator";
const PARAMETERS: &str = "NCCL's API for reading its own parameters";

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
    ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement
    ncclLLA2ACreateRequirement ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer
    ncclGetMultimemDevicePointer ncclGetPeerDevicePointer ncclGetCftDeviceLeInfo
    ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo);
refused!(DEVICE_API, returning Team::default(), Team => ncclTeamWorld ncclTeamLsa ncclTeamRail
    ncclTeamCft ncclTeamCftMultimem);
refused!(DEVICE_API, returning -1, c_int => ncclTeamRankToWorld ncclTeamRankToLsa ncclLLA2ACalcSlots);
refused!(ONE_SIDED => ncclPutSignal ncclSignal ncclWaitSignal);
refused!(GROWING => ncclCommGetUniqueId ncclCommGrow);
refused!(PARAMETERS => ncclParamBind ncclParamGet ncclParamGetStr ncclParamGetParameter
    ncclParamGetAllParameterKeys ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64
    ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64);
refused!(PARAMETERS, returning (), () => ncclParamDumpAll);

/// RCCL's C++ function `ncclCommDump`, which PyTorch for ROCm imports. It adds nothing to the map.
#[unsafe(export_name = "_Z12ncclCommDumpP8ncclCommRSt13unordered_mapINSt7__cxx1112basic_string\
    IcSt11char_traitsIcESaIcEEES7_St4hashIS7_ESt8equal_toIS7_ESaISt4pairIKS7_S7_EEE")]
extern "C" fn dump() -> c_int {
    0
}
