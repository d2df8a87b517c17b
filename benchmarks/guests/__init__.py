"""Our loop inside the code of other libraries."""
