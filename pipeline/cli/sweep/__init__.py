"""Sweeps: Hydra's launchers start the jobs, and each job runs in a process of its own.

Every job is checked before the first starts. A job reads its config and the user's code when it
starts, so those must not change while jobs are queued. Ctrl-C stops every job, on Slurm too.

A speed-up is always a ratio within one job, since jobs are timed minutes apart, perhaps on other
hosts. A sweep over runtimes therefore ends with one more run, which times the jobs' files together.
"""
