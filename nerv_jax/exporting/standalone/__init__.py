"""A model's stream as C source, and from that as WebAssembly."""
