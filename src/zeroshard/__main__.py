import sys

from zeroshard._cli import main

sys.exit(main())
