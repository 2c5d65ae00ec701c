//! A PMIx server for this host's ranks. PMIx defines an API but no wire format, so this loads the
//! MPI's libpmix, which talks to the ranks.

mod ffi;
mod group;
mod requests;

use std::collections::{HashMap, VecDeque};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::iter::StepBy;
use std::ops::RangeFrom;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Sender};
use std::{io, ptr};

use nix::unistd::{getegid, geteuid};
use rcx_runtime::topology::format_cpu_list;
use tempfile::TempDir;

use self::ffi::{Api, Attributes, CpuSet, Done, Gathered, OPERATION_SUCCEEDED, Process, SUCCESS};
use self::group::GroupCall;
pub use self::requests::Message;
use self::requests::{MODULE, PmixRequest, Reply, RequestQueue};
use crate::protocol::RankStart;
use crate::protocol::mpi::{Fence, MpiLayout, ToCoordinator};

pub struct Pmix {
    pub library: PathBuf,
    pub has_had_clients: bool,
    api: Api,
    requests: RequestQueue,
    /// The namespace of the job that is served. Empty before the first.
    name: String,
    /// For the server's files and MPI's shared memory, which a killed rank would leave behind.
    pub directory: TempDir,
    fences: HashMap<Vec<u32>, VecDeque<Waiting>>,
    /// The context IDs that this node may propose for groups, and no other node does.
    proposals: StepBy<RangeFrom<u64>>,
}

/// What the completion of a fence releases.
enum Waiting {
    Fence(Reply<Gathered>),
    Group(GroupCall),
}

impl Pmix {
    /// `starts` are this node's ranks, ascending. Call [`Self::serve`] next.
    pub fn start(library: &Path, layout: &MpiLayout, starts: &[RankStart]) -> io::Result<Self> {
        let api = Api::load(library).map_err(io::Error::other)?;
        let mut private = tempfile::Builder::new();
        private.prefix("rcx-mpi-").permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let directory = private.tempdir_in("/dev/shm").or_else(|_| private.tempdir())?;
        let node = layout.node_of_rank[starts[0].rank as usize];
        let server = Self {
            library: library.into(),
            has_had_clients: false,
            api,
            requests: RequestQueue::open()?,
            name: String::new(),
            directory,
            fences: HashMap::new(),
            proposals: (0..).step_by(1),
        };

        let folder = server.directory.path().as_os_str().as_bytes();
        let mut settings = Attributes::default();
        settings.text("pmix.srvr.tmpdir", folder).text("pmix.sys.tmpdir", folder);
        settings
            .text("pmix.srv.nspace", format!("{}-agents", layout.name()))
            .rank("pmix.srv.rank", node);
        settings.text("pmix.hname", &*layout.nodes[node as usize]);
        // SAFETY: the module is static, and the attributes outlive the call, which copies them.
        let status =
            unsafe { (server.api.init)(&MODULE, settings.list.as_ptr(), settings.list.len()) };
        check("PMIx_server_init", status).map(|()| server)
    }

    /// Registers a job, in place of any earlier one.
    pub fn serve(mut self, layout: &MpiLayout, starts: &[RankStart]) -> io::Result<Self> {
        if !self.name.is_empty() {
            let namespace = Process::new(&self.name, 0).namespace;
            wait_for("PMIx_server_deregister_nspace", |done, context| {
                // SAFETY: the name outlives the wait for the callback.
                unsafe { (self.api.deregister_job)(namespace.as_ptr(), done, context) };
                SUCCESS
            })?;
            // A rank may have connected just before it was killed.
            self.requests.take();
        }
        let node = layout.node_of_rank[starts[0].rank as usize];
        self.proposals = (u64::from(node) + 1..).step_by(layout.nodes.len());
        self.name = layout.name();
        let job = self.describe(layout, starts)?;
        let (namespace, local_size) =
            (Process::new(&self.name, 0).namespace, starts.len() as c_int);
        wait_for("PMIx_server_register_nspace", |done, context| {
            let (list, length) = (job.list.as_ptr(), job.list.len());
            // SAFETY: the name and the attributes outlive the wait for the callback.
            unsafe {
                (self.api.register_job)(namespace.as_ptr(), local_size, list, length, done, context)
            }
        })?;
        // A fence counts the local members, so all must be known before the first one starts.
        for rank in starts.iter().map(|it| it.rank) {
            let (client, user, group) =
                (Process::new(&self.name, rank), geteuid().as_raw(), getegid().as_raw());
            wait_for("PMIx_server_register_client", |done, context| {
                // SAFETY: `client` outlives the wait for the callback, and the server object may be
                // null.
                unsafe {
                    (self.api.register_client)(&client, user, group, ptr::null_mut(), done, context)
                }
            })?;
        }
        Ok(self)
    }

