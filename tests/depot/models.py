from django.db import models


class Party(models.Model):
    name = models.TextField(unique=True, null=True)


class Entry(models.Model):
    number = models.IntegerField()
    party = models.ForeignKey(Party, models.PROTECT, null=True)
    at = models.DateTimeField(null=True)
    lasts = models.DurationField(null=True)
    price = models.DecimalField(max_digits=8, decimal_places=2, null=True)
    token = models.UUIDField(null=True)
    extra = models.JSONField(null=True)
