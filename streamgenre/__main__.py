"""The entry point of `python -m streamgenre`."""

from streamgenre.cli import main

if __name__ == "__main__":
    main()
