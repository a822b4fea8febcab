"""The probe's JAX side."""
