"""A report is written as each stage ends, so a run that is cut short keeps its finished stages.

- After Ctrl-C, SIGTERM or SIGHUP, the status is `interrupted` and the exit status is 130. A stage
  that ignores the signal is ended by a second one, which is sent for you after 5 s.
- After SIGKILL or a crash, a watchdog process ends what the run started, removes its temporary
  folders, and marks the report `interrupted`.
- If the report's disk is full, the run stops with exit status 1, and the error names the file. If
  another disk is full, such as that of `TMPDIR`, only that stage fails.
- If a page cannot be drawn, the results are kept, and `quantscope report render DIR` tries again.
- Ctrl-C stops all of a sweep's jobs. If the sweep is killed or loses its terminal, its Slurm jobs
  go on, and `quantscope report render DIR` then writes its table.
- Slurm stops a job `signal_delay_s` (120) before its time limit, and starts a requeued job afresh.
"""
