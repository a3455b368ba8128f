from django.db import models


class Buyer(models.Model):
    name = models.TextField()


class Purchase(models.Model):
    buyer = models.ForeignKey(Buyer, models.PROTECT)
    total = models.DecimalField(max_digits=8, decimal_places=2)
    placed_at = models.DateTimeField(auto_now_add=True)
