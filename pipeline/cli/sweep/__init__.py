"""Sweeps: Hydra's launchers start the jobs, and each job runs in a process of its own."""
