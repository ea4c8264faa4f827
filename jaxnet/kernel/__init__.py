"""The CPU's kernel for matrix products and convolutions. docs/architecture.md explains the design.

Read the modules in this order, from JAX down to the machine:

- `forms` describes an operation, and `primitive` makes it a JAX primitive.
- `calls` and `plan` turn an operation into loop nests, and encode those as integers.
- `tiles` (microkernels and packing), `blocks` (cache blocking) and `threads` write the code for those.
- `replicas` and `all_reduce` run one program on every core, for data parallelism.
- `code`, `vectors`, `ffi` and `library` are the tools that write the code, compile it and hand it to XLA.
"""