    fn describe(&self, layout: &MpiLayout, starts: &[RankStart]) -> io::Result<Attributes> {
        let local: Vec<u32> = starts.iter().map(|it| it.rank).collect();
        let mut job = Attributes::default();
        let mut ranks_of_node: Vec<Vec<u32>> = vec![Vec::new(); layout.nodes.len()];
        let mut processes: Vec<Attributes> = Vec::new();
        for (rank, &node) in (0..).zip(&layout.node_of_rank) {
            let neighbours = &mut ranks_of_node[node as usize];
            let (mut process, local_rank) = (Attributes::default(), neighbours.len() as u16);
            process.rank("pmix.rank", rank).rank("pmix.grank", rank);
            process.short("pmix.lrank", local_rank).short("pmix.nrank", local_rank);
            process.number("pmix.nodeid", node).number("pmix.appnum", layout.program_of(rank));
            processes.push(process);
            neighbours.push(rank);
        }
        let listed = |ranks: &[u32]| ranks.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        let by_node: Vec<String> = ranks_of_node.iter().map(|ranks| listed(ranks)).collect();
        let folder = self.directory.path().as_os_str().as_bytes();
        job.text("pmix.jobid", &*self.name).number("pmix.num.nodes", layout.nodes.len() as u32);
        for key in ["pmix.univ.size", "pmix.job.size", "pmix.max.size"] {
            job.number(key, layout.size());
        }
        job.number("pmix.job.napps", layout.program_starts.len() as u32);
        job.text("pmix.nmap", encode(self.api.node_map, &layout.nodes.join(","))?);
        job.text("pmix.pmap", encode(self.api.rank_map, &by_node.join(";"))?);
        job.text("pmix.lpeers", listed(&local)).rank("pmix.lldr", local[0]);
        job.number("pmix.local.size", local.len() as u32)
            .number("pmix.node.size", local.len() as u32);
        job.text("pmix.tmpdir", folder).text("pmix.nsdir", folder).flag("pmix.tdir.rmclean", true);
        for start in starts {
            if let Some(locality) = self.locality(&start.cpus) {
                processes[start.rank as usize].text("pmix.locstr", locality);
            }
        }
        for process in processes {
            job.nested("pmix.pdata", process);
        }
        Ok(job)
    }

    /// Names the socket, caches and cores of a bound rank, by which MPI splits a host's ranks.
    fn locality(&self, cpus: &[u32]) -> Option<String> {
        let api = self.api.recent.filter(|_| !cpus.is_empty())?;
        let list = CString::new(format!("hwloc:{}", format_cpu_list(cpus))).ok()?;
        let (mut set, mut text) = (CpuSet::default(), ptr::null_mut());
        // SAFETY: the set is used only once it is filled. The text stays null, or is ours to free.
        unsafe {
            check("parsing CPUs", (api.parse_cpus)(list.as_ptr(), &mut set)).ok()?;
            (api.locality)(&set, &mut text);
            (api.free_cpus)(&mut set);
            (!text.is_null()).then(|| take_string(text))
        }
    }

