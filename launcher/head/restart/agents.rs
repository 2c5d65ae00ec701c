//! Gives each attempt its agents: those of the last attempt if all are idle and the hosts are the
//! same, which spares the logins, and otherwise new ones.

use tokio::task::coop::unconstrained;

use crate::head::Head;
use crate::protocol::{AgentId, SetupRequest, ToHead};
use crate::remote::pool::{AgentEvent, AgentPool};
use crate::spec::Host;
use crate::supervise::{HostState, JobState};

/// The last attempt's agents, between two attempts.
pub struct IdleAgents {
    agents: AgentPool,
    hosts: Vec<Host>,
    /// How many of the first hosts had ranks. The others' agents have exited.
    used: usize,
}

impl IdleAgents {
    /// Takes what the agents have sent since the attempt, and returns whether all are still there.
    async fn are_well(&mut self) -> bool {
        loop {
            tokio::select! {
                biased;
                // Tokio's budget would end this before the queue is empty.
                (_, event) = unconstrained(self.agents.next()) => {
                    if !matches!(event, AgentEvent::Message(ToHead::Run(_) | ToHead::Io(_))) {
                        return false;
                    }
                }
                () = async {} => return true,
            }
        }
    }
}

impl Head<'_> {
    /// New agents take over what the job saved in the scratch directories of earlier ones.
    pub async fn open_agents(&mut self) -> AgentPool {
        self.restarts.began = self.clock.now();
        if let Some(mut idle) = self.restarts.idle_agents.take() {
            if idle.hosts[..idle.used] == self.job.hosts && idle.are_well().await {
                idle.agents.broadcast(SetupRequest::Reset);
                return idle.agents;
            }
            self.close_agents(idle.agents, &idle.hosts).await;
        }
        let (agents, hosts) = (AgentPool::open(&self.job.hosts, &self.job.remote), &self.job.hosts);
        for (index, host, agent) in self.restarts.earlier_agents.iter().rev() {
            // The host that has taken another's place may share its cache.
            let same_place = hosts.get(*index).map(|_| *index);
            let own = same_place.filter(|&it| hosts[it].is(host));
            let own = own.or_else(|| hosts.iter().position(|it| it.is(host)));
            own.or(same_place).inspect(|&it| agents.to(it).send(SetupRequest::Inherit(*agent)));
        }
        agents
    }

    /// Keeps an attempt's agents or closes their connections, and notes whose ranks may live on.
    pub async fn put_away_agents(&mut self, agents: AgentPool, job_state: &JobState) {
        let hosts = self.job.hosts.clone();
        let lease = |&(host, id): &(usize, AgentId)| {
            let end = agents.lease_end(host)?;
            // A host without ranks counts as done from the start.
            (job_state.hosts[host].state != HostState::Done).then_some((end, (host, id)))
        };
        let leases: Vec<_> = agents.ids.iter().filter_map(lease).collect();
        let last = leases.iter().max_by_key(|it| it.0).filter(|_| self.has_leases());
        self.restarts.old_ranks_stop = last.map(|&(end, (host, _))| (end, hosts[host].to_string()));
        self.restarts.cut_off = leases.into_iter().map(|(_, agent)| agent).collect();

        let used = job_state.ranks.iter().map(|rank| rank.host + 1).max().unwrap_or_default();
        if used > 0 && job_state.hosts[..used].iter().all(|it| it.is_idle && it.error.is_none()) {
            self.restarts.idle_agents = Some(IdleAgents { agents, hosts, used });
        } else {
            self.close_agents(agents, &hosts).await;
        }
    }

    pub async fn close_idle_agents(&mut self) {
        if let Some(IdleAgents { agents, hosts, .. }) = self.restarts.idle_agents.take() {
            self.close_agents(agents, &hosts).await;
        }
    }

    async fn close_agents(&mut self, agents: AgentPool, hosts: &[Host]) {
        let with_host = |&(index, id): &(usize, AgentId)| (index, hosts[index].clone(), id);
        self.restarts.earlier_agents.extend(agents.ids.iter().map(with_host));
        agents.finish().await;
    }
}
