"""transformers' MiniMax-M3 as an oracle for Sluice. It shares no code with Sluice."""
