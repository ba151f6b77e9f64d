"""Gymnasium's spaces as plain data, and observations as a network sees them."""

from typing import Any

import gymnasium as gym
import numpy as np

from pb_certify.errors import RunError, refuse


def describe_space(space: gym.Space) -> dict[str, Any]:
    """A space as plain data, for policy.pt."""
    if isinstance(space, gym.spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, gym.spaces.Box):
        return {"type": "Box", "low": space.low.tolist(), "high": space.high.tolist(), "dtype": space.dtype.name}
    if isinstance(space, gym.spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, gym.spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": list(space.shape)}
    if isinstance(space, gym.spaces.Tuple):
        return {"type": "Tuple", "spaces": [describe_space(part) for part in space.spaces]}
    if isinstance(space, gym.spaces.Dict):
        return {"type": "Dict", "spaces": [[key, describe_space(part)] for key, part in space.spaces.items()]}
    cure = "keep only the parts that are numbers, with gymnasium.wrappers.FilterObservation or TransformObservation"
    refuse(f"the space {space} is not supported: {cure}.")


def flatten(space: gym.Space, obs: Any) -> np.ndarray:
    """A float32 copy of an observation: the environment may reuse its array."""
    features = np.array(obs if isinstance(space, gym.spaces.Box) else gym.spaces.flatten(space, obs), np.float32)
    if not np.isfinite(features).all():
        raise RunError("the environment gave an observation that is NaN or infinite")
    return features.ravel()


def has_mask(observation_space: gym.Space) -> bool:
    return isinstance(observation_space, gym.spaces.Dict) and "action_mask" in observation_space.spaces


def build_space(description: dict[str, Any]) -> gym.Space:
    """The inverse of `describe_space`."""
    if description["type"] == "Discrete":
        return gym.spaces.Discrete(description["n"], start=description["start"])
    if description["type"] == "Box":
        low, high = (np.array(description[side], description["dtype"]) for side in ("low", "high"))
        return gym.spaces.Box(low, high, dtype=description["dtype"])
    if description["type"] == "MultiDiscrete":
        return gym.spaces.MultiDiscrete(
            description["nvec"], description.get("dtype", "int64"), start=description["start"]
        )
    if description["type"] == "MultiBinary":
        return gym.spaces.MultiBinary(description["shape"])
    if description["type"] == "Tuple":
        return gym.spaces.Tuple([build_space(part) for part in description["spaces"]])
    return gym.spaces.Dict([(key, build_space(part)) for key, part in description["spaces"]])
