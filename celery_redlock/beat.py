"""Any number of beats at once: `celery beat -S celery_redlock.beat:Scheduler`."""

from celery import beat

from ._celery.beat.scheduling import RedlockSchedulerMixin

__all__ = ["RedlockSchedulerMixin", "Scheduler"]


class Scheduler(RedlockSchedulerMixin, beat.Scheduler):  # type: ignore[misc]
    """Sends each tick of `beat_schedule` once, however many beats run.

    The last runs are kept on the lock nodes, so there is no schedule file. If a beat dies or
    stalls around a publish, another sends the same message again: a `LockedTask` still runs
    once, and a plain task may run twice.
    """

    def setup_schedule(self) -> None:
        """Load `beat_schedule`, then Celery's own entries, which the merge would remove."""
        self.merge_inplace(self.app.conf.beat_schedule)
        self.install_default_entries(self.schedule)
