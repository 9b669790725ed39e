"""The `thinbit` command."""
