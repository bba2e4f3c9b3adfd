"""From logits to tokens: settings, logits processors, grammars and the verification of trees."""
