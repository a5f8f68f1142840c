# shellcheck shell=bash
# Keeps what is slow to make under a hash of its inputs, for every checkout on this machine.
CACHE=${FEDKEEL_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/fedkeel}
mkdir -p "$CACHE"

# Prints a short hash of standard input.
key() { sha256sum | cut -c1-16; }

# cached NAME KEY COMMAND...: prints a folder. If that is not there yet, COMMAND gets its path and makes it.
cached() (
  set -e
  folder=$CACHE/$1-$2
  exec 9>"$CACHE/$1.lock"
  flock 9
  if [[ ! -e $folder.done ]]; then
    rm -rf "$folder"
    "${@:3}" "$folder" >&2 9>&-
  fi
  touch "$folder.done"
  find "$CACHE" -maxdepth 1 -name "$1-*.done" -mtime +30 | while read -r unused; do rm -rf "$unused" "${unused%.done}"; done
  echo "$folder"
)

# link_or_copy FOLDER NEW: hard links are far quicker, but do not cross file systems.
link_or_copy() { cp --archive --link "$1" "$2" 2>/dev/null || { rm -rf "$2" && cp --archive "$1" "$2"; }; }
