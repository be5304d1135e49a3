"""Policies as ONNX files: a traced JAX function, translated one primitive at a time."""
