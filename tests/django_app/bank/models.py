from django.db import models

from celery_redlock.django import FencedModel


class Account(FencedModel):
    owner = models.CharField(max_length=20, default="ann")
    balance = models.IntegerField(default=0)


class Savings(Account):
    rate = models.IntegerField(default=0)
