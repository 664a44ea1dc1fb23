"""What the method stands on. Nothing here imports the top level or `experiments`, or knows the method.

The modules in this folder serve every script: settings, errors, progress, signals and users' functions.
"""
