#!/usr/bin/env bash
# Three MuJoCo bodies under a speed limit, beside SAC with none. --help lists the options.
exec "${PYTHON:-python}" "$(dirname "$0")/launch.py" safety "$@"
