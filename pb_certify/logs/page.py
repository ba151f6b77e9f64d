"""One page about a result from logs: the result, the policy, the assumptions and the overlap."""

import dataclasses

from pb_certify.certificate.pages import COLOURS, inline_image, new_figure, render_page
from pb_certify.certificate.record import Certificate
from pb_certify.certificate.wording import summary
from pb_certify.logs.estimate import with_range

WEIGHT_BINS = ("0", "< 0.5", "< 0.8", "< 1.25", "< 2", "< 5", "< 20", "more")


def headline(certificate: Certificate) -> tuple[str, str]:
    """The kind of result, and what it means."""
    if certificate.withheld:
        return "NOT SHOWN", "The log speaks against an assumption, so no bound is given."
    if certificate.estimate:
        return "ESTIMATE", "Not a certificate, and no verdict: the logging policy's probabilities were estimated."
    if certificate.verdict:
        return certificate.verdict, summary(certificate).rpartition("\n")[2].partition(": ")[2].replace("the", "The", 1)
    return (
        "No verdict",
        "None was asked for: --return-max compares with the logging policy, and --threshold with a value.",
    )


def weights_image(counts: list[int]) -> str:
    with new_figure(5.6, 2.4) as figure:
        axes = figure.subplots()
        axes.bar_label(axes.bar(WEIGHT_BINS, counts, color=COLOURS["data"]), [f"{count:,}" for count in counts])
        axes.set(xlabel="weight", ylabel="episodes")
        return inline_image(figure)


def log_page(certificate: Certificate) -> bytes:
    kind, meaning = headline(certificate)
    lines = summary(dataclasses.replace(certificate, groups=None, verdict=None, threshold=None)).split("\n")
    findings = [line for line in lines if not line.startswith(("Overlap:", "If everyone"))]
    image = weights_image(certificate.weight_counts or [])
    return render_page(
        "logs.html", c=certificate, kind=kind, meaning=meaning, findings=findings, image=image, with_range=with_range
    )
