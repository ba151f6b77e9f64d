#!/usr/bin/env bash
# Ten tasks with one set of defaults. --help lists the options.
exec "${PYTHON:-python}" "$(dirname "$0")/launch.py" ten_tasks "$@"
