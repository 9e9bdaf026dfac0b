"""Each kind of stage: its options, its edges, and the few lines that call the work.

These modules load without torch, so that a config is refused at once. `run` imports the rest.
"""
