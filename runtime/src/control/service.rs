//! The process's one service thread, which accepts peers' requests and runs the watchdog. It runs
//! for as long as the process has a communicator.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use super::{CommShared, server, watchdog};
use crate::Result;
use crate::base::os::{forks, lock};
use crate::base::settings;
use crate::base::wait::Worker;
use crate::bootstrap::{Endpoint, Listener};

/// The communicators of the process, by key ID.
pub(super) type SharedByKey = Arc<Mutex<HashMap<u64, Arc<CommShared>>>>;

struct Service {
    endpoint: Endpoint,
    by_key: SharedByKey,
    forks: u32,
    _worker: Worker,
}

impl Service {
    fn shared() -> Result<Arc<Self>> {
        static RUNNING: Mutex<Weak<Service>> = Mutex::new(Weak::new());
        let mut running = lock(&RUNNING);
        if let Some(service) = running.upgrade().filter(|it| it.forks == forks()) {
            return Ok(service);
        }
        let service = Arc::new(Self::start()?);
        *running = Arc::downgrade(&service);
        Ok(service)
    }

    fn start() -> Result<Self> {
        let listener = Listener::open(&settings::network()?)?;
        let endpoint = listener.endpoint.clone();
        let by_key = SharedByKey::default();
        let (served, watched) = (Arc::clone(&by_key), Arc::clone(&by_key));
        let worker = Worker::start("rcx/service", move |tasks| {
            let find = move |name| {
                let shared = Arc::clone(lock(&served).get(&name)?);
                Some((*shared.secret.get()?, shared))
            };
            listener.serve(&tasks.spawner, find, async |stream, shared: Arc<CommShared>| {
                shared.while_open(server::serve(stream, &shared)).await;
            });
            tasks.spawner.spawn(watchdog::watch(watched, tasks.spawner.clone()));
        })?;
        Ok(Self { endpoint, by_key, forks: forks(), _worker: worker })
    }
}

/// Keeps a rank reachable through the service thread. Once it is dropped, peers find the rank gone.
pub(crate) struct ServiceRegistration {
    pub(crate) shared: Arc<CommShared>,
    service: Arc<Service>,
}

impl ServiceRegistration {
    pub(crate) fn new() -> Result<Self> {
        let (shared, service) = (Arc::new(CommShared::new()?), Service::shared()?);
        lock(&service.by_key).insert(shared.key_name, Arc::clone(&shared));
        Ok(Self { shared, service })
    }

    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.service.endpoint
    }

    /// False in a forked child, which has neither the thread nor the sockets.
    pub(crate) fn is_in_own_process(&self) -> bool {
        self.service.forks == forks()
    }
}

impl Drop for ServiceRegistration {
    fn drop(&mut self) {
        if self.is_in_own_process() {
            lock(&self.service.by_key).remove(&self.shared.key_name);
            self.shared.close();
        }
    }
}
