//! How a host that `srun` started calls the head, and how each proves the job's secret to the
//! other.
//!
//! ```text
//! host: its nonce
//! head: its nonce, proof("head")
//! host: proof("host"), its name and a newline
//! ```

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use hmac::{Hmac, Mac};
use sha2::Sha256;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::base::error::{Error, Result};

pub const SECRET_VARIABLE: &str = "RCX_DIAL_SECRET";
const NODE_VARIABLE: &str = "SLURMD_NODENAME";
const TIMEOUT: Duration = Duration::from_secs(20);
const LONGEST_NAME: usize = 255;

type Nonce = [u8; 32];

pub fn random() -> io::Result<Nonce> {
    let mut bytes = [0; 32];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn proof(secret: &str, role: &str, hosts_nonce: &Nonce, heads_nonce: &Nonce) -> Hmac<Sha256> {
    let mac = Hmac::<Sha256>::new_from_slice(secret.as_bytes()).expect("HMAC takes any key");
    mac.chain_update(role).chain_update(hosts_nonce).chain_update(heads_nonce)
}

/// `rcx dial`: tries all of the head's addresses at once, and becomes the agent on the first.
pub fn main(addresses: Vec<SocketAddr>) -> Result<ExitCode> {
    let setting =
        |name: &str| env::var(name).map_err(|_| Error::usage(format!("{name} is not set")));
    let (secret, node) = (setting(SECRET_VARIABLE)?, setting(NODE_VARIABLE)?);
    let (report, attempts) = mpsc::channel();
    for address in addresses {
        let (report, secret) = (report.clone(), secret.clone());
        thread::spawn(move || report.send((address, call(address, &secret))).is_ok());
    }
    drop(report);
    let mut failures: Vec<String> = Vec::new();
    for (address, attempt) in attempts {
        let error = attempt.and_then(|(mut head, answer)| {
            head.write_all(&[&answer, node.as_bytes(), b"\n"].concat())?;
            become_agent(head)
        });
        failures.push(format!("{address}: {}", error.unwrap_or_else(|error| error)));
    }
    Err(Error::launch(format!("{node} cannot call the head ({})", failures.join("; "))))
}

/// Returns a connection to a head that has proven itself, and the proof that it expects.
fn call(address: SocketAddr, secret: &str) -> io::Result<(TcpStream, Vec<u8>)> {
    let mut head = TcpStream::connect_timeout(&address, TIMEOUT)?;
    head.set_nodelay(true)?;
    head.set_read_timeout(Some(TIMEOUT))?;
    let (ours, mut theirs, mut shown) = (random()?, [0; 32], [0; 32]);
    head.write_all(&ours)?;
    head.read_exact(&mut theirs).and_then(|()| head.read_exact(&mut shown))?;
    let verdict = proof(secret, "head", &ours, &theirs).verify_slice(&shown);
    verdict.map_err(|_| io::Error::other("something else answered"))?;
    head.set_read_timeout(None)?;
    Ok((head, proof(secret, "host", &ours, &theirs).finalize().into_bytes().to_vec()))
}

/// Execs the agent with `head` as its stdin and stdout. Returns only if that fails.
fn become_agent(head: TcpStream) -> io::Result<io::Error> {
    let head = OwnedFd::from(head);
    let mut agent = Command::new(env::current_exe()?);
    Ok(agent.arg("agent").env_remove(SECRET_VARIABLE).stdin(head.try_clone()?).stdout(head).exec())
}

/// The head's side of the handshake. Returns the node's name, or `None` if it lacks the secret.
pub async fn answer(host: &mut tokio::net::TcpStream, secret: &str) -> Option<String> {
    host.set_nodelay(true).ok()?;
    let (ours, mut theirs, mut shown) = (random().ok()?, [0; 32], [0; 32]);
    host.read_exact(&mut theirs).await.ok()?;
    let own_proof = proof(secret, "head", &theirs, &ours).finalize().into_bytes();
    host.write_all(&[&ours, &own_proof[..]].concat()).await.ok()?;
    host.read_exact(&mut shown).await.ok()?;
    proof(secret, "host", &theirs, &ours).verify_slice(&shown).ok()?;
    let mut name = String::new();
    while name.len() <= LONGEST_NAME {
        match host.read_u8().await.ok()? {
            b'\n' => return Some(name),
            byte => name.push(byte.into()),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn neither_side_trusts_one_that_lacks_the_secret() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        for (secret, spoils_proof, expected) in
            [("right", false, Some("n1")), ("right", true, None), ("wrong", false, None)]
        {
            let host = thread::spawn(move || {
                let (mut head, mut answer) = call(address, secret).ok()?;
                answer[0] ^= u8::from(spoils_proof);
                head.write_all(&[&answer[..], b"n1\n"].concat()).ok()
            });
            let (mut stream, _) = listener.accept().await.unwrap();
            assert_eq!(answer(&mut stream, "right").await.as_deref(), expected);
            assert_eq!(host.join().unwrap().is_some(), secret == "right");
        }
    }
}
