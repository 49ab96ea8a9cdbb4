"""Each family of accelerators, loaded only on a machine that has it."""
