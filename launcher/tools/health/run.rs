//! Runs one health check: sends the scheduler's requests through the agent pool, and feeds it the
//! results.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use rcx_runtime::SocketConfig;

use super::measurements::Measurements;
use super::scheduler::Scheduler;
use crate::base::environment;
use crate::base::error::Result;
use crate::protocol::ToHead;
use crate::protocol::checks::{CheckConfig, CheckRequest};
use crate::remote;
use crate::remote::pool::{AgentEvent, AgentPool};
use crate::spec::{Gpus, Host, Job, RemoteOptions, Timeout};

/// The options of one health check.
#[derive(Clone)]
pub struct HealthOptions {
    pub remote: RemoteOptions,
    pub network: SocketConfig,
    /// The `-x` variables of the job that is being checked.
    pub env: Vec<(OsString, OsString)>,
    pub wdir: PathBuf,
    pub is_deep: bool,
    pub checks_gpus: bool,
    pub gpu_timeout: Option<Duration>,
}

pub struct Run {
    scheduler: Scheduler,
    agents: AgentPool,
    /// The host of each agent.
    hosts: Vec<usize>,
    start: Instant,
}

impl HealthOptions {
    /// Shorter than a job's, since the user is waiting and a false alarm costs little.
    pub const HOST_TIMEOUT: Duration = Duration::from_secs(8);
    /// Starting a driver with many GPUs, and compiling the kernel for them, can take this long.
    pub const GPU_TIMEOUT: Duration = Duration::from_secs(30);

    fn config(&self) -> CheckConfig {
        let mut environment = environment::portable();
        environment.extend(self.env.iter().cloned());
        let inherited = |name: &str| {
            let (_, value) = environment.iter().rfind(|(key, _)| key == name)?;
            Some(value.to_str()?.trim().to_owned()).filter(|it| !it.is_empty())
        };
        // Resolve the interface and ports as the ranks of a job would.
        let SocketConfig { interface, ports } = self.network.clone();
        let network = SocketConfig {
            interface: interface.or(inherited("RCX_IFACE")).or(inherited("NCCL_SOCKET_IFNAME")),
            ports: ports.or_else(|| rcx_runtime::range(&inherited("RCX_PORTS")?)),
        };
        let (wdir, is_deep, gpu_timeout) =
            (self.wdir.clone().into(), self.is_deep, self.gpu_timeout);
        CheckConfig { environment, wdir, network, is_deep, gpu_timeout }
    }

    /// `host_timeout` is the flag's value, if the user gave it.
    pub fn for_job(job: &Job, network: &SocketConfig, host_timeout: Option<Timeout>) -> Self {
        let mut remote = job.remote.clone();
        remote.timeout = host_timeout.map_or(Some(Self::HOST_TIMEOUT), |it| it.0);
        Self {
            env: job.env.clone(),
            wdir: job.wdir.clone(),
            checks_gpus: job.gpus != Gpus::None,
            ..Self::new(remote, network.clone())
        }
    }

    pub fn new(remote: RemoteOptions, network: SocketConfig) -> Self {
        Self {
            remote,
            network,
            env: Vec::new(),
            wdir: env::current_dir().unwrap_or_default(),
            is_deep: false,
            checks_gpus: true,
            gpu_timeout: Some(Self::GPU_TIMEOUT),
        }
    }
}

/// Runs a whole check.
pub fn check(hosts: &[Host], options: &HealthOptions) -> Result<Measurements> {
    let measurements = Measurements::new(hosts.iter().map(|it| (it.clone(), false)));
    remote::block_on(async { Ok(Run::start(measurements, options).complete().await) })
}

impl Run {
    pub fn start(mut measurements: Measurements, options: &HealthOptions) -> Self {
        measurements.is_deep = options.is_deep;
        let included = measurements.hosts.iter().enumerate().filter(|(_, it)| !it.is_excluded);
        let (hosts, reached): (Vec<usize>, Vec<Host>) =
            included.map(|(index, record)| (index, record.host.clone())).unzip();
        let begin = CheckRequest::Begin(Box::new(options.config()));
        let mut run = Self {
            scheduler: Scheduler::new(measurements, &begin, options.checks_gpus),
            agents: AgentPool::open(&reached, &options.remote),
            hosts,
            start: Instant::now(),
        };
        run.send_requests();
        run
    }

    pub fn measurements(&self) -> &Measurements {
        &self.scheduler.measurements
    }

    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// Waits for one event from an agent and handles it. It is cancel-safe.
    pub async fn step(&mut self) {
        let (agent, event) = self.agents.next().await;
        let host = self.hosts[agent];
        self.scheduler.measurements.elapsed = self.elapsed();
        match event {
            AgentEvent::Message(ToHead::Check(result)) => {
                self.scheduler.handle(host, *result, SystemTime::now())
            }
            AgentEvent::Message(ToHead::Failed(error)) | AgentEvent::Lost(error) => {
                self.scheduler.lose(host, error.to_string())
            }
            AgentEvent::Message(ToHead::Cancelled) => {
                self.scheduler.lose(host, "the scheduler ended the job".into())
            }
            AgentEvent::Message(_) | AgentEvent::Silent(_) => {}
        }
        self.send_requests();
    }

    pub async fn complete(mut self) -> Measurements {
        while !self.measurements().is_complete {
            self.step().await;
        }
        let measurements = self.measurements().clone();
        self.finish().await;
        measurements
    }

    pub async fn finish(self) {
        self.agents.finish().await;
    }

    fn send_requests(&mut self) {
        for (host, request) in self.scheduler.take_requests() {
            let agent = self.hosts.partition_point(|&it| it < host);
            self.agents.to(agent).send(request);
        }
    }
}
