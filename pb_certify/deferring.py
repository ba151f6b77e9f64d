"""A learned table that leaves to the logging policy the choices that its log never shows."""

import warnings
from typing import Any

from pb_certify.logs.log import Label
from pb_certify.policies import StochasticPolicy


class DeferringPolicy(StochasticPolicy):
    """`info["logging_action"]` is the logging policy's own choice. It stands if the table does not list it for this
    state; otherwise the table draws. That is the certified policy. `chances` gives the table alone."""

    def __call__(self, obs: Any, info: dict[str, Any]) -> Label:
        if "logging_action" not in info:
            warnings.warn(
                'without info["logging_action"], this policy draws from its table alone, which the certificate from '
                "its log does not cover; improve_offline.py --standalone certifies a table that needs no help",
                stacklevel=2,
            )
            return super().__call__(obs, info)
        own = info["logging_action"]
        listed = obs in self.rows and own in self.actions and self.chances(obs)[self.actions.index(own)] > 0
        return super().__call__(obs, info) if listed else own
