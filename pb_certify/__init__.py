"""The package behind certify.py and improve_offline.py, with one job a file."""

import gymnasium

gymnasium.register("Plan-v0", "pb_certify.signoff.environment:make_plan_env")
