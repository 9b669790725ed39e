"""Language models and text encoders: generating, making batches of text, and scoring."""
