"""Speculative decoding: something cheap guesses a sequence's next tokens, and one pass of the model verifies them."""
