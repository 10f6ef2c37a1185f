#!/usr/bin/env bash
# Usage: follows_cpu.sh PATH/TO/train_gpt [OPTIONS OF train_gpt]
# Under each strategy, the losses on --backend cuda must be within 1e-3 of the CPU's.
set -euo pipefail
losses() { "$@" | sed -E 's/.*"loss": ([^,]+),.*/\1/'; }

for strategy in data tensor fsdp pipeline; do
  train=("$1" --text "$0" --json --sample 0 --steps 20 --devices 2 --strategy "$strategy" "${@:2}")
  on_cpu=$(losses "${train[@]}" --backend cpu)
  on_gpu=$(losses "${train[@]}" --backend cuda)
  paste <(echo "$on_cpu") <(echo "$on_gpu") | awk -v name="$strategy" '
    NF != 2 { worst = 1 }
    { gap = $1 > $2 ? $1 - $2 : $2 - $1; if (gap > worst) worst = gap }
    END { printf "%s: %d losses differ by at most %g\n", name, NR, worst; exit worst > 1e-3 }'
done
