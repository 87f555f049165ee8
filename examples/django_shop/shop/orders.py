from django.db import transaction

from .models import Order
from .tasks import refresh_statement

CREDIT_LIMIT = 1000


@transaction.atomic
def place_order(customer, amount):
    Order.objects.create(customer=customer, amount=amount)
    # The call is sent, and its claim taken, only on commit. A rollback leaves neither.
    refresh_statement.delay_on_commit(customer)
    if sum(order.amount for order in Order.objects.filter(customer=customer)) > CREDIT_LIMIT:
        raise ValueError(f"{customer} is over the credit limit")
