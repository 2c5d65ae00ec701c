//! The part of libibverbs that rcx calls. The library is loaded at run time, so rcx starts without
//! it. A test compares every layout and constant with `<infiniband/verbs.h>`.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libloading::Library;

pub const LIBRARY: &str = "libibverbs.so.1";

/// Declares constants, and lists them for the test.
macro_rules! constants {
    ($($name:ident = $value:expr),* $(,)?) => {
        $(pub const $name: u32 = $value;)*
        #[cfg(test)]
        const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $name)),*];
    };
}

constants! {
    ACCESS_LOCAL_WRITE = 1, ACCESS_REMOTE_WRITE = 2, ACCESS_REMOTE_READ = 4,
    ACCESS_RELAXED_ORDERING = 1 << 20,
    EVENT_DEVICE_FATAL = 8, EVENT_PORT_ACTIVE = 9, EVENT_PORT_ERR = 10,
    FORK_UNNEEDED = 2,
    LINK_LAYER_ETHERNET = 2, PORT_ACTIVE = 4, QPF_GRH_REQUIRED = 1,
    QPS_INIT = 1, QPS_RTR = 2, QPS_RTS = 3, QPS_ERR = 6, QPT_RC = 2,
    QP_STATE = 1, QP_ACCESS_FLAGS = 1 << 3, QP_PKEY_INDEX = 1 << 4, QP_PORT = 1 << 5,
    QP_AV = 1 << 7, QP_PATH_MTU = 1 << 8, QP_TIMEOUT = 1 << 9, QP_RETRY_CNT = 1 << 10,
    QP_RNR_RETRY = 1 << 11, QP_RQ_PSN = 1 << 12, QP_MAX_QP_RD_ATOMIC = 1 << 13,
    QP_MIN_RNR_TIMER = 1 << 15, QP_SQ_PSN = 1 << 16, QP_MAX_DEST_RD_ATOMIC = 1 << 17,
    QP_DEST_QPN = 1 << 20,
    SEND_SIGNALED = 2, WR_RDMA_WRITE = 0, WR_RDMA_WRITE_WITH_IMM = 1, WR_RDMA_READ = 4,
    WC_SUCCESS = 0, WC_WR_FLUSH_ERR = 5, WC_RETRY_EXC_ERR = 12,
}

/// Declares structs with the header's field names, and lists their offsets for the test. A field
/// that starts with `_` stands for members that rcx does not use.
macro_rules! structs {
    ($($(#[$attribute:meta])* $name:ident = $c_name:literal { $($field:ident: $type:ty),* $(,)? })*) => {
        $(#[repr(C)] $(#[$attribute])* pub struct $name { $(pub $field: $type),* })*
        #[cfg(test)]
        const OFFSETS: &[(&str, &str, usize)] =
            &[$($(($c_name, stringify!($field), std::mem::offset_of!($name, $field)),)*)*];
    };
}

structs! {
    ContextOps = "ibv_context_ops" {
        _before: [usize; 11],
        poll_cq: unsafe extern "C" fn(*mut c_void, c_int, *mut Wc) -> c_int,
        _between: [usize; 13],
        post_send: unsafe extern "C" fn(*mut Qp, *mut SendWr, *mut *mut SendWr) -> c_int,
        post_recv: unsafe extern "C" fn(*mut Qp, *mut RecvWr, *mut *mut RecvWr) -> c_int,
        _after: [usize; 5],
    }
    Context = "ibv_context" { _device: usize, ops: ContextOps, _cmd_fd: c_int, async_fd: c_int }
    Mr = "ibv_mr" { _before: [usize; 4], _handle: u32, lkey: u32, rkey: u32 }
    Qp = "ibv_qp" { _before: [usize; 6], _handle: u32, qp_num: u32 }
    #[derive(Default)]
    AsyncEvent = "ibv_async_event" { element: usize, event_type: u32 }
    #[derive(Default)]
    PortAttr = "ibv_port_attr" {
        state: u32, _max_mtu: u32, active_mtu: u32, _counts: [u32; 5], _pkey_tbl_len: u16, lid: u16,
        _link: [u8; 10], link_layer: u8, flags: u8, _later: [u32; 4],
    }
    #[derive(Clone, Copy, Default)]
    Wc = "ibv_wc" {
        wr_id: u64, status: u32, _opcode: u32, vendor_err: u32, _byte_len: u32, imm_data: u32,
        _after: [u32; 5],
    }
    #[derive(Default)]
    #[repr(align(8))]
    GlobalRoute = "ibv_global_route" {
        dgid: [u8; 16], _flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
    }
    #[derive(Default)]
    AhAttr = "ibv_ah_attr" {
        grh: GlobalRoute, dlid: u16, sl: u8, _path: [u8; 2], is_global: u8, port_num: u8,
    }
    #[derive(Default)]
    QpCap = "ibv_qp_cap" {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32,
    }
    #[derive(Default)]
    QpInitAttr = "ibv_qp_init_attr" {
        _qp_context: usize, send_cq: *mut c_void, recv_cq: *mut c_void, _srq: usize, cap: QpCap,
        qp_type: u32, _sq_sig_all: c_int,
    }
    #[derive(Default)]
    QpAttr = "ibv_qp_attr" {
        qp_state: u32, _cur_qp_state: u32, path_mtu: u32, _unused: [u32; 2], rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, _cap: QpCap, ah_attr: AhAttr,
        _alt_ah_attr: AhAttr, pkey_index: u16, _alt: [u16; 2], max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8,
        rnr_retry: u8, _after: [u32; 2],
    }
    Sge = "ibv_sge" { addr: u64, length: u32, lkey: u32 }
    #[derive(Default)]
    SendWr = "ibv_send_wr" {
        wr_id: u64, _next: usize, sg_list: *mut Sge, num_sge: c_int, opcode: u32, send_flags: u32,
        imm_data: u32, wr: Remote, _after: [u64; 9],
    }
    #[derive(Default)]
    RecvWr = "ibv_recv_wr" { wr_id: u64, _rest: [u64; 3] }
}

/// The member `rdma` of a work request's union.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Remote {
    pub remote_addr: u64,
    pub rkey: u32,
}

type Handle = *mut c_void;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            /// The only form that takes relaxed ordering. Old libraries lack it.
            pub reg_mr_iova2: Option<unsafe extern "C" fn(Handle, Handle, usize, u64, c_uint) -> *mut Mr>,
            /// It takes an offset, a size, the address for work requests, a descriptor and flags.
            pub reg_dmabuf_mr: Option<unsafe extern "C" fn(Handle, u64, usize, u64, c_int, c_uint) -> *mut Mr>,
            pub is_fork_initialized: Option<unsafe extern "C" fn() -> u32>,
        }

        impl Functions {
            /// The library stays loaded for good.
            pub fn load() -> Result<Self, libloading::Error> {
                // SAFETY: the types are those of each symbol's default version, and the library is
                // never unloaded.
                unsafe {
                    let library = std::mem::ManuallyDrop::new(Library::new(LIBRARY)?);
                    Ok(Self {
                        $($name: *library.get(concat!("ibv_", stringify!($name)).as_bytes())?,)*
                        reg_mr_iova2: library.get(b"ibv_reg_mr_iova2").ok().map(|it| *it),
                        reg_dmabuf_mr: library.get(b"ibv_reg_dmabuf_mr").ok().map(|it| *it),
                        is_fork_initialized: library.get(b"ibv_is_fork_initialized").ok().map(|it| *it),
                    })
                }
            }
        }
    };
}

