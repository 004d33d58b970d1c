#!/bin/sh
# Usage: constant_time.sh 'BACKEND...' CHECKER...
# Each backend must run clean under the checker, which must report each planted leak (status 99).
backends=$1
shift
for backend in $backends; do
  "$@" "$backend"
  case $?:$backend in
    0:*) ;;
    77:*portable) echo "$backend: it is missing, although every CPU runs it"; exit 1 ;;
    77:*) echo "$backend: NOT CHECKED, as this CPU does not run it"; continue ;;
    *) echo "$backend: a secret leaks, or a result is wrong"; exit 1 ;;
  esac
  printf '%s: no leak; ' "$backend"
  "$@" "$backend" plant 2> /dev/null || exit 1
done
