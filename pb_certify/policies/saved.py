"""Saved policies: policy.pt, rebuilt without running any code from the file."""

import hashlib
import importlib
import math
import random
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from pb_certify.errors import RunError, as_policy_error, refuse, require_memory
from pb_certify.files import FORMAT
from pb_certify.logs.log import Label

Policy = Callable[[Any, dict[str, Any]], Any]


class PolicyFault(RunError):
    """The user's policy raised, or gave no action: bad input, unlike a fault of the environment."""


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


class Normalize(nn.Module):
    """Standardises by running statistics. They are buffers, so they are saved with the policy and stay fixed in use."""

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        for name, value in dict(mean=torch.zeros(size), var=torch.ones(size), count=torch.tensor(0)).items():
            self.register_buffer(name, value)

    def update(self, x: Tensor) -> None:
        self.count += len(x)
        share, shift = len(x) / self.count, x.mean(0) - self.mean
        self.var += share * (x.var(0, correction=0) - self.var + (1 - share) * shift**2)
        self.mean += share * shift

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean).mul_((self.var + 1e-8).rsqrt()).clamp_(-10, 10)


class Table(nn.Module):
    """One row of values for each state."""

    def __init__(self, env: gym.Env, value: float = 0.0) -> None:
        super().__init__()
        shape = gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)
        cure = "give the observations as a Box of features"  # counting Adam's state, targets and checkpoints
        require_memory(128 * math.prod(shape), f"Learning a table of {shape[0]:,} by {shape[1]:,}", cure)
        self.weight = nn.Parameter(torch.full(shape, float(value)))

    def forward(self, states: Tensor) -> Tensor:
        return self.weight.index_select(0, states)


