from django.http import JsonResponse
from django.urls import path

from ...support.looking import granted
from .tasks import deposit, locks


def view(request, amount):
    deposit(amount)
    deposit(amount)
    if amount > 100:
        raise ValueError("too much")
    return JsonResponse({"free": granted(locks, "account")})


urlpatterns = [path("<int:amount>", view)]
