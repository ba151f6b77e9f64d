"""No PASS over a doubt: what speaks against an assumption withholds every bound, unless the user takes it on."""

import dataclasses
from collections.abc import Iterable

from pb_certify.certificate.claim import Claim
from pb_certify.certificate.wording import Certificate
from pb_certify.errors import flag

# Each setting by which a user takes an assumption on themselves, and that assumption.
ASSUMPTIONS = {
    "assume_independent": "the episodes are independent",
    "one_scenario": "one scenario is all that matters",
    "assume_one_policy": "all episodes are of one frozen policy, in an order that means nothing",
    "assume_complete": "no episode was cut off, or left out for its outcome",
    "assume_step_rewards": "each row has its own step's reward",
    "assume_recorded_probs": "the probabilities are the recorded ones, with all their digits",
    "assume_random_seed": "the seed was drawn at random",
}


@dataclasses.dataclass(frozen=True)
class Doubt:
    seen: str
    cure: str
    setting: str | None = None  # one of ASSUMPTIONS; None if the data rule the assumption out


def weigh(certificate: Certificate, claim: Claim, doubts: Iterable[Doubt]) -> bool:
    """Put each doubt into the statement, as an assumption or as a reason to withhold. Returns whether any withholds."""
    reasons = []
    for doubt in doubts:
        if doubt.setting is None:
            reasons.append(f"{doubt.seen}; {doubt.cure}")
        elif getattr(claim, doubt.setting, False):
            certificate["assumptions"].append(f"{ASSUMPTIONS[doubt.setting]}, although {doubt.seen}")
        else:
            reasons.append(f"{doubt.seen}; {doubt.cure}, or give {flag(doubt.setting)} if {ASSUMPTIONS[doubt.setting]}")
    if reasons:
        earlier = [certificate["withheld"]] if certificate["withheld"] else []
        certificate.update(withheld=". Also, ".join(reasons + earlier), lower_bound=None, method=None, below_clip=None)
        certificate["quantile"]["lower_bound"] = certificate["cvar"]["lower_bound"] = None
        del certificate["notes"][1:]  # all but the plain average is advice about a bound
    return bool(reasons)
