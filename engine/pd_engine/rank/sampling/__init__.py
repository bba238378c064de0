"""From logits to tokens, on the sampling rank. All its state can be rebuilt from the tokens so far."""
