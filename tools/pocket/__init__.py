"""The recipe that makes the pocket model, and its held-out evaluation."""
