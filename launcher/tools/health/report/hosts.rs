//! Renders the host list of `--write-hosts`, which rcx reads back as the same hosts.

use crate::spec::Host;

pub fn list<'a>(hosts: impl Iterator<Item = &'a Host>) -> String {
    hosts.map(line).collect()
}

fn line(host: &Host) -> String {
    // This machine's hostname may contain characters that a host list does not allow.
    let is_plain = host.name.bytes().all(|it| it.is_ascii_alphanumeric() || b"._-".contains(&it));
    let mut line =
        if host.is_local() && !is_plain { "localhost".into() } else { host.name.clone() };
    line.extend(host.slots.map(|it| format!(" slots={it}")));
    line.extend(host.max_slots.map(|it| format!(" max_slots={it}")));
    line.extend(host.user.iter().map(|it| format!(" user={it}")));
    line.extend(host.port.map(|it| format!(" port={it}")));
    line + "\n"
}
