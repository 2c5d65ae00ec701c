//! One communicator's handle on the proxy, through which the GPU executor connects its network
//! FIFOs.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::ProxyFifos;
use super::large::{LargeMessages, UserBuffer};
use super::stripe::Stripe;
use super::threads::{CommStripes, Proxy};
use crate::base::os::lock;
use crate::base::settings;
use crate::control::CommShared;
use crate::transport::NetTransport;
use crate::types::channel::{Lane, NetFifoId, Traffic};
use crate::{Error, Result, Signature};

/// More threads than this no longer speed up TCP.
const MOST_THREADS: u32 = 8;

/// Dropping it closes the communicator's connections.
pub(crate) struct ProxyClient {
    proxy: Arc<Proxy>,
    transport: Arc<dyn NetTransport>,
    comm: Arc<CommStripes>,
    status: Arc<ProxyStatus>,
    large: Mutex<HashMap<Lanes, Arc<LargeMessages>>>,
}

/// Names an eager lane and its direct one by their peer, whether they send, and their traffic.
type Lanes = (u32, bool, Traffic);

/// What the proxy has seen, for the watchdog.
#[derive(Default)]
pub(crate) struct ProxyStatus {
    has_progressed: AtomicBool,
    /// The peers that have connected to this rank, and those of them that have closed a connection.
    senders: Mutex<[HashSet<u32>; 2]>,
    failure: OnceLock<(u32, String)>,
    comm: OnceLock<Weak<CommStripes>>,
    is_withdrawn: AtomicBool,
}

impl ProxyClient {
    /// `may_be_running` is false only if no kernel can run before [`Self::wake`] is called.
    pub(crate) fn new(
        shared: &CommShared,
        status: Arc<ProxyStatus>,
        may_be_running: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Result<Self> {
        // One core is left to the program's own thread.
        let spare_cores = shared.peers().cores_per_rank.saturating_sub(1).clamp(1, MOST_THREADS);
        let proxy = Proxy::shared(
            settings::proxy_threads()?.unwrap_or(spare_cores),
            shared.peers().cores_per_rank,
        )?;
        let transport = shared.rdma.get().cloned().unwrap_or_else(|| Arc::clone(proxy.tcp()) as _);
        shared.attach_transport(Arc::clone(&transport));
        let comm = Arc::new(CommStripes {
            stripes: Mutex::default(),
            uses_tcp: shared.rdma.get().is_none(),
            may_be_running: Box::new(may_be_running),
        });
        proxy.add(&comm);
        status.comm.get_or_init(|| Arc::downgrade(&comm));
        Ok(Self { proxy, transport, comm, status, large: Mutex::default() })
    }

    /// For example "TCP, by up to 3 proxy threads".
    pub(crate) fn describe(&self) -> String {
        if !self.comm.uses_tcp {
            return self.transport.name();
        }
        let threads = self.proxy.threads();
        let unit = if threads == 1 { "thread" } else { "threads" };
        format!("{}, by up to {threads} proxy {unit}", self.transport.name())
    }

    /// Connects FIFOs that the kernel fills. It waits for the peer's service thread, but not for
    /// the peer's own call.
    pub(crate) async fn send(
        &self,
        shared: &CommShared,
        call: Option<Signature>,
        (peer, id): (u32, NetFifoId),
        fifos: &ProxyFifos,
    ) -> Result<()> {
        let comms = shared.connector(call).connect_net(&*self.transport, peer, id).await?;
        let stripes = Stripe::senders(fifos, peer, comms, &self.status);
        let stripes = stripes.map_err(|cause| Error::system("register memory", cause))?;
        self.add((peer, true, id.traffic), fifos, stripes);
        Ok(())
    }

    /// Fills these FIFOs from the peer's, once it has connected them.
    pub(crate) fn receive(
        &self,
        shared: &CommShared,
        (peer, id): (u32, NetFifoId),
        fifos: &ProxyFifos,
    ) {
        let stripes = (0..id.shape.connections()).map(|index| {
            let accepts = shared.net_accepts();
            let accept = Box::new(move || accepts.take(peer, id, index));
            Stripe::receiver(fifos, peer, index, accept, &self.status)
        });
        self.add((peer, false, id.traffic), fifos, stripes.collect());
    }

    /// A direct lane comes after its eager one.
    fn add(&self, lanes: Lanes, fifos: &ProxyFifos, mut stripes: Vec<Stripe>) {
        if fifos.shape.lane != Lane::Only {
            let mut all = lock(&self.large);
            let large = all.entry(lanes).or_insert_with(|| LargeMessages::new(fifos));
            stripes.iter_mut().for_each(|it| it.join(large));
        }
        lock(&self.comm.stripes).extend(stripes.into_iter().map(|it| Arc::new(Mutex::new(it))));
        self.proxy.note_new_stripes();
    }

    /// Returns the ticket of a large message at this address of the buffer. Messages are enqueued
    /// in the order of their tickets, and never replayed.
    pub(crate) fn ticket_for(&self, lanes: Lanes, buffer: Arc<UserBuffer>, address: u64) -> u16 {
        lock(&self.large)[&lanes].ticket_for(buffer, address)
    }

    /// Wakes the proxy. Call it before a launch, once `may_be_running` returns true.
    pub(crate) fn wake(&self) {
        self.proxy.wake();
    }

    /// Closes the receiving ends, so that no peer finds data [unsent](Self::unsent_to) to this
    /// rank.
    pub(crate) fn stop_receiving(&self) {
        if self.comm.uses_tcp {
            lock(&self.comm.stripes).iter().for_each(|it| lock(it).close_unless_sending());
        }
    }

    /// Returns a peer that has had no room yet for all that was sent to it.
    pub(crate) fn unsent_to(&self) -> Option<u32> {
        let unsent = |stripe: &Stripe| stripe.has_unsent().then_some(stripe.peer);
        lock(&self.comm.stripes).iter().find_map(|it| unsent(&lock(it)))
    }
}

impl Drop for ProxyClient {
    fn drop(&mut self) {
        lock(&self.comm.stripes).iter().for_each(|it| lock(it).close());
        self.proxy.remove(&self.comm);
    }
}

impl ProxyStatus {
    /// Returns whether bytes have moved since the last time.
    pub(crate) fn take_progress(&self) -> bool {
        self.has_progressed.swap(false, Ordering::Relaxed)
    }

