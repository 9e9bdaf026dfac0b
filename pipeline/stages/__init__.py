"""Each kind of stage: its options, the stages that it reads, and the call that does its work.

Except for `functions`, these modules load without torch, so that a bad config is refused at once.
"""
