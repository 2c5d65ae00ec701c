//! Chooses PMI-1 or PMIx for this host's ranks, serves it, and passes fences to and from the head.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nix::poll::{PollFd, PollFlags};

use super::detect::{self, Family, PMIX_LIBRARY};
use super::pmi1::Pmi;
use super::pmix::{Message, Pmix};
use crate::agent::workspace::Workspace;
use crate::base::error::{Error, Result};
use crate::protocol::RankStart;
use crate::protocol::mpi::{Fence, Mode, MpiLayout, ToCoordinator};

#[derive(Default)]
pub struct Server {
    layout: MpiLayout,
    /// This host's ranks, ascending.
    ranks: Vec<u32>,
    service: Option<Service>,
    /// The last attempt's. Starting libpmix takes far longer than the rest of a restart.
    idle_pmix: Option<Pmix>,
    /// Whether a program links an MPI library.
    is_linked: bool,
    outbox: Vec<ToCoordinator>,
    /// What the ranks' MPI library has asked to be shown.
    pub messages: Vec<Message>,
}

enum Service {
    Pmi(Pmi),
    Pmix(Pmix),
}

/// What a rank's MPI library needs to know, which `RankEnv` turns into variables.
pub struct MpiRank {
    pub endpoint: Endpoint,
    pub rank: u32,
    pub size: u32,
    pub local_rank: usize,
    pub local_size: usize,
    /// The program links no MPI library, so one that it loads later may need the other protocol.
    pub is_guessed: bool,
}

pub enum Endpoint {
    /// The rank's end of its socket. Every child inherits it until it is dropped.
    Pmi(OwnedFd),
    Pmix {
        /// From libpmix, for finding the server.
        variables: Vec<(String, String)>,
        /// Where Open MPI is to keep its shared-memory files.
        directory: PathBuf,
        job_id: u64,
    },
}

impl Server {
    /// libpmix starts only once in a process, and is not trusted with another job after it has lost
    /// clients in the middle of their calls.
    pub fn is_reusable(&self) -> bool {
        !matches!(&self.service, Some(Service::Pmix(pmix)) if pmix.has_had_clients)
    }

    pub fn for_next_attempt(&mut self) -> Self {
        let idle_pmix = match self.service.take() {
            Some(Service::Pmix(pmix)) => Some(pmix),
            _ => self.idle_pmix.take(),
        };
        Self { idle_pmix, ..Self::default() }
    }

    pub fn set_layout(&mut self, layout: MpiLayout) {
        self.layout = layout;
    }

    /// Releases the ranks that wait in a fence which the head has completed.
    pub fn fenced(&mut self, fence: Fence) {
        match &mut self.service {
            Some(Service::Pmi(pmi)) => pmi.fenced(&fence),
            Some(Service::Pmix(pmix)) => pmix.fenced(fence),
            None => {}
        }
    }

    /// `programs` are the executables and arguments that `ranks` will run.
    pub fn start(
        &mut self,
        ranks: &[RankStart],
        programs: &[(&Path, &[OsString])],
        workspace: &Workspace,
    ) -> Result<()> {
        let (mode, host, env) = (self.layout.mode, workspace.name(), workspace.env());
        self.ranks = ranks.iter().map(|it| it.rank).collect();
        if mode == Mode::None {
            return Ok(());
        }
        let linked = programs.iter().map(|(executable, _)| detect::linked(executable, env)).max();
        let linked = linked.unwrap_or(Family::Unknown);
        self.is_linked = linked != Family::Unknown;
        self.outbox.extend(self.is_linked.then_some(ToCoordinator::Expected));
        let has_script =
            programs.iter().any(|(file, arguments)| detect::is_script(file, arguments));
        let family = match (mode, linked) {
            (Mode::Pmi, Family::Pmix(_)) => return Err(wrong_mode(host, "pmi", "pmix")),
            (Mode::Pmix, Family::Pmi) => return Err(wrong_mode(host, "pmix", "pmi")),
            (Mode::Pmix, Family::Unknown) => match detect::on_the_path(env) {
                found @ Family::Pmix(_) => found,
                _ => Family::Pmix(PMIX_LIBRARY.into()),
            },
            (Mode::Auto, Family::Unknown) if has_script => detect::on_the_path(env),
            (_, linked) => linked,
        };
        if let Family::Pmix(library) = family {
            let server = self.idle_pmix.take().filter(|it| it.library == library);
            let server = server.map_or_else(|| Pmix::start(&library, &self.layout, ranks), Ok);
            match server.and_then(|it| it.serve(&self.layout, ranks)) {
                Ok(pmix) => self.service = Some(Service::Pmix(pmix)),
                // The script may not use MPI at all. If it does, `RankEnv` makes its MPI fail with
                // the remedy.
                Err(_) if mode == Mode::Auto && !self.is_linked => {}
                Err(error) => {
                    return Err(Error::launch(format!(
                        "the program needs a PMIx server, and none can start on {host}: {error}\n\
                         Install {PMIX_LIBRARY} there. Without it each rank would run as a job of its own."
                    )));
                }
            }
        }
        if self.service.is_none() {
            let pmi = Pmi::new(&self.layout, self.ranks.len());
            let pmi =
                pmi.map_err(|error| Error::launch(format!("cannot serve PMI on {host}: {error}")))?;
            self.service = Some(Service::Pmi(pmi));
        }
        Ok(())
    }

    /// Registers a rank that is about to be spawned. `None` under `--mpi none`.
    pub fn admit(&mut self, rank: u32) -> io::Result<Option<MpiRank>> {
        let endpoint = match &mut self.service {
            None => return Ok(None),
            Some(Service::Pmi(pmi)) => Endpoint::Pmi(pmi.admit(rank)?),
            Some(Service::Pmix(pmix)) => Endpoint::Pmix {
                variables: pmix.variables(rank)?,
                directory: pmix.directory.path().into(),
                job_id: self.layout.id,
            },
        };
        Ok(Some(MpiRank {
            endpoint,
            rank,
            size: self.layout.size(),
            local_rank: self.ranks.partition_point(|&other| other < rank),
            local_size: self.ranks.len(),
            is_guessed: !self.is_linked,
        }))
    }

    pub fn interest(&self) -> Option<PollFd<'_>> {
        let wakeup = match self.service.as_ref()? {
            Service::Pmi(pmi) => pmi.wakeup(),
            Service::Pmix(pmix) => pmix.wakeup(),
        };
        Some(PollFd::new(wakeup, PollFlags::POLLIN))
    }

    /// Answers the ranks, and returns the messages for the head.
    pub fn pump(&mut self) -> impl Iterator<Item = ToCoordinator> {
        match &mut self.service {
            Some(Service::Pmi(pmi)) => pmi.pump(&self.layout, &mut self.outbox),
            Some(Service::Pmix(pmix)) => pmix.pump(&mut self.outbox, &mut self.messages),
            None => {}
        }
        self.outbox.drain(..)
    }
}

fn wrong_mode(host: &str, given: &str, needed: &str) -> Error {
    Error::usage(format!(
        "the program's MPI on {host} does not start through --mpi {given}, so each rank would run \
         as a job of its own.\nUse --mpi {needed}, or leave the option out."
    ))
}
