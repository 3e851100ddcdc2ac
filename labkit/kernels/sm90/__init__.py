"""Two GEMMs for Hopper, in Gluon: `decode.py` for few tokens, and `prefill.py` for many.

Gluon lets a kernel say when each copy starts, and give its warps different roles. Both pass their operands through
stages in shared memory (`pipeline.py`), and both give the generic GEMM's bits. They have no interpreter.
"""
