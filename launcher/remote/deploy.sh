# shellcheck shell=sh
# Finds or installs rcx on a host; launcher/install/cache.rs has the same places and rules.
# The head sends this to a plain sh, followed by a line that calls find_rcx and starts the agent.
# Lines with "rcx-deploy:" are for the head.

tell() { printf '\n%srcx-deploy: %s\n' "${SLURMD_NODENAME:-}" "$*"; }

# Sets rcx_root to the real path of $1, if nobody else can change what it holds.
private_directory() {
    [ -d "$1" ] || (umask 077 && mkdir -p "$1") 2>/dev/null || return 1
    [ ! -h "$1" ] && rcx_root=$(cd -P "$1" 2>/dev/null && pwd) || return 1
    set -- "$rcx_root"
    while [ "$1" != / ]; do
        rcx_parent=${1%/*}
        set -- "${rcx_parent:-/}" "$@"
    done
    # ls sorts by name, so the directory itself comes last.
    # shellcheck disable=SC2012
    LC_ALL=C ls -ldn "$@" | {
        while read -r mode _ owner _; do
            case $owner in 0 | "$rcx_user" | 65534) ;; *) exit 1 ;; esac
            case $mode in d????????[tT]* | d????-??-*) ;; *) exit 1 ;; esac
            last="$owner $mode"
        done
        case $last in "$rcx_user drwx--"[-S]---*) ;; *) exit 1 ;; esac
    }
}

# is_whole FILE SIZE
is_whole() { [ -f "$1" ] && [ ! -h "$1" ] && [ -x "$1" ] && [ "$(wc -c <"$1")" -eq "$2" ]; }

# receive FILE KEY SIZE: has the head send a program, and checks it.
receive() {
    # On a file system mounted noexec, no file counts as executable.
    true >"$1" && chmod 700 "$1" && [ -x "$1" ] || return 1
    tell send
    # When the disk fills, the rest must still be read, or the next place would get it.
    head -c "$3" | { cat >"$1" || cat >/dev/null; }
    is_whole "$1" "$3" || return 1
    ! command -v sha256sum >/dev/null || [ "$(sha256sum <"$1" | cut -c-32)" = "$2" ]
}

# Exits with 1 if the place is unfit, and with 2 if no other would do better.
install_rcx() (
    umask 077
    mkdir -p "${rcx%/*}" 2>/dev/null && part=$(mktemp -d "$rcx.XXXXXX" 2>/dev/null) || exit 1
    trap 'rm -rf "$part"' EXIT
    trap 'exit 2' HUP PIPE TERM
    if [ -n "$rcx_loader_key" ]; then
        receive "$part/rcx" "$rcx_loader_key" "$rcx_loader_size" || exit 1
        "$part/rcx" "$rcx" "$rcx_size" "$rcx_key"
        case $? in 0) exit 0 ;; 3) exit 1 ;; *) exit 2 ;; esac
    fi
    receive "$part/rcx" "$rcx_key" "$rcx_size" || exit 1
    # Never replace a good copy: on a shared home, another host's agent may be running it.
    ln "$part/rcx" "$rcx" 2>/dev/null || is_whole "$rcx" "$rcx_size" || mv -f "$part/rcx" "$rcx"
)

# find_rcx SYSTEM KEY SIZE [LOADER_KEY LOADER_SIZE]: sets rcx to the binary's path, or exits.
find_rcx() {
    rcx_loader_key=${4:-} rcx_loader_size=${5:-}
    rcx_system=$(uname -sm) rcx_key=$2 rcx_size=$3 rcx_user=$(id -u) rcx_tried=
    if [ "$rcx_system" != "$1" ]; then
        tell system "$rcx_system"
        exit 1
    fi
    for rcx_place in "${RCX_CACHE_DIR:+$RCX_CACHE_DIR/rcx}" \
        "${XDG_CACHE_HOME:-${HOME:+$HOME/.cache}}/rcx" "${TMPDIR:+$TMPDIR/rcx-$rcx_user}" \
        "/var/tmp/rcx-$rcx_user" "/tmp/rcx-$rcx_user" "/dev/shm/rcx-$rcx_user"; do
        case $rcx_place in /rcx) continue ;; /*) ;; *) continue ;; esac
        rcx_tried="$rcx_tried $rcx_place"
        private_directory "$rcx_place" || continue
        rcx=$rcx_root/$rcx_key/rcx
        is_whole "$rcx" "$rcx_size" || install_rcx
        case $? in 0) return 0 ;; 2) exit 1 ;; esac
    done
    tell nowhere"$rcx_tried"
    exit 1
}
