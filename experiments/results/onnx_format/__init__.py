"""Writes a policy as ONNX, by tracing it in JAX and translating one primitive at a time."""
