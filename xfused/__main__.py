import sys

from xfused.cli import main

sys.exit(main())
