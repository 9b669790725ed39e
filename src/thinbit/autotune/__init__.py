"""The autotuner. pipeline.py has its stages in order."""
