import sklt

project = "sklt"
release = sklt.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "examples"]
default_role = "literal"
myst_heading_anchors = 3
napoleon_use_ivar = True
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False


def skip_metadata_routing(app, what, name, member, skip, options):
    # scikit-learn generates these methods, with links into its own manual.
    return skip or name.endswith(("_request", "_routing")) or None


def setup(app):
    app.connect("autodoc-skip-member", skip_metadata_routing)
