"""Results as tables for the terminal, as JSON, CSV and a plot, and as an HTML page."""
