# shellcheck shell=bash
# Sourced by ./dev and .ci/run.

# Runs one stage of a long run, and says how long it took.
timed() { # NAME COMMAND...
  local TIMEFORMAT="stage: $1 took %0R s"
  time "${@:2}"
}
