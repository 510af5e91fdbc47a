"""`python -m featurestore`."""

import os
import sys

from featurestore.cli.root import main

if __name__ == "__main__":
    # `-m` puts the working folder first, where a user's server.py or ingest.py would hide our packages.
    if sys.path[0] == os.getcwd():
        sys.path.append(sys.path.pop(0))
    main()