    /// Whether data from the peer may still be on its way, even if the peer has gone.
    pub(crate) fn is_connected_from(&self, peer: u32) -> bool {
        let [accepted, closed] = &*lock(&self.senders);
        accepted.contains(&peer) && !closed.contains(&peer)
    }

    /// Returns the peer whose connection broke first, and how.
    pub(crate) fn failure(&self) -> Option<(u32, String)> {
        self.failure.get().cloned()
    }

    /// Once this returns, no adapter uses the program's memory for this communicator. Call it before
    /// kernels are told to give up.
    pub(crate) fn withdraw_buffers(&self) {
        // A stripe reads this under its lock.
        self.is_withdrawn.store(true, Ordering::Relaxed);
        if let Some(comm) = self.comm.get().and_then(Weak::upgrade) {
            lock(&comm.stripes).iter().for_each(|it| lock(it).withdraw());
        }
    }

    pub(super) fn is_withdrawn(&self) -> bool {
        self.is_withdrawn.load(Ordering::Relaxed)
    }

    pub(super) fn note_progress(&self) {
        // A store would take the cache line from the other threads each time.
        if !self.has_progressed.load(Ordering::Relaxed) {
            self.has_progressed.store(true, Ordering::Relaxed);
        }
    }

    pub(super) fn note_accepted(&self, peer: u32) {
        lock(&self.senders)[0].insert(peer);
    }

    pub(super) fn note_closed(&self, peer: u32) {
        lock(&self.senders)[1].insert(peer);
    }

    pub(super) fn note_failure(&self, peer: u32, cause: &io::Error) {
        self.failure.get_or_init(|| (peer, cause.to_string()));
    }
}
