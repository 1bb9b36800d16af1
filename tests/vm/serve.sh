# shellcheck shell=dash
# The end of a guest's first process. It runs each script that arrives on the second serial port, as
# a line of base64, and answers with one line: the exit status and the output.

exec 3<>/dev/ttyS1
stty raw -echo <&3
echo ready >&3
# Not in this process: it gets SIGCHLD for every orphan, and at a signal `read` drops what it has.
while read -r script <&3; do
  rm -f /output
  sh -ec "$(echo "$script" | base64 -d)" </dev/null >/output 2>&1 3>&-
  echo "$? $(base64 /output | tr -d '\n')" >&3
done &
wait
