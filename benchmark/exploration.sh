#!/usr/bin/env bash
# Ways of exploring, on sparse and dense rewards. --help lists the options.
exec "${PYTHON:-python}" "$(dirname "$0")/learning/exploration.py" "$@"
