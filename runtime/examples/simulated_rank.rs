//! The rank that benches/launch_scale.py runs under `rcx run`. Each host's first rank joins the
//! rendezvous for all of that host's ranks, and the others only report.
//!
//! With a number of hosts as its argument, it is a rendezvous and that many hosts of 16 ranks.

use rcx_runtime::simulation::{join_as_host, join_as_job};
use rcx_runtime::{Rendezvous, SocketConfig};

fn main() {
    if let Some(hosts) = std::env::args().nth(1) {
        let network = SocketConfig { interface: Some("=lo".into()), ports: None };
        let rendezvous = Rendezvous::open(&network).expect("the rendezvous opens");
        let parents = join_as_job(&rendezvous.id(), hosts.parse().expect("it is a number"), 16);
        return println!("served {}", parents.iter().filter(|it| it.is_none()).count());
    }
    let number = |name| -> u32 { std::env::var(name).expect(name).parse().expect(name) };
    let rank = number("RCX_RANK");
    let is_served_by_root = number("RCX_LOCAL_RANK") == 0
        && join_as_host(rank..rank + number("RCX_LOCAL_SIZE"), number("RCX_SIZE"));
    println!("rank {rank} served {}", u8::from(is_served_by_root));
}
