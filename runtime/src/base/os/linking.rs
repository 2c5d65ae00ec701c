//! Lists the loaded objects and the libraries that each was linked against, from the dynamic
//! loader. The settings use it to tell a program built for NCCL from one built for rcx.

use std::ffi::{CStr, c_int, c_void};

const DT_NEEDED: i64 = 1;
const DT_STRTAB: i64 = 5;
const DT_SONAME: i64 = 14;

/// The program, or one of its loaded libraries.
#[derive(Debug, Default)]
pub(crate) struct Object {
    /// Empty for the program.
    pub(crate) soname: String,
    pub(crate) needed: Vec<String>,
}

/// `Elf64_Dyn`
#[repr(C)]
struct DynamicEntry {
    tag: i64,
    value: usize,
}

pub(crate) fn loaded_objects() -> Vec<Object> {
    let mut objects = Vec::new();
    // SAFETY: the callback takes its last argument for this vector, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut objects).cast()) };
    objects
}

unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, objects: *mut c_void) -> c_int {
    // SAFETY: the loader keeps the object mapped during the callback. Its dynamic section ends with
    // a zero tag, and the names that it points to end in zero.
    unsafe {
        let (base, objects) = ((*info).dlpi_addr as usize, &mut *objects.cast::<Vec<Object>>());
        let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
        let Some(dynamic) = headers.iter().find(|it| it.p_type == libc::PT_DYNAMIC) else {
            return 0;
        };
        let first = (base + dynamic.p_vaddr as usize) as *const DynamicEntry;
        let entries = || (0..).map(|index| &*first.add(index)).take_while(|it| it.tag != 0);
        let Some(strings) = entries().find(|it| it.tag == DT_STRTAB) else { return 0 };
        // The loader relocates this address, unless the section is read-only.
        let strings = if strings.value < base { base + strings.value } else { strings.value };
        let names = |tag| {
            let name = |it: &DynamicEntry| {
                CStr::from_ptr((strings + it.value) as _).to_string_lossy().into()
            };
            entries().filter(|it| it.tag == tag).map(name).collect::<Vec<String>>()
        };
        objects.push(Object { soname: names(DT_SONAME).concat(), needed: names(DT_NEEDED) });
    }
    0
}
