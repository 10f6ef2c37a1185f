# shellcheck shell=bash
# What the scripts in this folder share. They work in a temporary folder.
set -euo pipefail
launch=$(dirname "$(realpath "$0")")/launch
export launch
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# field NAME FILE: that value from each line of JSON.
field() { sed -n "s/.*\"$1\": \([^,}]*\).*/\1/p" "$2"; }

# require_same_losses GOT WANT: two logs of train_gpt have as many steps, with losses within 1e-4.
require_same_losses() {
  paste <(field loss "$1") <(field loss "$2") | awk -v name="$1" '
    { gap = $1 > $2 ? $1 - $2 : $2 - $1; if (gap > most) most = gap; if (NF != 2) most = 1 }
    END { printf "%s: %d losses, within %.2g\n", name, NR, most; exit !(NR > 0 && most <= 1e-4) }' ||
    fail "the losses in $1 differ"
}
