"""The native back end: a whole time loop as machine code. It imports no JAX.

`tensors` builds a `program.Program`, `passes` turns that into a kernel for a `target.Target`,
`emit` writes the kernel as a plain C function in LLVM's language, and `machine` compiles it.
`emit.c` writes the same kernel as C source.
"""
