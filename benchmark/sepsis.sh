#!/usr/bin/env bash
# PB-SAC, SAC, DQN and PPO on ICU-Sepsis. --help lists the options.
exec "${PYTHON:-python}" "$(dirname "$0")/launch.py" sepsis "$@"
