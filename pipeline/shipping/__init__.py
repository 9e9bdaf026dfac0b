"""From a float model to the file to ship, with the files that go beside it."""
