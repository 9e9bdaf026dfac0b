"""How bad one sample is under each task, and how to show it to a person."""
