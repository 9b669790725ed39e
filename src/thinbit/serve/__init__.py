"""`thinbit serve`: OpenAI's HTTP API in front of one scheduler. It needs the `serve` extra."""
