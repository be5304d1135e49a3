"""With an environment written in JAX, acting, replay and learning are one program on the device."""
