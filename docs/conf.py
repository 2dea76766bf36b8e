"""Sphinx's settings for the site: make docs"""

import re

project = "jaxreg"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = project
html_show_copyright = False
default_role = "py:obj"
myst_heading_anchors = 3
napoleon_use_ivar = True
autodoc_typehints = "none"
autodoc_default_options = {"members": True, "member-order": "alphabetical"}


def _plain_bars(app, what, name, member, options, lines):
    """In a formula |w| is an absolute value, not a substitution."""
    lines[:] = [line if ">>>" in line else re.sub(r"\|(?=\S)", r"\\|", line) for line in lines]


def setup(app):
    app.connect("autodoc-process-docstring", _plain_bars)
