"""What `compose` and `bench` share: plans for several replicas, nginx and local processes."""
