"""Rows that refuse a write from a holder whom a later one has overtaken."""

from typing import Any, Self

from django.db import models, router, transaction

from .._base.errors import LockLost
from .._celery.run.body import current_lease
from .._lease.lease import Lease


class FencedModel(models.Model):  # type: ignore[misc]
    """An abstract model with a `fence` column. Read a row with `fenced`, and save it as usual."""

    #: The token of the latest holder to have read the row. Only `fenced` changes it.
    fence = models.BigIntegerField(default=0, editable=False)

    #: The token that this instance was read with. `refresh_from_db` would overwrite `fence`.
    _token = 0

    class Meta:
        abstract = True

    @classmethod
    def fenced(
        cls, lease: Lease | None = None, /, *, using: str | None = None, **lookup: Any
    ) -> Self:
        """Stamp one row with the lease's token, and then read it.

        Its `save` and `delete` raise `LockLost`, and change nothing, once a later holder has
        stamped or deleted the row. Always lock a row under the same key.

        Args:
            lease: By default, that of the locked task that is running.
            using: The database. By default, the one that the routers choose for writes.
            lookup: As for `get`, whose errors it raises.

        Raises:
            LockLost: The lease has ended, or a later holder has stamped the row.
        """
        if not isinstance(lease, Lease | None):
            raise TypeError("fenced() takes the row by keyword, as in fenced(pk=7)")
        lease = lease or current_lease()
        lease.check()
        rows = cls._default_manager.using(using or router.db_for_write(cls))
        # By primary key, or a lookup that matches too much would stamp other holders' rows.
        rows = rows.filter(pk=rows.values_list("pk", flat=True).get(**lookup))
        rows.filter(fence__lt=lease.token).update(fence=lease.token)
        row: Self = rows.get(**lookup)
        if row.fence != lease.token:
            raise row._overtaken()
        row._token = lease.token
        return row

    def delete(self, using: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """Delete the row, unless it was read with `fenced` and a later holder has stamped it."""
        if not self._token:
            return super().delete(using, *args, **kwargs)
        using = using or router.db_for_write(type(self), instance=self)
        with transaction.atomic(using):
            ours = type(self)._base_manager.using(using).filter(pk=self.pk, fence=self._token)
            if not ours.update(fence=self._token):  # it also locks the row
                raise self._overtaken()
            return super().delete(using, *args, **kwargs)

    def _do_update(
        self, rows: Any, using: str, pk: Any, values: list[Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Put the check in the UPDATE that `save` makes, so that no pause can come between them."""
        values = [value for value in values if value[0].name != "fence"]
        if not self._token:
            return super()._do_update(rows, using, pk, values, *args, **kwargs)
        # Under multi-table inheritance `save` makes one for each table, in one transaction.
        if any(field.name == "fence" for field in rows.model._meta.local_fields):
            values.append((self._meta.get_field("fence"), None, self._token))
            rows = rows.filter(fence=self._token)
        if updated := super()._do_update(rows, using, pk, values, *args, **kwargs):
            return updated
        raise self._overtaken()  # Django would insert it again

    def _overtaken(self) -> LockLost:
        return LockLost(f"A later holder has stamped or deleted {self._meta.label} {self.pk}")
