"""Makes the environments of the libraries that Troupe knows by name."""
