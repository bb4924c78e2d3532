"""Development scripts. Run them from the repository root: `python -m scripts.NAME`."""
