//! The rendezvous behind `ncclGetUniqueId`, each of which serves one communicator.
//!
//! Many programs make an ID on every rank and use only rank 0's, and an ID never expires. So all of
//! a process's open IDs share one thread and one port, which end with the last of them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::future::poll_fn;
use std::process;
use std::rc::Rc;
use std::sync::{Arc, Mutex, Weak};
use std::task::Poll;

use super::id::rendezvous_key;
use super::rendezvous::RootState;
use super::{Endpoint, Key, Listener, Secret, UniqueId};
use crate::base::os::{lock, random_bytes};
use crate::base::settings;
use crate::base::wait::{Doorbell, Tasks, Worker};
use crate::{Result, SocketConfig};

/// The running servers. There are several only if the settings or the host's addresses have
/// changed.
static SERVERS: Mutex<Vec<Server>> = Mutex::new(Vec::new());

struct Server {
    /// The owner's PID. A forked child has a copy of the server, but not its thread.
    process: u32,
    network: SocketConfig,
    endpoint: Endpoint,
    /// The reference is weak, because the server's thread owns the IDs.
    ids: Weak<OpenIds>,
    _worker: Worker,
}

struct OpenIds {
    /// The open IDs' secrets, by key ID. Once the map is empty it stays so, and the thread ends.
    secrets: Mutex<HashMap<u64, Secret>>,
    closed: Doorbell,
}

impl UniqueId {
    /// Opens a rendezvous in this process for one communicator. It closes once all ranks have
    /// joined.
    pub fn new() -> Result<Self> {
        let (network, key) = (settings::network()?, rendezvous_key(random_bytes()?));
        let addresses = network.addresses()?;
        let mut servers = lock(&SERVERS);
        servers.retain(Server::is_open);
        let suits = |it: &&Server| it.network == network && it.endpoint.addresses == addresses;
        if let Some(server) = servers.iter().filter(suits).find(|server| server.add(&key)) {
            return Ok(Self::encode(key.secret, server.endpoint.clone()));
        }
        let server = Server::start(network, &key)?;
        let id = Self::encode(key.secret, server.endpoint.clone());
        servers.push(server);
        Ok(id)
    }

    /// Closes the rendezvous of an ID that will not be used.
    pub fn close_if_made_here(&self) {
        let Ok((key, _)) = self.decode() else { return };
        lock(&SERVERS).retain(|server| {
            server.own_ids().inspect(|ids| ids.close(key.name));
            server.is_open()
        });
    }
}

impl Server {
    fn start(network: SocketConfig, first: &Key) -> Result<Self> {
        let listener = Listener::open(&network)?;
        let secrets = Mutex::new(HashMap::from([(first.name, first.secret)]));
        let shared = Arc::new(OpenIds { secrets, closed: Doorbell::new()? });
        let (endpoint, ids) = (listener.endpoint.clone(), Arc::downgrade(&shared));
        let worker = Worker::start("rcx/rendezvous", move |tasks| serve(listener, shared, tasks))?;
        Ok(Self { process: process::id(), network, endpoint, ids, _worker: worker })
    }

    fn own_ids(&self) -> Option<Arc<OpenIds>> {
        (self.process == process::id()).then(|| self.ids.upgrade())?
    }

    fn is_open(&self) -> bool {
        self.own_ids().is_some_and(|ids| !lock(&ids.secrets).is_empty())
    }

    /// Returns false if the server is ending.
    fn add(&self, key: &Key) -> bool {
        self.own_ids().is_some_and(|ids| {
            let mut secrets = lock(&ids.secrets);
            !secrets.is_empty() && secrets.insert(key.name, key.secret).is_none()
        })
    }
}

impl OpenIds {
    fn close(&self, name: u64) {
        if lock(&self.secrets).remove(&name).is_some() {
            self.closed.notify();
        }
    }
}

fn serve(listener: Listener, ids: Arc<OpenIds>, tasks: &Tasks) {
    // Only an ID that some rank has used has a state.
    let states: Rc<RefCell<HashMap<u64, Rc<RootState>>>> = Rc::default();
    tasks.spawner.spawn({
        let (ids, states, tasks) = (Arc::clone(&ids), Rc::clone(&states), tasks.clone());
        poll_fn(move |_| {
            ids.closed.listen();
            let secrets = lock(&ids.secrets);
            for (_, state) in states.borrow_mut().extract_if(|name, _| !secrets.contains_key(name))
            {
                state.close();
            }
            if secrets.is_empty() {
                tasks.stop();
            }
            Poll::Pending
        })
    });
    let (netns_id, own_tasks) = (listener.endpoint.netns_id, tasks.clone());
    let find = move |name: u64| {
        let secret = *lock(&ids.secrets).get(&name)?;
        let ids = Arc::clone(&ids);
        let new_state = || RootState::new(&own_tasks, netns_id, move || ids.close(name));
        Some((secret, Rc::clone(states.borrow_mut().entry(name).or_insert_with(new_state))))
    };
    listener.serve(&tasks.spawner, find, RootState::serve);
}
