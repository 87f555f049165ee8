from celery import shared_task

from celery_redlock import LockedTask

from .models import Account, Order, Statement


@shared_task(base=LockedTask, lock_key="customer:{customer}", lock_unique="until_start")
def refresh_statement(customer):
    """However many orders come in, one refresh runs and at most one more is queued."""
    total = sum(order.amount for order in Order.objects.filter(customer=customer))
    Statement.objects.update_or_create(customer=customer, defaults={"total": total})


@shared_task(base=LockedTask, lock_key="account:{account_id}")
def deposit(account_id, amount):
    """Not even a holder that was paused past its lease can overwrite a later deposit."""
    account = Account.fenced(pk=account_id)
    account.balance += amount
    account.save()
