//! The rank that benches/launch_scale.py runs under `rcx run`. Each host's first rank joins the
//! rendezvous for all of that host's ranks, and the others only report.

use rcx_runtime::simulation::join_as_host;

fn main() {
    let number = |name| -> u32 { std::env::var(name).expect(name).parse().expect(name) };
    let rank = number("RCX_RANK");
    let served_by_root = match number("RCX_LOCAL_RANK") {
        0 => join_as_host(rank..rank + number("RCX_LOCAL_SIZE"), number("RCX_SIZE")),
        _ => 0,
    };
    println!("rank {rank} served {served_by_root}");
}
