# shellcheck shell=bash
# Sourced from the project's root: installs the programs and Python packages that the tests need, and puts them on PATH.

export DOWNBEAT_TEST_CACHE="${DOWNBEAT_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/downbeat-tests}"
export PYTHONPATH="$PWD/tests"
export PATH="$PATH:/usr/sbin"

die() {
  printf '%s\n' "$@" >&2
  exit 1
}

# Each argument is PACKAGE=PROGRAM: a Debian package, and the program or file pattern that shows it is installed.
require() {
  local entry missing=() as_root=()
  for entry in "$@"; do
    command -v "${entry#*=}" >/dev/null || compgen -G "${entry#*=}" >/dev/null || missing+=("${entry%%=*}")
  done
  ((${#missing[@]})) || return 0
  command -v apt-get >/dev/null || die "Missing programs. Install your system's equivalent of these Debian packages:" "  ${missing[*]}"
  if ((EUID)); then
    as_root=(sudo -n)
    sudo -n true 2>/dev/null || die "Missing programs. Run this, then try again:" "  sudo apt-get install --no-install-recommends ${missing[*]}"
  fi
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get -qq update >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${missing[@]}" >&2
}

# One environment per version of the requirements, so that checkouts which share the cache never disturb each other.
activate_python() {
  local venv
  venv="$DOWNBEAT_TEST_CACHE/python-$(sha256sum tests/requirements.txt | cut -c1-12)"
  mkdir -p "$DOWNBEAT_TEST_CACHE"
  (
    flock 9
    [[ -e $venv/complete ]] && exit
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || die "The tests need Python 3.11 or later as python3."
    python3 -c 'import ensurepip' 2>/dev/null || require 'python3-venv=/usr/lib/python3*/ensurepip'
    echo "Installing the Python packages into $venv" >&2
    python3 -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet --no-compile --requirement tests/requirements.txt >&2
    touch "$venv/complete"
  ) 9>"$venv.lock"
  export PATH="$venv/bin:$PATH"
}

# Builds in the profile given, `dev` or `release`, unless DOWNBEAT_BINARY already names a binary.
provide_binary() {
  if [[ -z ${DOWNBEAT_BINARY:-} ]]; then
    require_rust
    cargo build --workspace --locked --profile "$1"
    DOWNBEAT_BINARY="${CARGO_TARGET_DIR:-target}/${1/dev/debug}/downbeat"
  fi
  DOWNBEAT_BINARY=$(realpath "$DOWNBEAT_BINARY")
  export DOWNBEAT_BINARY
}

require_rust() {
  command -v cargo >/dev/null || die "Rust is missing. Install version 1.95 or later from https://rustup.rs."
  require gcc=cc g++=c++ make=make perl=perl
}

require python3=python3 maven=mvn nginx-light=nginx kcat=kcat 'postgresql=/usr/lib/postgresql/*/bin/initdb'
activate_python
