"""A learned table that leaves to the logging policy the choices that its log never shows."""

from typing import Any

from pb_certify.logs.log import Label
from pb_certify.policies.saved import StochasticPolicy


class DeferringPolicy(StochasticPolicy):
    """`info["logging_action"]` is the logging policy's own choice. It stands if the table does not list it for this
    state; otherwise the table draws. That is the certified policy. `chances` gives the table alone."""

    def __call__(self, obs: Any, info: dict[str, Any]) -> Label:
        if "logging_action" not in info:
            raise ValueError(
                'this policy needs info["logging_action"], the logging policy\'s own choice: its certificate does not '
                "cover its table alone. improve_offline.py --standalone certifies a table that needs no help"
            )
        own = info["logging_action"]
        listed = obs in self.rows and own in self.actions and self.chances(obs)[self.actions.index(own)] > 0
        return super().__call__(obs, info) if listed else own
