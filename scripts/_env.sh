# Sourced by the other scripts: makes virtual environments in the checkout. Progress goes to standard error.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export ORT_DISABLE_TELEMETRY=1

# ensure_env NAME PIP_ARGUMENT...: installs into $root/NAME, unless this very request has completed there.
# With BASE=OTHER, it also sees the packages of that environment.
ensure_env() (
    env=$root/$1
    shift
    key="$root $*"
    if [[ $1 == -e ]]; then key+=$(cat "$root/setup.cfg"); fi
    stamp=$env/.installed-$(cksum <<<"$key" | cut -d' ' -f1)
    ready() { [[ -e $stamp && -x $env/bin/python ]]; }
    if ready; then exit; fi

    cd "$root"
    if command -v flock >/dev/null; then
        exec 9>"$env.lock"
        flock 9
        if ready; then exit; fi
    fi
    echo "Installing into $env: $*" >&2
    # pip cannot tell a package that it half unpacked from a whole one, so a broken first install starts over.
    if [[ ! -x $env/bin/python || -e $env/.unfinished ]]; then
        python=$(find_python)
        rm -rf "$env"
        mkdir "$env"
        touch "$env/.unfinished"
        "$python" -m venv "$env" >&2
        if [[ -n ${BASE:-} ]]; then
            echo "$root/$BASE"/lib/python*/site-packages >"$(echo "$env"/lib/python*/site-packages)/base.pth"
        fi
    fi
    "$env/bin/python" -m pip install --quiet --disable-pip-version-check "$@" >&2
    rm -f "$env/.unfinished"
    touch "$stamp"
)

find_python() {
    for name in ${PYTHON:+"$PYTHON"} python3 python3.13 python3.12 python3.11; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    echo "graphcheck needs Python 3.11 or later. Install it, or name it in PYTHON." >&2
    return 3
}

# ensure_debian_package NAME...: installs with apt-get, which needs root or sudo without a password.
ensure_debian_package() {
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -y)
    if [[ $EUID != 0 ]]; then apt=(sudo -n "${apt[@]}"); fi
    command -v apt-get >/dev/null && { "${apt[@]}" update || true; } >&2 &&
        "${apt[@]}" install --no-install-recommends "$@" >/dev/null
}