class ContinuousPolicy:
    """A network between the environment's observations and its Box of actions. In here, actions lie in [-1, 1]."""

    def __init__(self, net: nn.Module, observation_space: gym.Space, action_space: Any, scaling: str = "tanh") -> None:
        self.net, self.device = net, next(net.parameters()).device
        self.observation_space, self.action_space = observation_space, action_space
        self.low, self.high = action_space.low.ravel().astype(float), action_space.high.ravel().astype(float)
        self.scaling, self.action_mask, self.mask_source = scaling, False, "info"
        self.mask = np.zeros(0, dtype=bool)  # a Box has no actions to mask

    def observe(self, obs: Any, info: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        return flatten(self.observation_space, obs), self.mask

    def outputs(self, features: np.ndarray) -> np.ndarray:
        return self.net(torch.as_tensor(features, device=self.device)).numpy(force=True)

    def to_env(self, action: np.ndarray) -> np.ndarray:
        if math.isnan(action.sum()):
            raise RunError("the policy has diverged: its action is NaN")
        scaled = (self.low + (self.high - self.low) * (action + 1) / 2).clip(self.low, self.high)
        return scaled.astype(self.action_space.dtype).reshape(self.action_space.shape)

    def decide(self, features: np.ndarray, mask: np.ndarray) -> np.ndarray:
        mean = self.outputs(features)[: len(self.low)]
        return self.to_env(np.tanh(mean) if self.scaling == "tanh" else mean)

    def __call__(self, obs: Any, info: dict[str, Any]) -> np.ndarray:
        """The deterministic action: what is deployed and certified."""
        return self.decide(*self.observe(obs, info))


class DiscretePolicy:
    """A table or network that scores each action of a Discrete. In here, states and actions count from 0."""

    def __init__(self, net: Any, observation_space: Any, action_space: Any, action_mask: bool) -> None:
        self.net, self.device, self.tabular = net, next(net.parameters()).device, isinstance(net, Table)
        self.observation_space, self.action_space = observation_space, action_space
        self.size, self.start = gym.spaces.flatdim(action_space), action_space.start.tolist()
        self.scaling, self.action_mask = "argmax", action_mask
        self.mask_source = "observation" if action_mask and has_mask(observation_space) else "info"
        self.masks: dict[tuple[int, ...] | None, np.ndarray] = {None: np.ones(self.size, dtype=bool)}
        if self.tabular:
            self.states = range(int(observation_space.start), int(observation_space.start + observation_space.n))

    def observe(self, obs: Any, info: dict[str, Any]) -> tuple[Any, np.ndarray]:
        if self.mask_source == "observation" and np.any(obs["action_mask"]):  # a last one may allow nothing
            info = {"action_mask": obs["action_mask"]} | info
        mask = self.allowed(info if self.action_mask else {})
        if not self.tabular:
            return flatten(self.observation_space, obs), mask
        if not self.states.start <= obs < self.states.stop:
            raise RunError(f"the environment gave the observation {obs}, which is not in {self.observation_space}")
        return int(obs) - self.states.start, mask

    def allowed(self, info: dict[str, Any]) -> np.ndarray:
        if "admissible_actions" in info:
            key = tuple(info["admissible_actions"])
            if (known := self.masks.get(key)) is not None:
                return known
            mask = np.isin(np.arange(self.size) + self.start, key)
            if mask.sum() < len(set(key)) or np.array(key).dtype == bool:
                raise RunError(f'info["admissible_actions"] must list actions of {self.action_space}, not {key}')
            if mask.any() and len(self.masks) < 10_000:
                self.masks[key] = mask
        elif "action_mask" in info:
            parts = info["action_mask"]  # a MultiDiscrete's may come as one for each dimension
            mask = np.array(np.hstack(parts) if isinstance(parts, tuple | list) and parts else parts, dtype=bool)
            if mask.shape != (self.size,):
                raise RunError(f'info["action_mask"] has shape {mask.shape}, and there are {self.size} actions')
        else:
            return self.masks[None]
        if not mask.any():
            raise RunError("the action mask allows nothing in a state that is not terminal")
        return mask

    def outputs(self, features: Any) -> np.ndarray:
        if self.tabular:
            return self.net.weight.data.numpy()[features]
        return self.net(torch.as_tensor(features, device=self.device)).numpy(force=True)

    def best(self, scores: np.ndarray, mask: np.ndarray) -> Any:
        return np.where(mask, scores, -np.inf).argmax(-1)

    def to_env(self, action: Any) -> int:
        return int(action) + self.start

    def decide(self, features: Any, mask: np.ndarray) -> int:
        return self.to_env(self.best(self.outputs(features), mask))

    def __call__(self, obs: Any, info: dict[str, Any]) -> int:
        """The deterministic action: what is deployed and certified."""
        if self.mask_source == "method" and not info.keys() & {"action_mask", "admissible_actions"}:
            raise RunError('the policy was trained with masks: give it info | {"action_mask": env.action_masks()}')
        return self.decide(*self.observe(obs, info))


class MultiDiscretePolicy(DiscretePolicy):
    """The scores and the masks of a MultiDiscrete's dimensions lie end to end, and each dimension takes its best."""

    def best(self, scores: np.ndarray, mask: np.ndarray) -> Any:
        parts = np.split(np.where(mask, scores, -np.inf), self.action_space.nvec.cumsum()[:-1], axis=-1)
        return np.stack([part.argmax(-1) for part in parts], axis=-1)

    def to_env(self, action: Any) -> Any:
        return (action.reshape(self.action_space.shape) + self.action_space.start).astype(self.action_space.dtype)


class StochasticPolicy:
    """What improve_offline.py saves: a row of action probabilities for each state, and a last row for any other."""

    def __init__(self, states: list[Label], actions: list[Label], probabilities: np.ndarray) -> None:
        self.rows = {state: row for row, state in enumerate(states)}
        self.states, self.actions, self.probabilities = states, actions, probabilities

    def chances(self, state: Any) -> np.ndarray:
        named = isinstance(self.states[0], str)
        if named and state not in self.rows:
            raise KeyError(f"the policy does not know the state {state!r}")
        return self.probabilities[self.rows.get(state if named else int(state), -1)]

    def __call__(self, obs: Any, info: dict[str, Any]) -> Label:
        """An action drawn with Python's `random`."""
        return random.choices(self.actions, self.chances(obs).tolist())[0]


def read_torch(path: Path) -> dict[str, Any]:
    if not path.is_file():
        refuse(f"{path} does not exist: name the folder of a run, with all of its files.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not compare the checksums
            if archive.testzip():
                raise ValueError
        content = torch.load(path, map_location="cpu", weights_only=True)  # never runs code from the file
        version = int(content["format"] if isinstance(content, dict) else "")
    except Exception:
        refuse(f"{path} is cut off, damaged or not written by these scripts: restore it from a copy.")
    if version > FORMAT:
        refuse(f"{path} has format {version}, and this script reads up to {FORMAT}: use a newer release.")
    return content


def build_space(description: dict[str, Any]) -> gym.Space:
    """The inverse of `describe_space`."""
    if description["type"] == "Discrete":
        return gym.spaces.Discrete(description["n"], start=description["start"])
    if description["type"] == "Box":
        low, high = (np.array(description[side], description["dtype"]) for side in ("low", "high"))
        return gym.spaces.Box(low, high, dtype=description["dtype"])
    if description["type"] == "MultiDiscrete":
        return gym.spaces.MultiDiscrete(description["nvec"], start=description["start"])
    if description["type"] == "MultiBinary":
        return gym.spaces.MultiBinary(description["shape"])
    if description["type"] == "Tuple":
        return gym.spaces.Tuple([build_space(part) for part in description["spaces"]])
    return gym.spaces.Dict([(key, build_space(part)) for key, part in description["spaces"]])


def build_deterministic(saved: dict[str, Any]) -> ContinuousPolicy | DiscretePolicy:
    spaces: gym.Env = gym.Env()
    spaces.observation_space = build_space(saved["observation_space"])
    spaces.action_space = build_space(saved["action_space"])
    weights = saved["weights"]
    builders: dict[str, Callable[[int], nn.Module]] = {
        "Linear": lambda i: nn.utils.skip_init(nn.Linear, *reversed(weights[f"{i}.weight"].shape)),
        "Normalize": lambda i: Normalize(len(weights[f"{i}.mean"])),
        "ReLU": lambda i: nn.ReLU(),
        "Tanh": lambda i: nn.Tanh(),
        "Table": lambda i: Table(spaces),
    }
    if unknown := set(saved["layers"]) - set(builders):
        raise ValueError(f"it has layers that this script does not build: {', '.join(sorted(unknown))}")
    layers = [builders[name](i) for i, name in enumerate(saved["layers"])]
    net = layers[0] if saved["layers"] == ["Table"] else nn.Sequential(*layers)
    net.requires_grad_(False).load_state_dict(weights)
    if isinstance(spaces.action_space, gym.spaces.Box):
        return ContinuousPolicy(net, spaces.observation_space, spaces.action_space, saved["scaling"])
    kind = DiscretePolicy if isinstance(spaces.action_space, gym.spaces.Discrete) else MultiDiscretePolicy
    policy = kind(net, spaces.observation_space, spaces.action_space, saved["action_mask"])
    policy.mask_source = saved.get("mask_source", "info")
    return policy


def build_policy(saved: dict[str, Any]) -> Any:
    """The policy that a policy.pt describes, if it answers the saved observations as the original did."""
    if saved["kind"] == "features" or saved.get("defers"):
        return importlib.import_module("pb_certify.policies.features").build(saved)
    probes, policy = saved["probes"], None
    if saved["kind"] == "stochastic":
        table = saved["weights"]["probabilities"].numpy()
        sound = table.shape == (len(saved["states"]) + 1, len(saved["actions"])) and (table >= 0).all()
        if not (sound and np.allclose(table.sum(1), 1, rtol=0, atol=1e-9)):
            raise ValueError("its rows are not probabilities")
        policy = StochasticPolicy(saved["states"], saved["actions"], table)
        answers = {"outputs": [policy.chances(obs) for obs in probes["observations"]]}
    else:
        network = build_deterministic(saved)
        observations = network.observation_space.from_jsonable(probes["observations"])
        answers = {
            "outputs": [network.outputs(network.observe(obs, {})[0]) for obs in observations],
            "actions": [np.asarray(network.decide(*network.observe(obs, {}))) for obs in observations],
        }
    for name, ours in answers.items():
        if not np.allclose(ours, probes[name], rtol=1e-4, atol=1e-4 * np.abs(probes[name]).max()):  # CPUs round apart
            raise ValueError(f"its {name} differ from those saved with it")
    return policy or network


def read_policy(source: str | Path) -> tuple[Any, dict[str, Any]]:
    """The policy in a run folder or a policy.pt, and the file's content with its `sha256`."""
    path = Path(source) / "policy.pt" if Path(source).is_dir() else Path(source)
    saved = read_torch(path)
    facts = {"weights", "probes", "env_id", "env_kwargs", "max_episode_steps", "wrappers", "from_env_fn"}
    if saved.get("kind") not in ("deterministic", "stochastic", "features") or not facts <= saved.keys():
        refuse(f"{path} holds no policy: name a run's folder or its policy.pt.")
    try:
        policy = build_policy(saved)
    except Exception as error:
        refuse(
            f"{path} can't be rebuilt: {type(error).__name__}: {' '.join(str(error).split())[:300]}.\n"
            "If the file was changed, restore it. If the network was edited, load it in a function of your own, and "
            "certify that: certify.py policy module:function --env-id ID."
        )
    return policy, saved | {"sha256": hashlib.sha256(path.read_bytes()).hexdigest()}


def load_policy(path: str | Path) -> Policy:
    """`policy(obs, info) -> action` from a run folder or a policy.pt. It runs no code from the file."""
    with as_policy_error():
        return read_policy(path)[0]
