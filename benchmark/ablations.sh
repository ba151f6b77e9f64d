#!/usr/bin/env bash
# PB-SAC with other values of lambda and beta, and with the paper's preset. --help lists the options.
exec "${PYTHON:-python}" "$(dirname "$0")/launch.py" ablations "$@"
