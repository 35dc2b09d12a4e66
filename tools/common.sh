# Sourced by the scripts in this folder. Messages go to stderr, because stdout belongs to the program.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
deps=$root/.deps

say() { printf 'run: %s\n' "$*" >&2; }

die() {
  say "$@"
  exit 1
}

have() { command -v "$1" >/dev/null; }

# Holds the lock on a file until this script and its children end, however they end.
lock() {
  mkdir -p "$(dirname "$1")"
  exec 9>"$1"
  if ! flock -n 9; then
    say "waiting for another set-up or build in this folder"
    flock 9
  fi
}
