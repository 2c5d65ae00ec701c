//! One check from start to end: the conductor's orders and the hosts' answers, over their links.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use rcx_runtime::SocketConfig;

use super::conductor::Conductor;
use super::survey::Survey;
use crate::base::environment;
use crate::base::error::Result;
use crate::protocol::orders::{Briefing, Order};
use crate::protocol::{ToAgent, ToHead};
use crate::remote;
use crate::remote::links::Links;
use crate::spec::Host;

/// How a check is made.
#[derive(Clone)]
pub struct Terms {
    pub reach: remote::Settings,
    pub network: SocketConfig,
    /// Beyond what ranks inherit anyway.
    pub env: Vec<(OsString, OsString)>,
    pub wdir: PathBuf,
    pub is_deep: bool,
    pub checks_gpus: bool,
    pub gpu_timeout: Option<Duration>,
}

pub struct Run {
    conductor: Conductor,
    links: Links,
    /// The host of each link.
    hosts: Vec<usize>,
    host_timeout: Option<Duration>,
    start: Instant,
}

impl Terms {
    /// Shorter than a job's, since the answer is wanted now and a miss costs little.
    pub const HOST_TIMEOUT: Duration = Duration::from_secs(8);
    /// Starting a driver with many GPUs, and compiling the kernel for them, can take this long.
    pub const GPU_TIMEOUT: Duration = Duration::from_secs(30);

    fn briefing(&self) -> Briefing {
        let mut environment = environment::portable();
        environment.extend(self.env.iter().cloned());
        let inherited = |name: &str| {
            let (_, value) = environment.iter().rfind(|(key, _)| key == name)?;
            Some(value.to_str()?.trim().to_owned()).filter(|it| !it.is_empty())
        };
        // As the ranks of a job would read them.
        let SocketConfig { interface, ports } = self.network.clone();
        let network = SocketConfig {
            interface: interface.or(inherited("RCX_IFACE")).or(inherited("NCCL_SOCKET_IFNAME")),
            ports: ports.or_else(|| rcx_runtime::range(&inherited("RCX_PORTS")?)),
        };
        let (wdir, is_deep, gpu_timeout) =
            (self.wdir.clone().into(), self.is_deep, self.gpu_timeout);
        Briefing { environment, wdir, network, is_deep, gpu_timeout }
    }

    pub fn new(reach: remote::Settings, network: SocketConfig) -> Self {
        Self {
            reach,
            network,
            env: Vec::new(),
            wdir: env::current_dir().unwrap_or_default(),
            is_deep: false,
            checks_gpus: true,
            gpu_timeout: Some(Self::GPU_TIMEOUT),
        }
    }
}

/// Checks the hosts, to the end.
pub fn check(hosts: &[Host], terms: &Terms) -> Result<Survey> {
    remote::block_on(async {
        let mut run = Run::start(Survey::new(hosts.iter().map(|it| (it.clone(), false))), terms);
        while !run.survey().is_complete {
            run.step().await;
        }
        let survey = run.survey().clone();
        run.finish().await;
        Ok(survey)
    })
}

impl Run {
    pub fn start(mut survey: Survey, terms: &Terms) -> Self {
        survey.is_deep = terms.is_deep;
        let included = survey.hosts.iter().enumerate().filter(|(_, it)| !it.is_excluded);
        let (hosts, reached): (Vec<usize>, Vec<Host>) =
            included.map(|(index, record)| (index, record.host.clone())).unzip();
        let begin = Order::Begin(Box::new(terms.briefing()));
        let mut run = Self {
            conductor: Conductor::new(survey, &begin, terms.checks_gpus),
            links: Links::open(&reached, &terms.reach),
            hosts,
            host_timeout: terms.reach.timeout,
            start: Instant::now(),
        };
        run.send_orders();
        run
    }

    pub fn survey(&self) -> &Survey {
        &self.conductor.survey
    }

    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// Takes in one answer. Dropping the future loses nothing.
    pub async fn step(&mut self) {
        let (link, heard) = self.links.next().await;
        let host = self.hosts[link];
        self.conductor.survey.elapsed = self.elapsed();
        match heard {
            Ok(ToHead::Health(answer)) => self.conductor.hear(host, *answer, SystemTime::now()),
            Err(error) | Ok(ToHead::Failed(error)) => self.conductor.lose(host, error.to_string()),
            Ok(ToHead::Cancelled) => {
                self.conductor.lose(host, "the scheduler ended the job".into())
            }
            Ok(_) => {}
        }
        self.send_orders();
    }

    pub async fn finish(self) {
        self.links.finish().await;
    }

    fn send_orders(&mut self) {
        for (host, order) in self.conductor.take_orders() {
            let link = self.hosts.partition_point(|&it| it < host);
            self.links.to(link).send(&ToAgent::Health(Box::new(order), self.host_timeout));
        }
    }
}
