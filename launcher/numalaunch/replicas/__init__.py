"""Several replicas behind nginx: `compose` writes them down, and `bench` measures them."""
