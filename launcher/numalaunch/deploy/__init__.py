"""Write what others run: Compose stacks, systemd units and the zipapp."""
