#!/bin/sh
# Plays a C compiler or an archiver for scripts/check-targets: creates the output, with nothing in it.
for argument; do
    case $argument in
    -out:* | -Fo*) : >"/${argument#*/}" ;;
    *.a) : >"$argument" ;;
    esac
done
