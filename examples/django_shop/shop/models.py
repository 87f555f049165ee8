from django.db import models


class Order(models.Model):
    customer = models.CharField(max_length=100)
    amount = models.IntegerField()


class Statement(models.Model):
    customer = models.CharField(max_length=100, unique=True)
    total = models.IntegerField()
