"""Sphinx's settings for `make docs`."""

from typing import get_args

import agent_trace
import spanwise
from spanwise import evals, models, service, stores, temporal, testing, tracing

project = html_title = "spanwise"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
# Docstrings put code in single backticks, as editors show it.
default_role = "code"
add_module_names = False
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
napoleon_use_ivar = True
# The overloads that type checkers need would bury the arguments.
autodoc_typehints = "none"
python_maximum_signature_line_length = 100
smartquotes = False

_PACKAGES = (spanwise, evals, models, service, stores, temporal, testing, tracing, agent_trace)
_PUBLIC = [getattr(package, name) for package in _PACKAGES for name in package.__all__] + [*get_args(spanwise.Event)]


def _skip_internal(app, container, name, member, skip, options):
    """A module such as `spanwise.items` also defines names that no package exports."""
    return True if container == "module" and not any(member is public for public in _PUBLIC) else None


def _show_indented_text_as_code(app, kind, name, member, options, lines):
    """Editors read docstrings as Markdown, in which indentation is enough. Sphinx needs a `::` before it."""
    for position in reversed(range(2, len(lines))):
        if lines[position].startswith("    ") and not lines[position - 1] and not lines[position - 2].startswith(" "):
            lines[position:position] = ["::", ""]


def setup(app):
    app.connect("autodoc-process-docstring", _show_indented_text_as_code, priority=400)
    app.connect("autodoc-skip-member", _skip_internal)
