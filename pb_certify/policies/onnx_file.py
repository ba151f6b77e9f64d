"""An .onnx file as a policy: one that `export` wrote, or another library's with one input and one output."""

import functools
import hashlib
import json
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import onnx
import torch

from pb_certify.errors import refuse
from pb_certify.files import FORMAT, file_sha256
from pb_certify.policies import PolicyFault
from pb_certify.policies.networks import DiscretePolicy
from pb_certify.policies.spaces import build_space, flatten

FACTS_KEY = "pb_sac"  # in the model's metadata: what policy.pt says of the spaces and the environment, as JSON
SAVED_FACTS = """observation_space action_space env_id env_kwargs max_episode_steps default_limit wrappers from_env_fn
mask_source lowest_return global_step""".split()


@functools.lru_cache(maxsize=8)
def open_session(model: bytes) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read at the import
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1  # the same rounding in every process
    options.log_severity_level = 4  # its errors are raised too
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def first_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]


def parts_of(space: gym.Space, path: tuple[Any, ...] = ()) -> dict[str, tuple[tuple[Any, ...], gym.Space]]:
    """The parts of a Dict or Tuple in Gymnasium's order: by name, the way to each and its space."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return {".".join(map(str, path)): (path, space)}
    inner = space.spaces.items() if isinstance(space, gym.spaces.Dict) else enumerate(space.spaces)
    return {name: part for key, each in inner for name, part in parts_of(each, (*path, key)).items()}


def can_stretch(space: gym.Space) -> bool:
    return isinstance(space, gym.spaces.Box) and space.dtype.kind == "f" and space.is_bounded()


class OnnxPolicy:
    """Holds the model's bytes, so it can be sent to a worker. `acting_in` gives the function for an environment."""

    def __init__(
        self, name: str, model: onnx.ModelProto, mask_source: str | None, units: str | None, keys: Sequence[str]
    ) -> None:
        """`units` and `keys` are what the user says of another library's graph."""
        self.units, self.keys = units, list(keys)
        self.name, self.model, self.mask_source = name, model.SerializeToString(), mask_source
        self.input = open_session(self.model).get_inputs()[0].name
        declared = next(value for value in model.graph.input if value.name == self.input).type.tensor_type
        self.dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        self.shape = [size.dim_value or None for size in declared.shape.dim]  # None where the file leaves it open

    def needs_units(self, space: Any) -> bool:
        """Whether it matters, and nobody has said, if the graph gives the environment's actions or ones in ±1."""
        return not self.units and can_stretch(space) and not ((space.low == -1).all() and (space.high == 1).all())

    def terms_in(self, env: gym.Env) -> tuple[list[str], dict[str, Any]]:
        """How another library's graph is joined to this environment: as sentences, and as keys for the record."""
        parts, actions, terms = list(parts_of(env.observation_space)), env.action_space, []
        if self.keys and sorted(self.keys) != sorted(parts):
            refuse(f"the ONNX keys {self.keys} must name each part of the observation once: {parts}.")
        if self.units == "unit" and not can_stretch(actions):
            refuse(f"ONNX actions from -1 to 1 can be stretched only over a bounded Box of floats, and not {actions}.")
        order = (self.keys or parts) if len(parts) > 1 else None
        if order:
            source = "as you declared" if self.keys else "the space's own; --onnx-keys or onnx_keys gives another"
            terms.append(f"{self.name} is fed the observation's parts in the order {', '.join(order)} ({source})")
        if self.units:
            use = "stretched from ±1 over the environment's range" if self.units == "unit" else "used as they are"
            terms.append(f"the actions of {self.name} are {use} (as you declared)")
        return terms, dict(onnx_actions=self.units, onnx_keys=order)

    def input_shape(self, space: gym.Space) -> tuple[bool, list[int]]:
        """Whether an observation goes in as it is, rather than flattened by Gymnasium, and in what shape."""
        own = space.shape  # None for a Tuple or a Dict
        shapes = [] if own is None else [(True, [1, *own]), (True, [1, int(np.prod(own))]), (True, list(own))]
        shapes += [(False, [1, gym.spaces.flatdim(space)]), (False, [gym.spaces.flatdim(space)])]
        for raw, shape in shapes:
            fits = len(shape) == len(self.shape) and all(a in (b, None) for a, b in zip(self.shape, shape, strict=True))
            if fits and (raw or self.dtype.kind == "f"):
                return raw, shape
        declared = ["any" if size is None else size for size in self.shape]
        raise PolicyFault(
            f"the policy {self.name} takes an input of shape {declared}, and the observations are {space}"
        )

    def acting_in(self, env: gym.Env) -> Any:
        session, seen, actions = open_session(self.model), env.observation_space, env.action_space
        raw, shape = self.input_shape(seen)
        parts = [parts_of(seen)[key] for key in self.keys]
        masks = None
        if self.mask_source:  # a policy with no network to speak of reads them just as the saved one does
            masks = DiscretePolicy(torch.nn.LayerNorm(1), seen, actions, action_mask=True)
            masks.mask_source = self.mask_source

        def act(obs: Any, info: dict[str, Any]) -> Any:
            features = flatten(seen, obs) if not raw or isinstance(seen, gym.spaces.Box) else None  # refuses NaN
            if parts:
                features = np.hstack(
                    [flatten(space, functools.reduce(operator.getitem, way, obs)) for way, space in parts]
                )
            feed = {self.input: np.asarray(obs if raw else features, self.dtype).reshape(shape)}
            if masks:
                feed["mask"] = masks.observe(obs, info)[1][None]
            try:
                (output,) = session.run(None, feed)
            except Exception as error:
                raise PolicyFault(f"the policy {self.name} raised: {first_line(error)}") from None
            return self.as_action(np.asarray(output), actions)

        return act

    def as_action(self, output: np.ndarray, space: Any) -> Any:
        """Nothing is added to the file's output unasked, or what is certified would not be what is deployed."""
        if space.shape is not None and output.size == np.prod(space.shape):
            action = output.reshape(space.shape)
            if self.units == "unit":  # a value beyond ±1 stays outside the Box, and is refused
                action = space.low + (action.astype(float) + 1) / 2 * (space.high.astype(float) - space.low)
            if space.dtype.kind == "f":
                return action.astype(space.dtype)
            if output.dtype.kind != "f" or (np.isfinite(output).all() and (output == output.round()).all()):
                return int(action) if isinstance(space, gym.spaces.Discrete) else action.astype(space.dtype)
        cure = "Put the last step, such as the argmax, inside the graph"
        raise PolicyFault(f"the policy {self.name} gave {output!r:.200}, which is not an action of {space}. {cure}")


