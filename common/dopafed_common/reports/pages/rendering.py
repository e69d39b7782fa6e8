"""Filling a template. Every value is escaped, and the page's own policy forbids what might slip through."""

import functools
from typing import Any

import jinja2

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; base-uri 'none'"


def render(package: str, template: str, **values: Any) -> str:
    """`package` has a folder `templates`, whose pages may extend page.html."""
    return _environment(package).get_template(template).render(policy=POLICY, **values)


@functools.cache
def _environment(package: str) -> jinja2.Environment:
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader("dopafed_common.reports.pages")])
    return jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
