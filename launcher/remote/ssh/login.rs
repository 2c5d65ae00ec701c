//! Authenticates a libssh2 session: with ssh-agent's keys, then with key files.

use std::collections::HashMap;
use std::env;
use std::path::PathBuf;

use ssh2::{ErrorCode, MethodType, Session};

use super::SshError;
use super::config::Config;
use super::key::{KeyFile, PublicKey};
use super::policy::{self, KeyPolicy};

/// libssh2's codes for a key that the server does not want, and for a file that it cannot read.
const REFUSED: ErrorCode = ErrorCode::Session(-18);
const UNREADABLE: [ErrorCode; 2] = [ErrorCode::Session(-16), ErrorCode::Session(-48)];
const PASSPHRASE_TRIES: usize = 3;

/// The passphrases that the user has typed for each key file. An empty one skips the file.
pub type Passphrases = HashMap<PathBuf, Vec<String>>;

pub struct Refusal {
    /// The keys that were offered.
    tried: Vec<String>,
    /// The keys that must not be offered, each with the reason.
    withheld: Vec<String>,
    /// A key file whose passphrase is still to be asked for.
    pub locked: Option<PathBuf>,
    /// Whether the `ssh` command has a key or a method that libssh2 lacks and that needs no prompt.
    pub ssh_may_succeed: bool,
    pub takes_passwords: bool,
    takes_keys: bool,
}

pub fn log_in(session: &Session, config: &Config, typed: &Passphrases) -> Result<(), SshError> {
    let user = config.user();
    let paths = config.all("identityfile").iter().map(|it| config.path(it));
    let files: Vec<KeyFile> = paths.filter_map(KeyFile::read).collect();
    let mut refusal = Refusal {
        tried: Vec::new(),
        withheld: Vec::new(),
        locked: None,
        ssh_may_succeed: false,
        takes_passwords: false,
        takes_keys: true,
    };

    let offered = offer_agent_keys(session, config, &files, &mut refusal);
    for file in files.iter().filter(|file| file.is_private) {
        if session.authenticated() {
            break;
        }
        if file.certificate.is_some()
            || !file.public.as_ref().is_some_and(|it| offered.contains(it))
        {
            offer_file(session, config, file, typed, &mut refusal);
        }
    }
    // This also tries the method "none", which some servers accept.
    let methods =
        if session.authenticated() { "" } else { session.auth_methods(&user).unwrap_or("") };
    if session.authenticated() {
        return Ok(());
    }
    // The list is empty if the server has hung up.
    refusal.takes_keys = methods.is_empty() || methods.contains("publickey");
    let usable = |method: &str, key: &str| methods.contains(method) && config.is_on(key);
    refusal.ssh_may_succeed |=
        usable("gssapi", "gssapiauthentication") || usable("hostbased", "hostbasedauthentication");
    refusal.takes_passwords = usable("password", "passwordauthentication")
        || usable("keyboard-interactive", "kbdinteractiveauthentication");
    Err(SshError::Refused(refusal))
}

/// Returns the keys that it offered.
fn offer_agent_keys(
    session: &Session,
    config: &Config,
    files: &[KeyFile],
    refusal: &mut Refusal,
) -> Vec<PublicKey> {
    let socket = match config.get("identityagent").unwrap_or("SSH_AUTH_SOCK") {
        "none" => None,
        "SSH_AUTH_SOCK" => env::var_os("SSH_AUTH_SOCK").map(PathBuf::from),
        path => match path.strip_prefix('$').filter(|name| !name.starts_with('{')) {
            Some(variable) => env::var_os(variable).map(PathBuf::from),
            None => Some(config.path(path)),
        },
    };
    let open = || {
        let mut agent = session.agent().ok()?;
        agent.set_identity_path(&socket?).ok()?;
        agent.connect().and_then(|()| agent.list_identities()).ok()?;
        Some((agent.identities().ok()?, agent))
    };
    let Some((mut identities, agent)) = open() else { return Vec::new() };

    let certificates = files.iter().filter_map(|it| PublicKey::from_file(it.certificate.as_ref()?));
    let named: Vec<PublicKey> =
        files.iter().filter_map(|it| it.public.clone()).chain(certificates).collect();
    let is_named = |identity: &ssh2::PublicKey| named.iter().any(|key| key.0 == identity.blob());
    identities.retain(|identity| is_named(identity) || !config.is_on("identitiesonly"));
    // Servers allow only a few tries, so the keys that the configuration names go first.
    identities.sort_by_key(|identity| !is_named(identity));

    let mut offered: Vec<PublicKey> = Vec::new();
    for identity in identities {
        let (key, name) =
            (PublicKey(identity.blob().into()), format!("ssh-agent's {}", identity.comment()));
        if !admit(session, config, &key, &name, refusal) {
            continue;
        }
        let Err(error) = agent.userauth(&config.user(), &identity) else { break };
        refusal.ssh_may_succeed |= error.code() != REFUSED || key.kind().ends_with("@openssh.com");
        refusal.tried.push(name);
        offered.push(key);
    }
    offered
}

