"""Where lookup finds its candidates: the sequence itself, earlier answers, and a prediction."""
