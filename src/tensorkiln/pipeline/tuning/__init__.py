"""`tune=True`: times the candidates of a program's kernels on this machine, and remembers the winners."""
