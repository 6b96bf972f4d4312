"""HTML rendering of a report: report.html and the notebook fragment."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from prunus.report import chart, formatting, summary
from prunus.report.inspection import group_pins_by_reason
from prunus.report.schema import Report


def render_page(report: Report, usage: str | None = None) -> str:
    """Return `report` as a self-contained page that ends with the snippet `usage`."""
    report = report.shorten_paths()
    pins = group_pins_by_reason(report.pins)
    return render_template("page.html", report=report, pins=pins, usage=usage)


def render_fragment(report: Report, usage: str | None = None) -> str:
    """Return the goals, the before-and-after table and the snippet `usage` for a notebook."""
    return render_template("notebook.html", report=report.shorten_paths(), usage=usage)


def render_template(name: str, **variables: Any) -> str:
    """Return the template called `name`, with `variables` escaped as HTML."""
    return _create_environment().get_template(name).render(variables)


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("prunus.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(chart=chart, formatting=formatting, summary=summary)
    return environment
