//! The process's one service thread, and what each rank shares with it.
//!
//! The thread accepts peers' links, answers their questions, and looks into waits that last.

mod failure;
mod farewell;
mod mismatch;
mod request;
mod roster;
mod station;
mod waiting;
mod watch;

pub(crate) use request::{Delivery, ask_for_members};
pub(crate) use roster::{Member, Roster};
pub(crate) use station::Station;
pub(crate) use waiting::{KernelReport, KernelWatch, Need, Waiting};

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use crate::Result;
use crate::base::os::{forks, lock};
use crate::base::settings;
use crate::base::wait::Worker;
use crate::bootstrap::{Endpoint, Listener};

/// By the name of their keys.
type Stations = Arc<Mutex<HashMap<u64, Arc<Station>>>>;

struct Service {
    endpoint: Endpoint,
    stations: Stations,
    forks: u32,
    _worker: Worker,
}

impl Service {
    /// The thread runs for as long as the process has a communicator.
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
        let stations = Stations::default();
        let (served, watched) = (Arc::clone(&stations), Arc::clone(&stations));
        let worker = Worker::start("rcx/service", move |tasks| {
            let find = move |name| {
                let station = Arc::clone(lock(&served).get(&name)?);
                Some((*station.secret.get()?, station))
            };
            listener.serve(&tasks.spawner, find, async |stream, station: Arc<Station>| {
                station.while_open(request::serve(stream, &station)).await;
            });
            tasks.spawner.spawn(watch::watch(watched, tasks.spawner.clone()));
        })?;
        Ok(Self { endpoint, stations, forks: forks(), _worker: worker })
    }
}

/// Keeps a station reachable. Once it is dropped, peers find the rank gone.
pub(crate) struct Presence {
    pub(crate) station: Arc<Station>,
    service: Arc<Service>,
}

impl Presence {
    pub(crate) fn new() -> Result<Self> {
        let (station, service) = (Arc::new(Station::new()?), Service::shared()?);
        lock(&service.stations).insert(station.key_name, Arc::clone(&station));
        Ok(Self { station, service })
    }

    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.service.endpoint
    }

    /// False in a forked child, which has neither the thread nor the sockets.
    pub(crate) fn is_in_own_process(&self) -> bool {
        self.service.forks == forks()
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        if self.is_in_own_process() {
            lock(&self.service.stations).remove(&self.station.key_name);
            self.station.close();
        }
    }
}
