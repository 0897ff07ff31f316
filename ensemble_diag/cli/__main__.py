"""Run the command line as `python -m ensemble_diag.cli`."""

from ensemble_diag.cli import main

if __name__ == "__main__":
    main()
