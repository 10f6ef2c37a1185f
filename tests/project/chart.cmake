# The script that writes the performance page takes medians, picks the fastest library, and names a bad line.
find_program(python python3)
if(NOT python)
  message("SKIPPED: there is no python3")
  return()
endif()

# Writes a line for each "peer workload seconds" that follows, and runs the script on them.
function(run_chart)
  list(TRANSFORM ARGN REPLACE "(.*) (.*) (.*)" [[{"peer": "\1", "workload": "\2", "seconds": \3}]])
  list(JOIN ARGN "\r\n" lines)
  file(WRITE ${WORK}/times.jsonl "${lines}\n\n")
  execute_process(COMMAND ${python} ${SOURCE}/benchmarks/chart.py ${WORK}/times.jsonl --chart ${WORK}/chart.svg
    OUTPUT_VARIABLE output ERROR_VARIABLE output)
  set(output "${output}" PARENT_SCOPE)
endfunction()

function(require_in text wanted)
  string(FIND "${text}" "${wanted}" place)
  if(place EQUAL -1)
    message(FATAL_ERROR "'${wanted}' is missing from:\n${text}")
  endif()
endfunction()

run_chart("dtensor a<b 0.9" "dtensor a<b 0.001" "dtensor a<b 0.002" "jax a<b 0.008" "mpi a<b 0.5" "limit a<b 0.0015")
require_in("${output}" "| `a<b` | 2 ms | 8 ms | JAX | 0.25 | 1.5 ms |")
file(READ ${WORK}/chart.svg chart)
require_in("${chart}" ">a&lt;b<")
require_in("${chart}" ">4.0")

run_chart("dtensor a 1" "jax a slow")
require_in("${output}" "times.jsonl:2: expected")
