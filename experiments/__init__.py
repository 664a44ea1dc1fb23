"""What stands above the method, and may import all of it. Each module here is a `python -m` command.

The packages beside them hold what the commands are built from.
"""
