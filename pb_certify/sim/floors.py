"""What a policy's episodes say of the floor."""

import sys
from typing import Any

import numpy as np

from pb_certify.bounds import below_floor, fault_in
from pb_certify.certificate.doubts import reward_fault
from pb_certify.certificate.record import Certificate
from pb_certify.sim.simulator import trained_alike


def broken_floor(
    certificate: Certificate, saved: dict[str, Any], reward_min: float | None, outcomes: np.ndarray
) -> list[str | None]:
    """What disproves a declared floor, other than the returns of these episodes."""
    faults, trained = [reward_fault(reward_min, outcomes["lowest_reward"].min())], saved.get("lowest_return")
    if certificate.floor_source == "declared" and trained is not None and trained_alike(saved, vars(certificate)):
        fault = fault_in(np.array([trained]), certificate.floor)
        faults.append(fault and f"in training, {fault}")
    return faults


def clip_by_pilot(certificate: Certificate, pilot: np.ndarray, counted: np.ndarray) -> list[str]:
    """With no floor, guess none: bound a clipped mean. Nobody asked for that, so it must hide no counted episode."""
    clip = max(min(0.0, 2 * float(pilot.min())), -sys.float_info.max)
    certificate.floor = clip
    certificate.floor_source = "clipped"
    certificate.clip_below = clip
    if not below_floor(counted, clip):
        return []
    cure = "give a floor, by --return-min or --reward-min, or choose the clip with --clip-below"
    return [f"an episode returned {counted.min():.8g}, below the clip that stands in for a floor; {cure}"]
