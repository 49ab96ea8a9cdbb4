"""Turn samples into figures, and store and show them."""
