"""What numalaunch-runc does to a container's OCI spec: load it, apply a list of named changes, and write it.

This runs as root on the host. All that comes from a container, its variables and its files, is only data.
"""
