"""`check` and `repin`: sample a running process tree, judge the sample, and move the tree onto a fresh plan."""
