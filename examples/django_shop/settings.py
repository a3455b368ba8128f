from pathlib import Path

HERE = Path(__file__).parent
INSTALLED_APPS = ["shop", "warehouse"]
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": HERE / "shop.db"},
    "warehouse": {"ENGINE": "django.db.backends.sqlite3", "NAME": HERE / "warehouse.db"},
}
DATABASE_ROUTERS = ["settings.Router"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"


class Router:
    """The warehouse's models live in a database of their own."""

    def db_for_write(self, model, **hints):
        return "warehouse" if model._meta.app_label == "warehouse" else "default"

    db_for_read = db_for_write

    def allow_migrate(self, db, app_label, **hints):
        return (db == "warehouse") == (app_label == "warehouse")
