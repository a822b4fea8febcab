"""The GPUs and the interpreter, and whether a failure is their fault."""
