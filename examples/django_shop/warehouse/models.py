from django.db import models


class Party(models.Model):
    name = models.TextField()


class Shipment(models.Model):
    order_id = models.IntegerField(db_index=True)
    party = models.ForeignKey(Party, models.PROTECT)
    value = models.DecimalField(max_digits=8, decimal_places=2)
    ordered_at = models.DateTimeField()
