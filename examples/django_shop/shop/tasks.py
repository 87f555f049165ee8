from celery import shared_task
from celery.contrib.django.task import DjangoTask

from celery_redlock import LockedTask

from .models import Order, Statement


class LockedDjangoTask(LockedTask, DjangoTask):
    """`DjangoTask` brings `delay_on_commit`."""


@shared_task(base=LockedDjangoTask, lock_key="customer:{customer}", lock_unique="until_start")
def refresh_statement(customer):
    """However many orders come in, one refresh runs and at most one more is queued."""
    total = sum(order.amount for order in Order.objects.filter(customer=customer))
    Statement.objects.update_or_create(customer=customer, defaults={"total": total})
