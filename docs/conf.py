"""Settings of the site that `make docs` builds."""

import sys
from pathlib import Path

import nerv_jax

sys.path.insert(0, str(Path(__file__).parent / "_ext"))

project, release = "nerv_jax", nerv_jax.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "reference", "repository"]

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
myst_heading_anchors = 3
smartquotes = False  # it would turn the dashes of options into one

default_role = "literal"  # docstrings put code between single backticks
napoleon_numpy_docstring = False
autodoc_preserve_defaults = True
maximum_signature_line_length = 88
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"
