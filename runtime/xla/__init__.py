"""Holds every setting of XLA and of JAX's devices. Importing these modules does not load JAX.

JAX fixes its threads, devices and dispatch for the whole process. So Troupe chooses them only in processes of its
own; a library call leaves its caller's as they were, and computes on a device of its own.
"""
