from django.db import models

from celery_redlock.django import FencedModel


class Order(models.Model):
    customer = models.CharField(max_length=100)
    amount = models.IntegerField()


class Statement(models.Model):
    customer = models.CharField(max_length=100, unique=True)
    total = models.IntegerField()


class Account(FencedModel):
    balance = models.IntegerField(default=0)