/// Returns whether the user's settings allow the key, and holds libssh2 to them for its signature.
fn admit(
    session: &Session,
    config: &Config,
    key: &PublicKey,
    name: &str,
    refusal: &mut Refusal,
) -> bool {
    let policy = KeyPolicy::new(config);
    if let Err(why) = policy.check(key) {
        refusal.withheld.push(format!("{name} {why}"));
        return false;
    }
    key.rsa_bits().is_none()
        || session.method_pref(MethodType::SignAlgo, &policy.rsa_algorithms(key).join(",")).is_ok()
}

fn offer_file(
    session: &Session,
    config: &Config,
    file: &KeyFile,
    typed: &Passphrases,
    refusal: &mut Refusal,
) {
    let (user, name) = (config.user(), file.path.display().to_string());
    let answers = typed.get(&file.path).map_or(&[][..], Vec::as_slice);
    let passphrase = answers.last().map(String::as_str);
    if policy::is_open_to_others(file) {
        return refusal
            .withheld
            .push(format!("{name} is open to other users (its mode must be 600)"));
    }
    if file.public.is_none() && KeyPolicy::new(config).has_limits() {
        refusal.ssh_may_succeed = true;
        return refusal.withheld.push(format!("{name} has no .pub file to show its type"));
    }
    if passphrase == Some("") {
        return;
    }
    let (mut is_tried, mut is_locked) = (false, false);
    for certificate in file.certificate.as_deref().map(Some).into_iter().chain([None]) {
        let key = certificate.map_or(file.public.clone(), PublicKey::from_file);
        if key.as_ref().is_some_and(|key| !admit(session, config, key, &name, refusal)) {
            continue;
        }
        is_tried = true;
        if file.is_encrypted && passphrase.is_none() {
            is_locked |= key.is_none_or(|key| is_wanted(session, &user, &key));
            continue;
        }
        let Err(error) = session.userauth_pubkey_file(&user, certificate, &file.path, passphrase)
        else {
            return;
        };
        is_locked = file.is_encrypted && UNREADABLE.contains(&error.code());
        refusal.ssh_may_succeed |=
            error.code() != REFUSED && !is_locked || file.certificate.is_some();
    }
    if is_locked && answers.len() < PASSPHRASE_TRIES {
        refusal.locked.get_or_insert(file.path.clone());
    } else if is_tried && !is_locked {
        refusal.tried.push(name);
    }
}

/// Whether the server would take the key. libssh2 asks that before it reads the private half.
fn is_wanted(session: &Session, user: &str, key: &PublicKey) -> bool {
    let result = session.userauth_pubkey_memory(user, Some(&key.text()), "none", None);
    result.is_err_and(|error| error.code() != REFUSED)
}

impl Refusal {
    pub fn explain(&self, config: &Config) -> String {
        let user = config.user();
        let remedy = match &self.locked {
            Some(file) => format!(
                "{} needs its passphrase: add it to ssh-agent with ssh-add.",
                file.display()
            ),
            None if !self.takes_keys => "It takes no keys. Use a method that it has: kinit for \
                                         GSSAPI, a terminal for a password."
                .into(),
            None if !self.withheld.is_empty() => format!(
                "Correct that, or add another key to ~/.ssh/authorized_keys of {user} there."
            ),
            None if self.tried.is_empty() => {
                "Name yours with IdentityFile, or make one with ssh-keygen and install it there \
                 with ssh-copy-id."
                    .into()
            }
            None => format!(
                "Add your public key to ~/.ssh/authorized_keys of {user} there, as ssh-copy-id does."
            ),
        };
        let withheld: String = self.withheld.iter().map(|it| format!("The key {it}.\n")).collect();
        if self.tried.is_empty() {
            format!("there is no SSH key to log in with as {user}.\n{withheld}{remedy}")
        } else {
            format!(
                "it refused every key for {user}: {}.\n{withheld}{remedy}",
                self.tried.join(", ")
            )
        }
    }
}
