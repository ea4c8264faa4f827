"""The `jaxnet` command. It lies outside the library so that `--help` need not wait for JAX to load."""
