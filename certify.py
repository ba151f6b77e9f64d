# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "cloudpickle>=3.0", "gymnasium>=1.2,<2", "icu-sepsis>=2.0.1,<3", "imageio>=2.34", "jinja2>=3.1", "joblib>=1.4",
#   "matplotlib>=3.8", "mujoco>=3.2,<4.3", "numpy>=2.0", "onnx>=1.17", "onnxruntime>=1.20", "pyarrow>=17",
#   "python-calamine>=0.3", "scikit-learn>=1.6", "scipy>=1.13", "torch>=2.9", "tqdm>=4.66", "tyro>=1.0,<2",
# ]
# ///
"""Lower bounds on the return of any policy, which hold with probability 1 - delta, and a verdict against a threshold.

    python certify.py policy RUN_DIR --reward-min 0 --threshold 450     # a saved policy, on new episodes
    python certify.py policy my_agent:act --env-id CartPole-v1          # any function(obs, info) -> action
    python certify.py returns evaluation.csv --return-min 0             # returns measured elsewhere
    python certify.py logs steps.csv --policy RUN_DIR --return-min 0    # steps that another policy took
    python certify.py signoff plan.toml --out-dir signoff               # a list of requirements, with a report
    python certify.py export RUN_DIR --out policy.onnx                  # the file to deploy

From Python, `load_policy(path)` gives a saved policy, and `lower_bound(returns, floor)` bounds the mean of an array.
"""

import importlib
from typing import Any

# Where each name lives in pb_certify. A module is imported when one of its names is first used, so that a command
# which reads a file does not wait for torch.
HOMES = {
    "errors": "RunError refuse flag require_memory tell",
    "files": "FORMAT write_bytes write_json",
    "commands.options": "Json Options Args SETTINGS_FOR check_options declared_floor FLOOR_FLAGS require_floor "
    "require_tail_episodes",
    "bounds": "FEWEST_EPISODES pilot_size clopper_pearson betting_bound below_floor mean_bound quantile_bound "
    "cvar_bound exponent_of scaled_mean_bound mean_and_std shuffle split_pilot lower_bound "
    "episodes_for_tail episodes_to_pass fault_in",
    "certificate.wording": "Certificate round_down confidence FLOOR_SOURCES blank_certificate doubts_about_floor "
    "conclude advice add_bounds summary",
    "commands.output": "check_out deliver",
    "tables.sheet": "MOST_LINES MOST_BYTES ONE_COLUMN NUMBER MISSING read_number is_number plain_name split_line Sheet",
    "tables.returns": "RETURN_NAME SUMMARY_ROW find_returns_header choose_column read_returns doubts_about_returns "
    "certify_returns",
    "logs.log": "Label LARGEST RANGES OTHER_CURES Log find_log_columns read_labels read_log_columns "
    "check_steps read_log",
    "logs.importance": "log_floor effective_size weights_too_large improvement "
    "describe_overlap add_weighted_bounds advise_on_logs log_certificate",
    "gaffke": "gaffke_bound",
    "tails": "tail_mean_bound weighted_quantile_bound weighted_cvar_bound",
    "logs.given_policy": "certify_logs",
    "logs.saved_policy": "known_labels target_probabilities",
    "policies.saved": "load_policy",
    "commands.main": "main run_command certify_cli",
}
HOME_OF = {name: module for module, names in HOMES.items() for name in names.split()}
__all__ = list(HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"pb_certify.{HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__


if __name__ == "__main__":
    __getattr__("certify_cli")()
