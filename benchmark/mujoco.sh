#!/usr/bin/env bash
# PB-SAC and SAC on HalfCheetah, Walker2d and Humanoid. --help lists the options.
exec "${PYTHON:-python}" "$(dirname "$0")/launch.py" mujoco "$@"
