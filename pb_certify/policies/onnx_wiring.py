"""What each input of an ONNX graph is fed, and which output is the action. What the names leave open is asked."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from pb_certify.certificate.doubts import Question
from pb_certify.errors import refuse

# What an input can be fed, besides a part of the observation or what an output gave at the step before.
OBSERVATION, MASK, CONSTANTS = "OBSERVATION", "MASK", {"ZEROS": 0, "ONES": 1}
OPEN = "SOURCE"
Part = tuple[tuple[Any, ...], gym.Space]  # the keys that lead to it, and its space


@dataclasses.dataclass(frozen=True)
class Declared:
    """What the user says of another library's graph: the flags, or keys of a plan, that start with onnx."""

    actions: str | None = None
    keys: Sequence[str] = ()
    inputs: Sequence[str] = ()
    output: str | None = None

    def __post_init__(self) -> None:
        if self.actions not in (None, "clip", "env", "unit"):
            refuse(f'onnx_actions must be "clip", "env" or "unit", not {self.actions!r}.')
        if not all(isinstance(key, str) for key in self.keys):
            refuse(f"onnx_keys must be a list of names, not {self.keys}.")
        if not all(isinstance(pair, str) and "=" in pair for pair in self.inputs):
            refuse(f"each of the ONNX inputs must be written as INPUT={OPEN}, and these are {list(self.inputs)}.")


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or output of a graph."""

    dtype: np.dtype
    shape: list[int | None] | None  # None where the file leaves a size open, or all of the shape
    optional: bool = False  # an input with a default
    samples: bool = False  # an output that depends on a random draw

    def __str__(self) -> str:
        shape = "any shape" if self.shape is None else f"shape {['any' if n is None else n for n in self.shape]}"
        return f"{self.dtype} of {shape}" + ", sampled" * self.samples

    @property
    def least(self) -> list[int]:
        """The shape for a batch of one."""
        return [1] if self.shape is None else [1 if size is None else size for size in self.shape]

    def holding(self, sizes: Sequence[int], recurrent: bool = True) -> list[int] | None:
        """Its shape for one value of these sizes, if that fits. Behind the batch's axis, one of open size is for a
        sequence, and only a graph that keeps its own state can take that a step at a time."""
        if self.shape is None:
            return [1, *sizes]
        spare = len(self.shape) - len(sizes)
        shape = [1] * spare + list(sizes)
        fits = spare >= 0 and all(a in (b, None) for a, b in zip(self.shape, shape, strict=True))
        return shape if fits and (recurrent or None not in self.shape[1:spare]) else None

    def layout_for(self, space: gym.Space, recurrent: bool = True) -> tuple[str, list[int]] | None:
        """How a value of the space goes in, and in what shape: "raw", "flat" as by Gymnasium, or "channels first"."""
        own: Any = space.shape  # None for a Tuple or a Dict
        forms: list[tuple[str, Any]] = [] if own is None else [("raw", own), ("raw", [math.prod(own)])]
        forms += [("flat", [gym.spaces.flatdim(space)])] * (self.dtype.kind == "f")
        if own is not None and len(own) == 3:
            forms.append(("channels first", [own[2], *own[:2]]))
        shapes = [(form, self.holding(sizes, recurrent)) for form, sizes in forms]
        return next(((form, shape) for form, shape in shapes if shape is not None), None)


def parts_of(space: gym.Space, path: tuple[Any, ...] = ()) -> dict[str, Part]:
    """The parts of a Dict or Tuple in Gymnasium's order, by name."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return {".".join(map(str, path)): (path, space)} if path else {}
    inner = space.spaces.items() if isinstance(space, gym.spaces.Dict) else enumerate(space.spaces)
    return {name: part for key, each in inner for name, part in parts_of(each, (*path, key)).items()}


def stem(name: str, marks: str) -> list[str]:
    """What h_in has in common with h_out, state_in_0 with state_out_0, memory with next_memory, and c0 with cn."""
    words = re.findall(r"[a-z]+|\d+", re.sub(r"^([hc])_?[0n]$", r"\1", name.lower()))
    words = [word for word in words if word not in marks.split()]
    return words if any(word.isalpha() and word not in ("obs", "observation", "action") for word in words) else []


