"""The native back end: a step's whole time loop as machine code for this processor.

`plan` turns a step into a `description.Kernel`, by way of `rows`, `translation` and `scheduling`.
`division` shares the kernel among threads and caches, `generator` writes it as LLVM IR, and
`runtime` compiles that and hands it to XLA.
"""
