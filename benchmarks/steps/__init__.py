"""Steps from many fields, under `nj.scan` and `lax.scan`."""
