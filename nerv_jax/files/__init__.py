"""Opening, decoding and atomically writing files."""