    /// The variables through which a rank finds the server.
    pub fn variables(&self, rank: u32) -> io::Result<Vec<(String, String)>> {
        let mut list: *mut *mut c_char = ptr::null_mut();
        // SAFETY: `list` is valid for writes, and the call accepts a null list as an empty one.
        let status =
            unsafe { (self.api.client_variables)(&Process::new(&self.name, rank), &mut list) };
        check("PMIx_server_setup_fork", status)?;
        // SAFETY: the list now ends with null, and it and its strings are ours to free.
        let settings: Vec<String> = unsafe {
            let strings = (0..).map(|index| *list.add(index)).take_while(|it| !it.is_null());
            let settings = strings.map(|it| take_string(it)).collect();
            libc::free(list.cast());
            settings
        };
        let pairs = settings.iter().filter_map(|setting| setting.split_once('='));
        Ok(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    pub fn wakeup(&self) -> BorrowedFd<'_> {
        self.requests.wakeup.as_fd()
    }

    pub fn pump(&mut self, outbox: &mut Vec<ToCoordinator>, messages: &mut Vec<Message>) {
        for request in self.requests.take() {
            self.has_had_clients = true;
            match request {
                PmixRequest::Initialized(rank) => outbox.push(ToCoordinator::Initialized(rank)),
                PmixRequest::Exiting(message, reply) => {
                    reply.send();
                    outbox.push(message);
                }
                PmixRequest::Log(more, reply) => {
                    reply.send();
                    messages.extend(more);
                }
                PmixRequest::Fence(fence, reply) => {
                    outbox.push(self.enter(fence, Waiting::Fence(reply)))
                }
                PmixRequest::Group(call) => match self.api.recent.zip(self.proposals.next()) {
                    Some((api, proposal)) => {
                        outbox.push(self.enter(call.fence(api, proposal), Waiting::Group(call)))
                    }
                    None => call.refuse(),
                },
            }
        }
    }

    fn enter(&mut self, fence: Fence, waiting: Waiting) -> ToCoordinator {
        self.fences.entry(fence.members.clone()).or_default().push_back(waiting);
        ToCoordinator::Fence(fence)
    }

    pub fn fenced(&mut self, fence: Fence) {
        let waiting = self.fences.get_mut(&fence.members).and_then(VecDeque::pop_front);
        match (waiting, self.api.recent) {
            (Some(Waiting::Fence(reply)), _) => reply.send(fence.data),
            (Some(Waiting::Group(call)), Some(api)) => call.finish(api, &fence.data),
            _ => {}
        }
    }
}

fn check(call: &str, status: c_int) -> io::Result<()> {
    match status {
        SUCCESS | OPERATION_SUCCEEDED => Ok(()),
        _ => Err(io::Error::other(format!("{call} failed with status {status}"))),
    }
}

/// Makes a call that ends with a callback, and waits for that.
fn wait_for(name: &str, call: impl FnOnce(Done, *mut c_void) -> c_int) -> io::Result<()> {
    unsafe extern "C" fn done(status: c_int, sender: *mut c_void) {
        // SAFETY: `sender` is the box that `wait_for` leaked, and libpmix calls back only once.
        let _ = unsafe { Box::from_raw(sender.cast::<Sender<c_int>>()) }.send(status);
    }
    let (sender, result) = mpsc::channel::<c_int>();
    match call(done, Box::into_raw(Box::new(sender)).cast()) {
        SUCCESS => check(name, result.recv().map_err(io::Error::other)?),
        status => check(name, status),
    }
}

/// Encodes a list of nodes or ranks in the form that this libpmix expects.
fn encode(
    generate: unsafe extern "C" fn(*const c_char, *mut *mut c_char) -> c_int,
    list: &str,
) -> io::Result<String> {
    let mut encoded: *mut c_char = ptr::null_mut();
    let input = CString::new(list)?;
    // SAFETY: `input` is NUL-terminated, and `encoded` is valid for writes.
    check("encoding the layout", unsafe { generate(input.as_ptr(), &mut encoded) })?;
    // SAFETY: the call succeeded, so this is a string that is ours to free.
    let encoded = unsafe { take_string(encoded) };
    // A compressed list is binary, so it cannot be passed as a string. Every version that
    // compresses also reads the raw form.
    Ok(if encoded.starts_with("blob:") { format!("raw:{list}") } else { encoded })
}

/// # Safety
/// `string` comes from `malloc`, ends with a zero and is not used again.
unsafe fn take_string(string: *mut c_char) -> String {
    // SAFETY: `string` is NUL-terminated and from `malloc`, and is copied before it is freed.
    unsafe {
        let text = CStr::from_ptr(string).to_string_lossy().into_owned();
        libc::free(string.cast());
        text
    }
}
