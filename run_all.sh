#!/bin/sh
# bash run_all.sh [--demo | --test] [ID ...] [options of train.py]
# Finds or creates a Python environment with the packages, then runs tools/sweep.py or pytest.
set -eu
root=$(CDPATH='' cd "$(dirname "$0")" && pwd)
bin="$root/.venv/bin"
case "$(uname)" in MINGW* | MSYS* | CYGWIN*) bin="$root/.venv/Scripts" ;; esac

fail() {
    echo "error: $1" >&2
    exit 1
}

is_new_enough() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null
}

has_packages() {
    is_new_enough "$1" && "$1" - "$root/requirements.txt" 2>/dev/null <<'PY'
import re, sys
from importlib.metadata import version
parse_version = lambda text: [int(n) for n in re.findall(r"\d+", text)]
requirements = [re.match(r"([\w.-]+)(?:>=([\d.]+))?", line) for line in open(sys.argv[1])]
sys.exit(any(parse_version(version(m[1])) < parse_version(m[2] or "") for m in requirements if m))
PY
}

python=
for name in python python3 python3.15 "$bin/python"; do
    if is_new_enough "$name"; then
        python=$name
        break
    fi
done
[ -n "$python" ] || fail "Python 3.15 is needed; to get it: pipx run uv venv --clear --seed --python 3.15 \"$root/.venv\" (on Debian or Ubuntu, first: sudo apt install pipx)"

if ! has_packages "$python"; then
    exec 9<"$root/requirements.txt"
    flock 9 2>/dev/null || true # where flock works, simultaneous starts install one at a time
    if ! is_new_enough "$bin/python" || ! "$bin/python" -c 'import pip' 2>/dev/null; then
        echo "Creating $root/.venv with Python 3.15" >&2
        is_new_enough "$bin/python" || rm -rf "$root/.venv"
        "$python" -m venv "$root/.venv" >&2 ||
            fail "could not make .venv; on Debian or Ubuntu, install python3.15-venv"
    fi
    python="$bin/python"
    if ! has_packages "$python"; then
        echo "Installing the packages into $root/.venv (6 GB; this takes a few minutes)" >&2
        "$python" -m pip install -r "$root/requirements.txt" >&2 ||
            fail "could not install the packages; see pip's message above"
    fi
    exec 9<&-
    echo "Using .venv. To run the scripts yourself: source \"$bin/activate\"" >&2
fi

if [ "${1:-}" = --test ]; then
    shift
    cd "$root"
    exec "$python" -m pytest "$@"
fi
exec "$python" "$root/tools/sweep.py" "$@"
