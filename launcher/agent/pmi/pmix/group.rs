//! PMIx groups, from which Open MPI 5 makes the communicators of sessions. Constructing one is a
//! fence among its members, which also gives it a context ID.

use std::ffi::{CStr, c_void};
use std::{ptr, slice};

use rcx_runtime::pm::pmix_types::{Array, Bytes, Data, NOT_SUPPORTED, kind};
use serde::{Deserialize, Serialize};

use super::ffi::{Buffer, Grouped, Info, Process, RecentApi, SUCCESS};
use super::requests::{Reply, array, ranks_of};
use crate::protocol::mpi::Fence;

/// Under this key libpmix 5 passes what the members tell each other, as bytes to be concatenated.
const ENDPOINTS: &CStr = c"pmix.grp.endpt";
/// Under these libpmix 6 passes it, as attributes to be returned one by one.
const MEMBER_INFO: [&str; 2] = ["pmix.grp.info", "pmix.grp.infoarray"];

/// The call of all of a group's members on this host.
pub struct GroupCall {
    members: Vec<Process>,
    directives: *const [Info],
    reply: Reply<Grouped>,
}

// SAFETY: libpmix leaves the directives alone until the reply, which any thread may send.
unsafe impl Send for GroupCall {}

/// One host's data in the fence.
#[derive(Default, Serialize, Deserialize)]
struct Share {
    /// No other call of the job proposes the same. The greatest becomes the context ID.
    proposal: u64,
    endpoints: Vec<u8>,
    /// Each is one attribute, as libpmix packs it.
    attributes: Vec<Vec<u8>>,
}

/// Attributes whose contents libpmix has allocated.
struct Results(RecentApi, Vec<Info>);

impl GroupCall {
    /// # Safety
    /// `directives` stay valid until `reply` is sent.
    pub unsafe fn new(members: &[Process], directives: &[Info], reply: Reply<Grouped>) -> Self {
        Self { members: members.into(), directives, reply }
    }

    pub fn fence(&self, api: RecentApi, proposal: u64) -> Fence {
        let mut share = Share { proposal, ..Share::default() };
        // SAFETY: the reply has not been sent, since that takes `self`.
        for directive in unsafe { &*self.directives } {
            let is_bytes = directive.value.kind == kind::BYTE_OBJECT;
            if is_bytes && directive.has_key(&ENDPOINTS.to_string_lossy()) {
                // SAFETY: a value of this kind points to that many bytes.
                share.endpoints.extend(unsafe {
                    array(directive.value.data.bytes.start, directive.value.data.bytes.length)
                });
            } else if MEMBER_INFO.iter().any(|key| directive.has_key(key)) {
                share.attributes.extend(pack(api, directive));
            }
        }
        let data = postcard::to_stdvec(&share).expect("a share is plain data");
        Fence { members: ranks_of(&self.members), data }
    }

    /// `data` is the shares of all the members' hosts.
    pub fn finish(self, api: RecentApi, mut data: &[u8]) {
        unsafe extern "C" fn release(results: *mut c_void) {
            // SAFETY: this is the box that `finish` leaked, and libpmix releases it only once.
            drop(unsafe { Box::from_raw(results.cast::<Results>()) });
        }
        let mut results = Box::new(Results(api, Vec::new()));
        let (mut id, mut endpoints) = (0_usize, Vec::new());
        while let Ok((share, rest)) = postcard::take_from_bytes::<Share>(data) {
            (id, data) = (id.max(share.proposal as usize), rest);
            endpoints.extend(share.endpoints);
            share.attributes.into_iter().for_each(|packed| results.unpack(packed));
        }
        let (length, elements) = (self.members.len(), self.members.as_ptr().cast());
        let members = Array { kind: kind::PROC, length, elements };
        let bytes = Bytes { start: endpoints.as_ptr(), length: endpoints.len() };
        // SAFETY: each value has the type that its kind names, and points to live data.
        unsafe {
            results.load(c"pmix.grp.ctxid", &id, kind::SIZE);
            results.load(c"pmix.grp.mbrs", &members, kind::DATA_ARRAY);
            if bytes.length > 0 {
                results.load(ENDPOINTS, &bytes, kind::BYTE_OBJECT);
            }
        }
        let (list, length) = (results.1.as_mut_ptr(), results.1.len());
        let Reply(grouped, context) = self.reply;
        // SAFETY: libpmix gave this callback with this context, and the list lives until `release`.
        unsafe {
            grouped(SUCCESS, list, length, context, Some(release), Box::into_raw(results).cast())
        }
    }

    pub fn refuse(self) {
        let Reply(grouped, context) = self.reply;
        // SAFETY: libpmix gave this callback with this context, and the results may be null.
        unsafe { grouped(NOT_SUPPORTED, ptr::null_mut(), 0, context, None, ptr::null_mut()) }
    }
}

fn pack(api: RecentApi, attribute: &Info) -> Option<Vec<u8>> {
    let mut buffer = Buffer::default();
    // SAFETY: an empty buffer is all zeros. The call fills it with memory from `malloc`, which is
    // copied before it is freed.
    unsafe {
        let status = (api.pack)(ptr::null(), &mut buffer, attribute, 1, kind::INFO);
        let packed =
            (status == SUCCESS).then(|| slice::from_raw_parts(buffer.start, buffer.length).into());
        libc::free(buffer.start.cast());
        packed
    }
}

impl Results {
    /// # Safety
    /// `T` is the C type of `kind`, and all that `value` points to is valid.
    unsafe fn load<T>(&mut self, key: &CStr, value: &T, kind: u16) {
        let mut info = blank();
        // SAFETY: `value` has the C type of `kind`, and what it points to is readable during the
        // call, which copies all of it into `info`.
        unsafe { (self.0.load_info)(&mut info, key.as_ptr(), ptr::from_ref(value).cast(), kind) };
        self.1.push(info);
    }

    fn unpack(&mut self, mut packed: Vec<u8>) {
        let (length, bytes) = (packed.len(), packed.as_mut_ptr_range());
        let (start, pack_at) = (bytes.start, bytes.end);
        let mut buffer = Buffer { start, pack_at, unpack_at: start, capacity: length, length };
        let mut info = blank();
        // SAFETY: the buffer describes `packed`, which the call only reads, and there is room for
        // one attribute.
        let status =
            unsafe { (self.0.unpack)(ptr::null(), &mut buffer, &mut info, &mut 1, kind::INFO) };
        self.1.extend((status == SUCCESS).then_some(info));
    }
}

impl Drop for Results {
    fn drop(&mut self) {
        for info in &mut self.1 {
            // SAFETY: libpmix filled this value, and nothing else frees it.
            unsafe { (self.0.free_value)(&mut info.value) };
        }
    }
}

fn blank() -> Info {
    Info::new("", kind::BOOL, Data { flag: false })
}
