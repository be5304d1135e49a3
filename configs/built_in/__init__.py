"""The built-in agents' configs. They need no JAX, so help can import them."""
