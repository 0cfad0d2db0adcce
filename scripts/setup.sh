# Sourced by the other scripts, from the repository's root. It installs only what is missing.
#
#   PYTHON       the interpreter to use; python3 by default
#   VENV         where the virtual environment goes; .venv by default
#   JAX_VERSION  the JAX to install; by default the newest that the interpreter supports

PYTHON=${PYTHON:-python3}
VENV=${VENV:-.venv}
# Many containers set this. Each of the many processes that the tests start would then compile JAX again.
unset PYTHONDONTWRITEBYTECODE

# need_package PACKAGES COMMAND...: installs the Debian packages unless the command succeeds.
need_package() {
  local packages=$1 sudo=()
  shift
  "$@" >/dev/null 2>&1 && return
  if ! command -v apt-get >/dev/null; then
    echo "Please install the equivalent of Debian's $packages, then run this again." >&2
    exit 1
  fi
  echo "Installing $packages"
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  [ -n "${apt_updated:-}" ] || "${sudo[@]}" apt-get update -qq
  apt_updated=1
  # shellcheck disable=SC2086
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $packages >/dev/null
}

has_header() { echo "#include <$1>" | c++ -x c++ -E -; }

make_venv() {
  need_package g++ command -v c++
  need_package "python3 python3-venv python3-dev" "$PYTHON" -c \
    'import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")'
  "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxsplice needs Python 3.11 or later; set PYTHON to one")'
  [ -x "$VENV/bin/pip" ] || "$PYTHON" -m venv "$VENV"
  PATH=$(cd "$VENV/bin" && pwd):$PATH
}

# install_project EXTRAS: builds the wheel and installs it, unless nothing has changed since.
install_project() {
  local stamp=$VENV/installed-$1-${JAX_VERSION:-newest}
  make_venv
  if [ -e "$stamp" ] && [ -z "$(find cpp python third_party CMakeLists.txt pyproject.toml \
    -name __pycache__ -prune -o -type f -newer "$stamp" -print -quit)" ]; then
    return
  fi
  echo "Building jaxsplice into $VENV, which takes a minute or two"
  rm -f "$VENV"/installed-*
  pip install --quiet --no-compile ".[$1]" ${JAX_VERSION:+"jax==$JAX_VERSION"}
  touch "$stamp"
}

# Prints the path of a Python that the newest JAX runs on.
newest_python() {
  local candidate
  for candidate in "$PYTHON" python3.12 python3.13 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[23]*/bin/python; do
    if "$candidate" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then
      command -v "$candidate"
      return
    fi
  done
  if ! command -v micromamba >/dev/null; then
    echo "The newest JAX needs Python 3.12. Install it, or pyenv's, or micromamba." >&2
    return 1
  fi
  micromamba create --yes --quiet --prefix "$PWD/build/python3.12" --channel conda-forge python=3.12 >&2
  echo "$PWD/build/python3.12/bin/python"
}
