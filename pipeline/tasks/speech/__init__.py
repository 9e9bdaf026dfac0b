"""Speech recognition, scored by the word error rate of greedy transcripts."""
