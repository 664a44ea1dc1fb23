"""What the method stands on. Nothing here imports the top level or `experiments`, or knows the method.

The modules in this folder serve every script: settings, errors, progress, signals and users' functions.
"""

import signal
import sys

if not hasattr(signal, "SIGALRM"):  # every script comes here before it needs anything else that Windows lacks
    print("nanosatori: error: this needs Linux, macOS or WSL", file=sys.stderr)
    sys.exit(2)
