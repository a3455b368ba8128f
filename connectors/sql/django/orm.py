"""Has Django's ORM work on a target's connection, inside the transaction that holds the receipt.

The target opens its connection through a Django connection of its own, so that the project's backend, OPTIONS and
`connection_created` receivers set it up. During a call that one stands in for the alias, and looks to Django as if an
`atomic()` were open. Between calls the alias has its ordinary connection.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from django.db import connections, transaction
from django.db.backends.signals import connection_created

from restante.connectors.sql.django.alias import Django
from restante.connectors.sql.django.uncovered import guarding, watch_connections
from restante.connectors.sql.guard import refuse
from restante.connectors.sql.target_base import TargetBase
from restante.runtime.faults import calling
from restante.runtime.faults.text import error_line
from restante.runtime.ports.target import Callback
from restante.topology.errors import Reject, Unavailable
from restante.topology.receivers import Receiver


class DjangoTarget(TargetBase):
    """A mixin, to be listed before a database's target. That one opens its connection with `connect_django`."""

    def __init__(self, receiver: Receiver, *more: Any) -> None:
        super().__init__(receiver, *more)
        assert isinstance(self.database.framework, Django)
        self.framework = self.database.framework
        self.django: Any = None  # the Django connection that wraps `db`
        self._callbacks: list[Callback] = []  # of the calls that have succeeded in this transaction
        self._chunked_cursors: list[Any] = []
        watch_connections()

    def connect_django(self, open_driver: Callable[[Any, dict[str, Any]], Any]) -> Any:
        """`open_driver(django, parameters)` makes the driver's connection, with `django.get_new_connection`."""
        django = connections.create_connection(self.framework.alias)
        options = {name: value for name, value in django.settings_dict["OPTIONS"].items() if name != "pool"}
        django.settings_dict = {**django.settings_dict, "OPTIONS": options, "AUTOCOMMIT": True}
        self.django = django
        try:
            django.connection = open_driver(django, django.get_connection_params())
            django.autocommit = True
            with _StandingIn(django):
                django.init_connection_state()
                connection_created.send(sender=type(django), connection=django)
        except Exception as error:
            raise Unavailable(f"{self.framework} cannot connect: {error_line(error)}") from None
        vars(django).update(
            connect=lambda: refuse("connect()"),
            close_if_unusable_or_obsolete=lambda: None,  # code that was written for a task queue calls it
            chunked_cursor=partial(self._chunked_cursor, django.chunked_cursor),
        )
        django.autocommit = False
        return django.connection

    def _chunked_cursor(self, new_cursor: Callable[[], Any]) -> Any:
        self._chunked_cursors.append(cursor := new_cursor())
        return cursor

    def wrapped(self, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        return partial(self._call, function)

    def _call(self, function: Callable[[Any, Any], Any], given: Any, ctx: Any) -> Any:
        self.framework.recover()
        django = self.django
        django.in_atomic_block, django.atomic_blocks = True, [transaction.atomic(django.alias)]
        django.savepoint_ids, django.run_on_commit = [], []
        django.needs_rollback, django.rollback_exc, django.closed_in_transaction = False, None, False
        with _StandingIn(django), guarding(django, self.framework.uncovered):
            try:
                result = calling.confined(function, given, ctx)
            finally:
                while self._chunked_cursors:  # or an abandoned iterator() would close its own during a later call
                    self._chunked_cursors.pop().close()
        if django.needs_rollback:
            raise transaction.TransactionManagementError(
                "The call returned, but Django has marked its transaction for rollback, so its writes are undone. "
                "Catch a database error outside a nested atomic(), and use set_rollback() only inside one."
            ) from django.rollback_exc
        return result

    def keep_call(self) -> None:
        """For `release`."""
        self._callbacks += [partial(self._call_back, callback) for _, callback, _ in self.django.run_on_commit]
        self.django.run_on_commit = []

    def forget_calls(self) -> None:
        """For `rollback`."""
        self._callbacks = []

    def _call_back(self, callback: Callback) -> None:
        self.framework.recover()
        callback()

    def take_callbacks(self) -> list[Callback]:
        callbacks, self._callbacks = self._callbacks, []
        return callbacks

    def session(self) -> NoReturn:
        raise Reject(f"A receiver with database={self.framework} has no ctx.session; use Django's ORM.")


class _StandingIn:
    def __init__(self, django: Any) -> None:
        self._django = django

    def __enter__(self) -> None:
        self._ordinary = connections[self._django.alias]
        connections[self._django.alias] = self._django

    def __exit__(self, *_: object) -> None:
        connections[self._django.alias] = self._ordinary
