"""`python -m fastbdl`."""

from fastbdl.cli import main

if __name__ == "__main__":
    main()
