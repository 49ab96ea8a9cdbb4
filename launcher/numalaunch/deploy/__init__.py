"""Write what others run: Compose stacks and the zipapp."""
