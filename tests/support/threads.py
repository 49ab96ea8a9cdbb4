"""Tell the threads that compute from those that sleep."""


def busy_threads(process, work):
    """The threads that used over a fifth of the busiest one's CPU time while `work` ran.

    Comparing threads with each other, not with the clock, keeps the answer the same on a loaded machine.
    """
    before = _cpu_seconds(process)
    work()
    used = {thread: seconds - before.get(thread, 0) for thread, seconds in _cpu_seconds(process).items()}
    return [thread for thread, seconds in used.items() if seconds > max(used.values()) / 5]


def _cpu_seconds(process):
    return {thread.id: thread.user_time + thread.system_time for thread in process.threads()}
