#!/usr/bin/env bash
# A chain of related tasks, with and without --prior. --help lists the options.
exec "${PYTHON:-python}" "$(dirname "$0")/learning/chains.py" "$@"
