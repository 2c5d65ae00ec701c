//! Tells which hosts would take the job's checkpoints with them if they left it, because the hosts
//! that would take over do not see their working directory.

use std::cell::RefCell;

use crate::base::os;
use crate::files::sharing::Sharing;
use crate::head::setup::prepare_agents;
use crate::protocol::Prepare;
use crate::remote::pool::AgentPool;
use crate::spec::{Host, Job};

/// The working directories of the last attempt that started ranks.
#[derive(Default)]
pub struct Storage(RefCell<Directories>);

/// Each is a [`Sharing::id`], and all are from one look.
#[derive(Clone, Default)]
struct Directories {
    head: Option<u64>,
    hosts: Vec<(Host, Option<u64>)>,
}

impl Directories {
    fn of(&self, host: &Host) -> Option<u64> {
        self.hosts.iter().find(|(it, _)| it.is(host)).and_then(|&(_, id)| id)
    }

    /// If any host fails, nothing is known.
    async fn look(job: &Job, hosts: Vec<Host>) -> Self {
        let token = os::random();
        let head = Sharing::look(&job.wdir, token);
        let wdir = Some(job.wdir.clone().into());
        let prepare = Prepare { wdir, sharing_token: Some(token), ..Prepare::default() };
        let mut agents = AgentPool::open(&hosts, &job.remote);
        let answers = prepare_agents(&mut agents, hosts.len(), prepare, None).await;
        agents.finish().await;
        let ids = answers.unwrap_or_default().into_iter().map(|it| it.wdir_id);
        Self { head: head.id, hosts: hosts.into_iter().zip(ids).collect() }
    }
}

impl Storage {
    pub fn note(&self, head: Option<u64>, hosts: Vec<(Host, Option<u64>)>) {
        self.0.replace(Directories { head, hosts });
    }

    /// Those of the `leaving` hosts whose directories are not known to be shared with all that may
    /// take over: the `spares`, or the other hosts of an elastic job.
    pub async fn unshared(
        &self,
        job: &Job,
        leaving: &[Host],
        lost: &[Host],
        spares: &[Host],
    ) -> Vec<Host> {
        let then = self.0.borrow().clone();
        let leaving: Vec<(&Host, u64)> =
            leaving.iter().filter_map(|it| Some((it, then.of(it)?))).collect();
        let remaining = || then.hosts.iter().filter(|(it, _)| !lost.iter().any(|lost| lost.is(it)));
        // A lost host cannot be asked, so the spares are compared with one that had its directory.
        let witness = |id| remaining().find(|(_, it)| *it == Some(id)).map(|(host, _)| host);
        let mut now = Directories::default();
        if !leaving.is_empty() && !spares.is_empty() {
            let mut hosts = spares.to_vec();
            for host in leaving.iter().filter_map(|&(_, id)| witness(id)) {
                if !hosts.iter().any(|it| it.is(host)) {
                    hosts.push(host.clone());
                }
            }
            now = Directories::look(job, hosts).await;
        }
        let is_shared = |id: u64| {
            let on_head = now.head.filter(|_| then.head == Some(id));
            let current = witness(id).and_then(|it| now.of(it)).or(on_head);
            spares.iter().all(|it| current.is_some() && now.of(it) == current)
                && (job.elastic.is_none() || remaining().all(|(_, it)| *it == Some(id)))
        };
        leaving.into_iter().filter(|&(_, id)| !is_shared(id)).map(|(it, _)| it.clone()).collect()
    }
}
