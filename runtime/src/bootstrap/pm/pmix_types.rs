//! The structures and numbers that the PMIx standard fixes, for rcx's client and its server alike.

use std::ffi::{c_int, c_void};

pub const SUCCESS: c_int = 0;
/// The work is already done, and no callback will come.
pub const OPERATION_SUCCEEDED: c_int = -157;
pub const NOT_SUPPORTED: c_int = -47;
pub const ALL_RANKS: u32 = u32::MAX - 1;
pub const GLOBAL_SCOPE: u8 = 3;

/// `pmix_data_type_t`
pub mod kind {
    pub const BOOL: u16 = 1;
    pub const STRING: u16 = 3;
    pub const SIZE: u16 = 4;
    pub const UINT16: u16 = 13;
    pub const UINT32: u16 = 14;
    pub const PROC: u16 = 22;
    pub const INFO: u16 = 24;
    pub const BYTE_OBJECT: u16 = 27;
    pub const DATA_ARRAY: u16 = 39;
    pub const PROC_RANK: u16 = 40;
}

/// `pmix_proc_t`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Process {
    pub namespace: [u8; 256],
    pub rank: u32,
}

/// `pmix_value_t`. Its [`kind`] names the member of `data` that is set.
#[repr(C)]
pub struct Value {
    pub kind: u16,
    pub data: Data,
}

#[repr(C)]
pub union Data {
    pub flag: bool,
    pub short: u16,
    pub number: u32,
    pub pointer: *const c_void,
    pub bytes: Bytes,
    _largest: [usize; 3],
}

/// `pmix_byte_object_t`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Bytes {
    pub start: *const u8,
    pub length: usize,
}

/// `pmix_info_t`
#[repr(C)]
pub struct Info {
    key: [u8; 512],
    flags: u32,
    pub value: Value,
}

/// `pmix_data_array_t`
#[repr(C)]
pub struct Array {
    pub kind: u16,
    pub length: usize,
    pub elements: *const c_void,
}

impl Process {
    pub fn new(namespace: &str, rank: u32) -> Self {
        Self { namespace: padded(namespace), rank }
    }
}

impl Info {
    pub fn new(key: &str, kind: u16, data: Data) -> Self {
        Self { key: padded(key), flags: 0, value: Value { kind, data } }
    }

    pub fn has_key(&self, key: &str) -> bool {
        self.key.split(|&byte| byte == 0).next() == Some(key.as_bytes())
    }
}

/// Copies a name into a C array. The names are rcx's own, and leave room for the final zero.
fn padded<const N: usize>(text: &str) -> [u8; N] {
    let mut bytes = [0; N];
    bytes[..N - 1][..text.len()].copy_from_slice(text.as_bytes());
    bytes
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;
    use std::process::Command;

    use super::*;

    #[test]
    fn every_layout_and_number_is_that_of_the_header() {
        let facts: [(&str, i64); _] = [
            ("PMIX_SUCCESS", SUCCESS as _),
            ("PMIX_OPERATION_SUCCEEDED", OPERATION_SUCCEEDED as _),
            ("PMIX_ERR_NOT_SUPPORTED", NOT_SUPPORTED as _),
            ("PMIX_SIZE", kind::SIZE as _),
            ("PMIX_PROC", kind::PROC as _),
            ("PMIX_BYTE_OBJECT", kind::BYTE_OBJECT as _),
            ("offsetof(pmix_byte_object_t, size)", offset_of!(Bytes, length) as _),
            ("PMIX_RANK_WILDCARD", ALL_RANKS as _),
            ("PMIX_GLOBAL", GLOBAL_SCOPE as _),
            ("PMIX_BOOL", kind::BOOL as _),
            ("PMIX_STRING", kind::STRING as _),
            ("PMIX_UINT16", kind::UINT16 as _),
            ("PMIX_UINT32", kind::UINT32 as _),
            ("PMIX_INFO", kind::INFO as _),
            ("PMIX_DATA_ARRAY", kind::DATA_ARRAY as _),
            ("PMIX_PROC_RANK", kind::PROC_RANK as _),
            ("sizeof(pmix_proc_t)", size_of::<Process>() as _),
            ("offsetof(pmix_proc_t, rank)", offset_of!(Process, rank) as _),
            ("sizeof(pmix_value_t)", size_of::<Value>() as _),
            ("offsetof(pmix_value_t, data)", offset_of!(Value, data) as _),
            ("sizeof(pmix_info_t)", size_of::<Info>() as _),
            ("offsetof(pmix_info_t, flags)", offset_of!(Info, flags) as _),
            ("offsetof(pmix_info_t, value)", offset_of!(Info, value) as _),
            ("offsetof(pmix_data_array_t, size)", offset_of!(Array, length) as _),
            ("offsetof(pmix_data_array_t, array)", offset_of!(Array, elements) as _),
        ];
        let checks = facts.map(|(name, ours)| format!("_Static_assert({name} == {ours}, \"\");\n"));
        let source = tempfile::NamedTempFile::with_suffix(".c").unwrap();
        let text = format!("#include <stddef.h>\n#include <pmix_common.h>\n{}", checks.concat());
        std::fs::write(&source, text).unwrap();
        let compile = "cc -fsyntax-only $(pkg-config --cflags pmix) \"$0\"";
        let output = Command::new("sh").args(["-c", compile]).arg(source.path()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
