"""From logits to tokens, on the sampling rank. All its state is rebuilt from a submission."""
