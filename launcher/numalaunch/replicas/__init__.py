"""What `compose`, `systemd-units` and `bench` share: plans for several replicas, and nginx before them."""
