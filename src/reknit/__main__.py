import sys

from reknit.cli import main

sys.exit(main())
