"""For each task, how to rank samples by their damage and how to show them."""
