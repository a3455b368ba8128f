"""A till that has not been upgraded: python till.py BRANCH FIRST END publishes those sales, in euros."""

import sys
from dataclasses import dataclass

from restante import Delivery, Publisher, Topology

app = Topology("chain")


@app.message(key="number", scope="source")
@dataclass
class Sale:
    number: int
    product_id: int
    euros: int


office = app.receiver("office", delivery=Delivery.AT_LEAST_ONCE)
office.handler(Sale)(print)

if __name__ == "__main__":
    branch, first, end = sys.argv[1:]
    app.route(app.source(branch), office)
    with Publisher(app, branch) as out:
        out.publish_many(Sale(number, 1, 3) for number in range(int(first), int(end)))
