# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "cloudpickle>=3.0", "gymnasium>=1.2,<2", "jinja2>=3.1", "joblib>=1.4", "matplotlib>=3.8", "numpy>=2.0",
#   "onnx>=1.17", "onnxruntime>=1.20", "pyarrow>=17", "python-calamine>=0.3", "scikit-learn>=1.6", "scipy>=1.13",
#   "torch>=2.9", "tqdm>=4.66", "tyro>=1.0,<2",
# ]
# ///
"""A better policy from logged episodes, with its certificate and no simulator. Needs pb_certify/ beside it.

    python improve_offline.py steps.csv --run-dir runs/improved --return-min 0 --return-max 1
    python improve_offline.py trial.xlsx --features age lactate ward --return-min 0 --return-max 1
    python improve_offline.py records.csv --features age lactate ward --estimate-behavior

It learns from half of the episodes, and certifies that policy once, on the other half. Without recorded
probabilities the result is an ESTIMATE, and has no verdict.
"""

from pb_certify.certificate.wording import Certificate
from pb_certify.commands.improve import (
    FEWEST_EPISODES,
    FILES,
    Args,
    as_text,
    check_folder,
    check_log,
    improve,
    improve_cli,
    main,
    policy_file,
    probabilities_file,
    space_of,
)
from pb_certify.errors import refuse
from pb_certify.logs.learning import (
    LEARNING_SHARE,
    SHRINKAGE,
    STEP_SIZES,
    episode_weights,
    learn,
    pair_sums,
    shrunk_advantages,
    tilted,
)
from pb_certify.logs.log import Label, Log
from pb_certify.logs.mistakes import MOST_PAIRS
from pb_certify.policies.stochastic import StochasticPolicy

__all__ = [
    "FEWEST_EPISODES", "FILES", "LEARNING_SHARE", "MOST_PAIRS", "SHRINKAGE", "STEP_SIZES", "Args", "Certificate",
    "Label", "Log", "StochasticPolicy", "as_text", "check_folder", "check_log", "episode_weights", "improve",
    "improve_cli", "learn", "main", "pair_sums", "policy_file", "probabilities_file", "refuse", "shrunk_advantages",
    "space_of", "tilted",
]  # fmt: skip

if __name__ == "__main__":
    improve_cli()
