"""The certificate, as every command fills it in and as it is saved. docs/formats.md explains its keys."""

import dataclasses
import datetime
from dataclasses import field
from typing import Any

from pb_certify.certificate.claim import Claim
from pb_certify.errors import tell
from pb_certify.files import FORMAT, package_versions


@dataclasses.dataclass(kw_only=True)
class Certificate:
    """Until `in_own_units`, outcomes for which lower is better are negated, and every bound is a lower one."""

    # What was asked
    format: int = FORMAT
    script: str = "certify"
    subject: str
    delta: float
    threshold: float | None
    floor: float | None
    floor_source: str | None
    clip_below: float | None
    horizon: int | None
    gamma: float | None = 1.0
    seed: int | None

    # What was found
    statement: str = ""
    verdict: str | None = None
    withheld: str | None = None
    lower_bound: float | None = None
    upper_bound: float | None = None
    method: str | None = None
    quantile: dict[str, Any]
    cvar: dict[str, Any]
    below_clip: dict[str, Any] | None = None
    episodes: int = 0
    pilot_episodes: int = 0
    mean_return: float | None = None
    assumptions: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    # Where it came from
    source: str | None = None
    source_sha256: str | None = None
    policy_sha256: str | None = None
    files: dict[str, str] | None = None
    source_from_here: str | None = None
    outputs: dict[str, str] | None = None
    record_sha256: str | None = None
    date: str = field(default_factory=lambda: datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"))
    versions: dict[str, str] = field(default_factory=lambda: dict(package_versions()))

    # From a simulator
    env_id: str | None = None
    env_kwargs: dict[str, Any] | None = None
    wrappers: list[str] | None = None
    from_env_fn: bool | None = None
    global_step: int | None = None
    policy_path: str | None = None
    weights_sha256: Any = None
    exported_from: str | None = None
    onnx_actions: str | None = None
    onnx_keys: list[str] | None = None
    onnx_inputs: list[str] | None = None
    onnx_output: str | None = None

    # From a file
    read: str | None = None
    column: str | None = None
    outcome: str = "return"
    outcome_values: dict[str, str] | None = None
    better: str = "higher"
    group_column: str | None = None
    independent_groups: int | None = None
    return_max: float | None = None

    # From a log
    yes_or_no: bool = False
    logged_mean_return: float | None = None
    highest_return: float | None = None
    features: list[str] | None = None
    improvement: dict[str, Any] | None = None
    comparisons: list[dict[str, Any]] | None = None
    estimate: dict[str, Any] | None = None
    overlap: dict[str, Any] | None = None
    weight_counts: list[int] | None = None
    unlisted_share: float | None = None
    learning_episodes: int | None = None
    fresh_split: bool = False
    step_size: float | None = None
    actions: list[Any] | None = None
    groups: list[dict[str, Any]] | None = None

    @property
    def sign(self) -> int:
        return -1 if self.better == "lower" else 1

    @property
    def arms_first(self) -> bool:
        """Whether a trial's arms are the first question. A policy that the user brought comes before them."""
        return bool(self.comparisons) and self.script == "improve_offline"

    def warn(self, text: str) -> None:
        """Print a warning, and keep it. What could make a PASS false is a `Doubt`, and never this."""
        if text not in self.warnings:
            tell(f"warning: {text}" + "." * (text[-1] not in ".?"))
            self.warnings.append(text)

    def in_own_units(self) -> "Certificate":
        """The last step where lower is better, so that no key holds a number of the wrong sign."""
        if self.sign > 0:
            return self
        tails: dict[str, Any] = {
            name: tail | {"lower_bound": None, "upper_bound": negated(tail["lower_bound"])}
            for name, tail in (("quantile", self.quantile), ("cvar", self.cvar))
        }
        return dataclasses.replace(
            self, lower_bound=None, upper_bound=negated(self.lower_bound), floor=None, floor_source=None,
            mean_return=negated(self.mean_return), logged_mean_return=negated(self.logged_mean_return), **tails,
        )  # fmt: skip


def negated(value: float | None) -> float | None:
    return None if value is None else 0.0 - value


def blank_certificate(claim: Claim, subject: str, floor: float | None, **facts: Any) -> Certificate:
    """A certificate with no result yet."""
    floor_source = None if floor is None else "declared" if claim.clip_below is None else "clipped"
    asked: dict[str, Any] = dict(
        subject=subject, delta=claim.delta, threshold=claim.threshold, floor=floor, floor_source=floor_source,
        clip_below=claim.clip_below, horizon=claim.horizon, seed=claim.seed, return_max=claim.return_max,
        quantile={"level": claim.quantile or 0.05, "lower_bound": None},
        cvar={"level": claim.cvar or 0.1, "lower_bound": None},
    )  # fmt: skip
    return Certificate(**asked | facts)
