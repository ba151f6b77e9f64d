"""One page about a result from logs, for a clinician: the gain, who gets what, and what it rests on."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from pb_certify.certificate.pages import render_page, scale_for
from pb_certify.certificate.record import Certificate
from pb_certify.certificate.wording import confidence, round_down, round_up, summary

WEIGHT_BINS = ("0", "below 0.5", "below 0.8", "below 1.25", "below 2", "below 5", "below 20", "more")


@dataclasses.dataclass
class Words:
    """Numbers in the outcome's own units. A gain is above 0 where it is for the better."""

    certificate: Certificate

    @property
    def scale(self) -> int:
        return 100 if self.certificate.yes_or_no else 1

    def number(self, value: float) -> str:
        """An average of a yes or no is never rounded to 0 or 100."""
        digits = next((n for n in range(3, 17) if f"{abs(self.scale * value):.{n}g}" != "100"), 3)
        return f"{float(f'{self.scale * value:.{digits}g}') + 0:,.12g}"

    def level(self, value: float) -> str:
        return self.number(value) + " of 100" * (self.scale > 1)

    def change(self, gain: float, size: str | None = None) -> str:
        ways = ("more of 100", "fewer of 100") if self.scale > 1 else ("higher", "lower")
        return f"{size or self.number(abs(gain))} {ways[self.certificate.sign * gain < 0]}"

    def at_worst(self, bound: float) -> str:
        """A lower bound on a gain."""
        if bound > 0:
            return f"at least {self.change(bound, round_down(self.scale * bound, 3))}"
        return f"possibly worse, up to {self.change(bound or -1, round_up(-self.scale * bound, 3))}"

    def own_bound(self) -> str | None:
        lower, upper, unit = self.certificate.lower_bound, self.certificate.upper_bound, " of 100" * (self.scale > 1)
        if upper is not None:
            return f"at most {round_up(self.scale * upper, 4)}{unit}"
        return None if lower is None else f"at least {round_down(self.scale * lower, 4)}{unit}"

    def shares(self, chances: Sequence[float]) -> list[str]:
        """The likeliest first."""
        pairs = sorted(zip(self.certificate.actions or (), chances, strict=True), key=lambda pair: -pair[1])
        said = {action: "under 1%" if p < 0.005 else "over 99%" if p >= 0.995 else f"{p:.0%}" for action, p in pairs}
        lines = [f"{action}" + f" ({said[action]})" * (p < 1) for action, p in pairs if p > 0]
        return lines if len(lines) < 7 else [*lines[:5], f"{len(lines) - 5} others"]


def gain_of(certificate: Certificate) -> dict[str, Any] | None:
    """The one estimate of the gain, with the ends of what is said of it, and a scale for them."""
    if certificate.withheld:
        return None
    if certificate.estimate:
        about, ends = certificate.estimate["gain"]["mean"], certificate.estimate["gain"]["interval"]
    elif certificate.improvement and certificate.improvement["lower_bound"] is not None:
        about, ends = certificate.improvement["estimate"], [certificate.improvement["lower_bound"]]
    else:
        return None
    return dict(about=about, ends=ends, x=scale_for([0, about, *ends]))


def log_page(certificate: Certificate, states: Sequence[dict[str, Any]] = ()) -> bytes:
    """`states` stand in for the groups of a policy that has none."""
    kind = "NOT SHOWN" if certificate.withheld else "ESTIMATE" if certificate.estimate else certificate.verdict
    lines = summary(dataclasses.replace(certificate, groups=None)).split("\n")
    return render_page(
        "logs.html", c=certificate, kind=kind or "No verdict", words=Words(certificate), gain=gain_of(certificate),
        outcome=certificate.column or "the outcome", sure=confidence(certificate.delta), lines=lines,
        rules=certificate.groups or states, weights=zip(WEIGHT_BINS, certificate.weight_counts or (), strict=False),
    )  # fmt: skip
