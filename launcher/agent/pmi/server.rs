//! The agent's part: chooses a protocol, tells each rank how to find it, and serves it.

use std::ffi::OsString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::{env, io, thread};

use nix::poll::{PollFd, PollFlags};

use super::detect::{self, Family, PMIX_LIBRARY};
use super::pmi1::Pmi;
use super::pmix::Pmix;
use crate::base::error::{Error, Result};
use crate::protocol::EnvChanges;
use crate::protocol::mpi::{Fence, Mode, MpiLayout, ToCoordinator};

/// An MPI that finds no server of its kind runs each rank as a job of its own, and exits 0. These
/// values make it stop instead, with the remedy in its own error message. Scripts often choose
/// Open MPI's `pml` or `btl`, but never its `bml`, of which there is only one.
const STOPS_OPEN_MPI: (&str, &str) = ("OMPI_MCA_bml", "this_program_needs_rcx_run_--mpi_pmix");
const STOPS_MPICH: (&str, &str) = ("PMI_PORT", "this_program_needs_rcx_run_--mpi_pmi");

#[derive(Default)]
pub struct Server {
    layout: MpiLayout,
    /// This host's ranks, ascending.
    ranks: Vec<u32>,
    service: Option<Service>,
    /// What the programs link.
    is_linked: bool,
    outbox: Vec<ToCoordinator>,
}

enum Service {
    Pmi(Pmi),
    Pmix(Pmix),
}

impl Server {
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
        ranks: Vec<u32>,
        programs: &[(&Path, &[OsString])],
        host: &str,
    ) -> Result<()> {
        let mode = self.layout.mode;
        self.ranks = ranks;
        if mode == Mode::None {
            return Ok(());
        }
        let linked = programs.iter().map(|(executable, _)| detect::linked(executable)).max();
        let linked = linked.unwrap_or(Family::Unknown);
        self.is_linked = linked != Family::Unknown;
        self.outbox.extend(self.is_linked.then_some(ToCoordinator::Expected));
        let has_script =
            programs.iter().any(|(file, arguments)| detect::is_script(file, arguments));
        let family = match (mode, linked) {
            (Mode::Pmi, Family::Pmix(_)) => return Err(wrong_mode(host, "pmi", "pmix")),
            (Mode::Pmix, Family::Pmi) => return Err(wrong_mode(host, "pmix", "pmi")),
            (Mode::Pmix, Family::Unknown) => match detect::on_the_path() {
                found @ Family::Pmix(_) => found,
                _ => Family::Pmix(PMIX_LIBRARY.into()),
            },
            (Mode::Auto, Family::Unknown) if has_script => detect::on_the_path(),
            (_, linked) => linked,
        };
        if let Family::Pmix(library) = family {
            match Pmix::start(&library, &self.layout, &self.ranks) {
                Ok(pmix) => self.service = Some(Service::Pmix(pmix)),
                // The script may not use MPI at all, and is stopped if it does.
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

    /// Adds the rank's variables. The descriptor must stay open until the rank has been spawned,
    /// and no longer.
    pub fn admit(&mut self, rank: u32, changes: &mut EnvChanges) -> io::Result<Option<OwnedFd>> {
        let (size, local_size) = (self.layout.size(), self.ranks.len());
        let local_rank = self.ranks.partition_point(|&other| other < rank);
        let mut set = |name: &str, value: &dyn ToString| {
            changes.push((name.into(), Some(value.to_string().into())))
        };
        let may_be_other_kind = size > 1 && !self.is_linked;
        match &mut self.service {
            None => Ok(None),
            Some(Service::Pmi(pmi)) => {
                let socket = pmi.admit(rank)?;
                set("PMI_FD", &socket.as_raw_fd());
                set("PMI_RANK", &rank);
                set("PMI_SIZE", &size);
                set("MPI_LOCALRANKID", &local_rank);
                set("MPI_LOCALNRANKS", &local_size);
                if may_be_other_kind {
                    set(STOPS_OPEN_MPI.0, &STOPS_OPEN_MPI.1);
                }
                Ok(Some(socket))
            }
            Some(Service::Pmix(pmix)) => {
                pmix.variables(rank)?.iter().for_each(|(name, value)| set(name, value));
                set("OMPI_COMM_WORLD_RANK", &rank);
                set("OMPI_COMM_WORLD_SIZE", &size);
                set("OMPI_COMM_WORLD_LOCAL_RANK", &local_rank);
                set("OMPI_COMM_WORLD_NODE_RANK", &local_rank);
                set("OMPI_COMM_WORLD_LOCAL_SIZE", &local_size);
                if may_be_other_kind {
                    set(STOPS_MPICH.0, &STOPS_MPICH.1);
                }
                let settings = open_mpi_settings(&self.layout, pmix.directory.path(), local_size);
                let unset = settings.iter().filter(|(name, _)| env::var_os(name).is_none());
                unset.for_each(|(name, value)| set(name, value));
                Ok(None)
            }
        }
    }

    pub fn interest(&self) -> Option<PollFd<'_>> {
        let wakeup = match self.service.as_ref()? {
            Service::Pmi(pmi) => pmi.wakeup(),
            Service::Pmix(pmix) => pmix.wakeup(),
        };
        Some(PollFd::new(wakeup, PollFlags::POLLIN))
    }

    /// Answers the ranks, and returns what the head must hear.
    pub fn pump(&mut self) -> impl Iterator<Item = ToCoordinator> {
        match &mut self.service {
            Some(Service::Pmi(pmi)) => pmi.pump(&self.layout, &mut self.outbox),
            Some(Service::Pmix(pmix)) => pmix.pump(&mut self.outbox),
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

/// What mpirun would tell Open MPI. The user's own values win.
fn open_mpi_settings(
    layout: &MpiLayout,
    directory: &Path,
    local_size: usize,
) -> [(&'static str, String); 8] {
    let is_crowded = thread::available_parallelism().is_ok_and(|cpus| local_size > cpus.get());
    let directory = directory.display().to_string();
    [
        // Version 4 takes any launcher that it does not know for none at all.
        ("OMPI_MCA_schizo", "ompi".into()),
        ("OMPI_MCA_ess", "pmi".into()),
        ("OMPI_MCA_orte_bound_at_launch", "1".into()),
        ("OMPI_MCA_orte_precondition_transports", format!("{0:016x}-{0:016x}", layout.id)),
        ("OMPI_MCA_mpi_oversubscribe", u8::from(is_crowded).to_string()),
        ("OMPI_MCA_btl_vader_backing_directory", directory.clone()),
        ("OMPI_MCA_btl_sm_backing_directory", directory),
        // The other stores need the very same version of libpmix on both sides.
        ("PMIX_MCA_gds", "hash".into()),
    ]
}
