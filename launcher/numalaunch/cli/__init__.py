"""click wiring. Each command calls one function of a layer below."""