class Wiring:
    """A graph joined to one environment. `sources` says what each input is fed."""

    def __init__(self, inputs: dict[str, Port], outputs: dict[str, Port], env: gym.Env, declared: Declared) -> None:
        self.inputs, self.outputs, self.declared = inputs, outputs, declared
        self.seen, self.actions, self.parts = env.observation_space, env.action_space, parts_of(env.observation_space)
        self.has_choices = isinstance(self.actions, gym.spaces.Discrete | gym.spaces.MultiDiscrete)
        self.known = [OBSERVATION, *self.parts, *[MASK] * self.has_choices, *CONSTANTS, *outputs]
        if declared.keys and sorted(declared.keys) != sorted(self.parts):
            refuse(f"the ONNX keys {list(declared.keys)} must name each part of the observation once: {[*self.parts]}.")
        given = {name: source for name, _, source in (pair.partition("=") for pair in declared.inputs)}
        self.strays = [name for name in given if name not in inputs]
        found = {name: given.get(name) or self.source_by_name(name) for name in inputs}
        self.sources = {name: source for name, source in found.items() if source or not inputs[name].optional}
        left = [name for name, source in self.sources.items() if not source]
        if len(left) == 1 and not self.observed:
            self.sources[left[0]] = OBSERVATION
        self.states = {name: source for name, source in self.sources.items() if self.is_output(source)}
        carried = [source for name, source in self.states.items() if name not in given]
        self.choices = {name: port for name, port in outputs.items() if name not in carried} or outputs
        self.output = declared.output or self.evident_action()

    def is_output(self, source: str) -> bool:
        return source in self.outputs and source not in self.parts

    @property
    def observed(self) -> dict[str, Part]:
        """The inputs that take the observation, or a part of it."""
        parts = self.parts | {OBSERVATION: ((), self.seen)}
        return {name: parts[source] for name, source in self.sources.items() if source in parts}

    def source_by_name(self, name: str) -> str:
        port = self.inputs[name]
        required = [other for other, each in self.inputs.items() if not each.optional]
        for part in name, re.sub(r"^obs(ervations?)?[_./]", "", name):
            if part in self.parts and port.layout_for(self.parts[part][1]) and not port.optional:
                return part
        if self.has_choices and re.fullmatch("action_masks?", name):
            return MASK
        own = stem(name, "in ins input prev") if required != [name] else []
        later = [other for other in self.outputs if own and own == stem(other, "out outs output next new")]
        return later[0] if len(later) == 1 and self.is_output(later[0]) else ""

    def evident_action(self) -> str:
        """The only output; the only one that is called an action; or the first, if no other could be an action."""
        named = [name for name in self.choices if "action" in name.lower()]
        if len(self.choices) == 1:
            return next(iter(self.choices))
        if named:
            return named[0] if named in (["action"], ["actions"]) else ""
        size, whole = math.prod(self.actions.shape or ()), self.has_choices
        fitting = [
            name
            for name, port in self.choices.items()
            if not (port.shape and all(port.shape[1:]) and math.prod(port.least) != size)
            and (port.dtype.kind != "f") == whole
        ]
        alone = fitting == [*self.choices][:1] and (whole or size > 1)  # one float may as well be a value
        return fitting[0] if alone else ""

    def questions(self, graph: str) -> list[Question]:
        questions = []
        if self.strays or not (self.observed and all(source in self.known for source in self.sources.values())):
            sources = {name: source if source in self.known else OPEN for name, source in self.sources.items()}
            line = tuple(f"{name}={source if self.observed else OPEN}" for name, source in sources.items())
            ports = "; ".join(f"{name}, {self.inputs[name]}" for name in sources)
            meaning = f"for {OPEN}, one of {', '.join(self.known)}. An output stands for its value at the step before"
            problem = f"has no input {self.strays[0]}" if self.strays else "does not say what each input is fed"
            questions.append(Question("onnx_inputs", f"{graph} {problem} (it takes {ports})", {line: meaning}))
        if self.output not in self.outputs:
            problem = f"has no output {self.output}" if self.output else "has several outputs"
            answers = {name: str(port) for name, port in self.choices.items()}
            hint = " (Stable-Baselines3 puts it first)" * ("action" not in "".join(answers))
            questions.append(Question("onnx_output", f"{graph} {problem}: say which is the action{hint}", answers))
        return questions
