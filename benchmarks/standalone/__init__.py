"""Exported C and WebAssembly against their peers."""
