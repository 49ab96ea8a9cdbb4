"""Register the OCI runtime with a container engine: `numalaunch install-runtime`."""
