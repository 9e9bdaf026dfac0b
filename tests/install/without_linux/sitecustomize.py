"""With this folder on PYTHONPATH, every Python process lacks what Linux has and macOS has not.

psutil reads /proc through the plain `open`, and so goes on working, as it does there.
"""

import errno
import multiprocessing
import pathlib
import platform
import resource

import psutil


def _hiding_proc(method):
    def hiding(path, *arguments, **options):
        if str(path).startswith(("/proc/", "/sys/")):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))
        return method(path, *arguments, **options)

    return hiding


def _denied(process):
    raise psutil.AccessDenied(process.pid)


pathlib.Path.open = _hiding_proc(pathlib.Path.open)
pathlib.Path.stat = _hiding_proc(pathlib.Path.stat)
platform.libc_ver = lambda *arguments, **options: ("", "")
psutil.Process.memory_full_info = _denied
multiprocessing.set_start_method("spawn")
resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
