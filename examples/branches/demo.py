"""Forty branches trade, one of them with an old till. Then a forty-first opens, and is sent the catalogue."""

import random
import runpy
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from restante import Publisher

HERE = Path(__file__).parent
DATA, REGIONS = HERE / "databases", ("north", "south", "east", "west")
SCHEMA = """
    PRAGMA journal_mode = WAL;
    CREATE TABLE categories (id INTEGER PRIMARY KEY, name TEXT);
    CREATE TABLE products (id INTEGER PRIMARY KEY, category_id INT REFERENCES categories, region TEXT, cents INT);
"""
SALES = "CREATE TABLE sales (branch TEXT, number INT, product_id INT REFERENCES products, cents INT)"


def sql(name: str, statement: str) -> list:
    with closing(sqlite3.connect(DATA / f"{name}.db", timeout=60)) as db, db:
        return db.executescript(statement).fetchall() if ";" in statement else db.execute(statement).fetchall()


def restante(command: str, *options: str) -> None:
    subprocess.run([Path(sys.executable).with_name("restante"), command, HERE / "app.py", *options], check=True)


def set_up() -> None:
    for folder in (DATA, HERE / ".restante"):
        shutil.rmtree(folder, ignore_errors=True)
    DATA.mkdir()
    for number in range(40):
        sql(f"{REGIONS[number % 4]}-{number}", SCHEMA)
    products = ", ".join(f"({id_}, {id_ % 2}, '{REGIONS[id_ % 4]}', 300)" for id_ in range(400))
    sql("office", f"{SCHEMA}{SALES}; INSERT INTO categories VALUES (0, 'Tea'), (1, 'Coffee');")
    sql("office", f"INSERT INTO products VALUES {products}")


def trade(day: int) -> None:
    """Each branch sells 100, and the head office moves some products to another region."""
    names, sales = runpy.run_path(str(HERE / "app.py")), range(100 * day, 100 * day + 100)
    for branch in names["BRANCHES"].keys() - {"north-0"}:
        with Publisher(names["app"], branch) as out:
            out.publish_many(names["Sale"](number, 1, 300) for number in sales)
    subprocess.run([sys.executable, HERE / "till.py", "north-0", str(sales.start), str(sales.stop)], check=True)
    sql("office", f"UPDATE products SET region = '{random.choice(REGIONS)}', cents = cents + 1 WHERE id % 7 = {day}")


def open_branch() -> None:
    sql("west-40", SCHEMA)


def check(sales: int) -> str:
    branches = [path.stem for path in DATA.glob("*-*.db")]
    for branch in branches:
        wanted = sql("office", f"SELECT * FROM products WHERE region = '{branch.partition('-')[0]}'")
        if sql(branch, "SELECT * FROM products") != wanted:
            raise SystemExit(f"The catalogue of {branch} is wrong.")
    if (booked := sql("office", "SELECT count(*), sum(cents) FROM sales")) != [(sales, 300 * sales)]:
        raise SystemExit(f"The head office has booked {booked}.")
    return f"{len(branches)} branches have their region's catalogue, and {sales:,} sales are booked once."


if __name__ == "__main__":
    set_up()
    trade(0)
    restante("run", "--drain")
    open_branch()
    restante("resend", "--to", "west-40")
    trade(1)
    restante("run", "--drain")
    print(check(8100))