functions! {
    fork_init() -> c_int;
    get_device_list(*mut c_int) -> *mut Handle;
    free_device_list(*mut Handle);
    get_device_name(Handle) -> *const c_char;
    open_device(Handle) -> *mut Context;
    query_port(*mut Context, u8, *mut PortAttr) -> c_int;
    get_async_event(*mut Context, *mut AsyncEvent) -> c_int;
    ack_async_event(*mut AsyncEvent);
    alloc_pd(*mut Context) -> Handle;
    reg_mr(Handle, Handle, usize, c_uint) -> *mut Mr;
    dereg_mr(*mut Mr) -> c_int;
    create_cq(*mut Context, c_int, Handle, Handle, c_int) -> Handle;
    destroy_cq(Handle) -> c_int;
    create_qp(Handle, *mut QpInitAttr) -> *mut Qp;
    modify_qp(*mut Qp, *mut QpAttr, c_uint) -> c_int;
    destroy_qp(*mut Qp) -> c_int;
    wc_status_str(u32) -> *const c_char;
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn layouts_and_constants_are_those_of_the_header() {
        let constants = CONSTANTS.iter().map(|(name, value)| format!("IBV_{name} == {value}"));
        let offsets = OFFSETS.iter().filter(|it| !it.1.starts_with('_'));
        let offsets =
            offsets.map(|(name, field, at)| format!("offsetof(struct {name}, {field}) == {at}"));
        // The library fills or reads all of these, and steps through arrays of completions.
        let sizes = [
            ("ibv_wc) ==", size_of::<Wc>()),
            ("ibv_async_event) <=", size_of::<AsyncEvent>()),
            ("ibv_port_attr) <=", size_of::<PortAttr>()),
            ("ibv_qp_attr) <=", size_of::<QpAttr>()),
            ("ibv_qp_init_attr) <=", size_of::<QpInitAttr>()),
            ("ibv_send_wr) <=", size_of::<SendWr>()),
            ("ibv_recv_wr) <=", size_of::<RecvWr>()),
        ];
        let sizes = sizes.map(|(name, bytes)| format!("sizeof(struct {name} {bytes}"));
        let key = std::mem::offset_of!(SendWr, wr.rkey);
        let key = format!("offsetof(struct ibv_send_wr, wr.rdma.rkey) == {key}");
        let mut source = "#include <infiniband/verbs.h>\n".to_owned();
        for claim in constants.chain(offsets).chain(sizes).chain([key]) {
            source += &format!("_Static_assert({claim}, \"\");\n");
        }
        let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
        std::fs::write(&file, source).unwrap();
        let output = Command::new("cc").arg("-fsyntax-only").arg(file.path()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
