"""File formats, one module or package each, behind one registry."""
