"""Writes a kernel in LLVM's language. Only `code` knows how that is spelt."""
