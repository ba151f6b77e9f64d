"""What any report needs: a page that escapes what it is given, and figures that live inside it."""

import base64
import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

COLOURS = {"PASS": "#17692f", "FAIL": "#b3261e", "NOT SHOWN": "#8a5a00", "ink": "#1c2128", "data": "#3b6ea5"}
FIGURE_STYLE: Any = {
    "text.parse_math": False,  # a name with dollar signs is no formula
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser draws the letters, in any script
    "svg.hashsalt": "report",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


@contextlib.contextmanager
def new_figure(width: float = 4.6, height: float = 2.6) -> Iterator[Figure]:
    """A figure in the reports' style, sized in inches. Call `inline_image` on it before the block ends."""
    with matplotlib.rc_context(FIGURE_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield Figure(figsize=(width, height))


def inline_image(figure: Figure) -> str:
    """The figure as the `src` of an <img>, where no text in it can act as markup."""
    image = io.BytesIO()
    figure.savefig(image, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def render_page(template: str, **values: Any) -> bytes:
    """Fill a file of pb_certify/templates. It extends base.html, with the blocks `title` and `body`."""
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("pb_certify"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return pages.get_template(template).render(colours=COLOURS, **values).encode(errors="backslashreplace")