def read_onnx(path: Path, units: str | None = None, keys: Sequence[str] = ()) -> tuple[OnnxPolicy, dict[str, Any]]:
    """The policy, and what is known of it: its `sha256` and, if `export` wrote it, SAVED_FACTS."""
    if not path.is_file():
        refuse(f"{path} does not exist. `certify.py export` writes such a file.")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        alone = model.SerializeToString()
        onnx.load_external_data_for_model(model, str(path.parent))
        whole = model.SerializeToString()
        session = open_session(whole)
        facts = json.loads({item.key: item.value for item in model.metadata_props}.get(FACTS_KEY, "{}"))
        version = int(facts.get("format", FORMAT))
        saved = {name: facts[name] for name in [*SAVED_FACTS, "exported_from"]} if facts else {}
        for side in ("observation_space", "action_space") if facts else ():
            build_space(saved[side])
    except Exception as error:
        refuse(f"{path} can't be read as ONNX: {first_line(error)}")
    if version > FORMAT:
        refuse(f"{path} has format {version}, and this script reads up to {FORMAT}: use a newer release.")
    inputs, outputs = ([value.name for value in side] for side in (session.get_inputs(), session.get_outputs()))
    takes_mask = bool(saved) and "mask" in [value.name for value in model.graph.input]
    if len(set(inputs) - ({"mask"} if takes_mask else set())) != 1 or len(outputs) != 1:
        cure = "export it with one input, the observations, and one output, the actions"
        refuse(f"{path} has the inputs {inputs} and the outputs {outputs}: {cure}.")
    if not all(value.type.startswith("tensor") for value in [*session.get_inputs(), *session.get_outputs()]):
        refuse(f"{path} must take and give tensors, and not sequences or maps.")
    saved["sha256"] = file_sha256(path)
    if whole != alone:  # the weights lie in another file, which the first hash does not cover
        saved["weights_sha256"] = hashlib.sha256(whole).hexdigest()
    if facts:  # our own graph gives the environment's actions, and takes the parts in their own order
        units, keys = None, ()
    return OnnxPolicy(path.name, model, (saved["mask_source"] or "info") if takes_mask else None, units, keys), saved
