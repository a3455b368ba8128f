"""Throwaway servers on loopback, from Debian's packages. The benchmark starts them too."""

import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path


class NotInstalled(Exception):
    pass


def program(name, *folders):
    found = shutil.which(name, path=os.pathsep.join([*folders, os.environ["PATH"], "/usr/sbin"]))
    if not found:
        raise NotInstalled(f"{name} is not installed")
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=60, every=0.01):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} did not come true within {seconds} s")
        time.sleep(every)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server:
    """A process with a folder of its own, which can be killed and started again."""

    stop_signal = signal.SIGKILL

    def __init__(self, account=None):
        self.folder = Path(tempfile.mkdtemp(prefix="restante-server-"))
        self.port = free_port()
        self.process = None
        self.user = account if os.geteuid() == 0 else None  # some servers refuse to run as root
        if self.user:
            shutil.chown(self.folder, self.user)

    def command(self):
        raise NotImplementedError

    def environment(self):
        return None

    def is_ready(self):
        return is_listening(self.port)

    def start(self):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                self.command(),
                stdout=log,
                stderr=log,
                cwd=self.folder,
                user=self.user,
                env=self.environment(),
                start_new_session=True,
            )
        wait_until(lambda: self.process.poll() is not None or self.is_ready(), 120)
        if self.process.poll() is not None:
            raise RuntimeError((self.folder / "log").read_text()[-2000:])

    def stop(self):
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, self.stop_signal)
            self.process.wait()
            self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    @contextmanager
    def down(self):
        self.stop()
        try:
            yield
        finally:
            self.start()


class Nats(Server):
    def __init__(self, *options):
        self.program, self.options = program("nats-server"), options
        super().__init__()
        self.url = f"nats://127.0.0.1:{self.port}"

    def command(self):
        return [
            self.program,
            "-js",
            "-sd",
            self.folder / "data",
            "-a",
            "127.0.0.1",
            "-p",
            str(self.port),
            *self.options,
        ]


class Redis(Server):
    def __init__(self):
        self.program = program("redis-server")
        super().__init__()
        self.url = f"redis://127.0.0.1:{self.port}"

    def command(self):
        return [self.program, "--bind", "127.0.0.1", "--port", str(self.port), "--appendonly", "yes"]


class Postgres(Server):
    """Its databases belong to a user with a password and no privileges."""

    stop_signal = signal.SIGQUIT
    role_options = ""

    def __init__(self, *settings):
        self.bin = Path(program("initdb", *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True))).parent
        super().__init__("postgres")
        self.settings = ["listen_addresses=127.0.0.1", f"unix_socket_directories={self.folder}", *settings]
        self.count = 0
        options = ["-U", "admin", "-E", "UTF8", "--locale=C.UTF-8", "--auth-local=trust", "--auth-host=scram-sha-256"]
        initdb = [self.bin / "initdb", "-D", self.folder / "data", "--no-sync", *options]
        subprocess.run(initdb, check=True, capture_output=True, user=self.user, cwd=self.folder)

    def command(self):
        settings = [part for setting in self.settings for part in ("-c", setting)]
        return [self.bin / "postgres", "-D", self.folder / "data", "-p", str(self.port), *settings]

    def admin(self, database="postgres"):
        import psycopg

        return psycopg.connect(host=str(self.folder), port=self.port, user="admin", dbname=database, autocommit=True)

    def is_ready(self):
        import psycopg

        with suppress(psycopg.OperationalError), self.admin():
            return True
        return False

    def database(self):
        """The URL of a new, empty database."""
        self.count += 1
        with self.admin() as admin:
            if self.count == 1:
                admin.execute(f"CREATE USER shop PASSWORD 'hunter2' {self.role_options}")
            admin.execute(f"CREATE DATABASE db{self.count} OWNER shop")
        return f"postgresql://shop:hunter2@127.0.0.1:{self.port}/db{self.count}"


class LogicalPostgres(Postgres):
    """Its user may also read the write-ahead log."""

    role_options = "REPLICATION"

    def __init__(self, *settings):
        super().__init__("wal_level=logical", "max_replication_slots=20", "max_wal_senders=20", *settings)

    def drop_slots(self):
        import psycopg

        def are_gone():
            with suppress(psycopg.errors.ObjectInUse, psycopg.errors.UndefinedObject):
                admin.execute("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots")
                return not admin.execute(
                    "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots"
                ).rowcount

        with self.admin() as admin:
            wait_until(are_gone)


class Pgbouncer(Server):
    """In transaction mode, with so few connections to the server that clients are sure to share them."""

    def __init__(self, postgres, connections=1):
        self.program = program("pgbouncer")
        super().__init__("postgres")
        self._postgres = postgres
        (self.folder / "users").write_text('"shop" "hunter2"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {self.port}\nunix_socket_dir =\nauth_type = plain\nauth_file = users\n"
            f"pool_mode = transaction\ndefault_pool_size = {connections}\nignore_startup_parameters = options\n"
        )

    def command(self):
        return [self.program, "pgbouncer.ini"]

    def url(self, direct):
        return direct.replace(f":{self._postgres.port}/", f":{self.port}/")


class Pglite(Server):
    """PostgreSQL 18, which Debian lacks, as its makers' WebAssembly build. All clients share one session."""

    def __init__(self):
        self.program = program("pglite-server", str(Path(__file__).parent / "node_modules/.bin"))
        super().__init__()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres?sslmode=disable"

    def command(self):
        return [self.program, "--host=127.0.0.1", f"--port={self.port}", "--max-connections=20"]


class RabbitMq(Server):
    def __init__(self, *settings):
        self.program = program("rabbitmq-server", "/usr/lib/rabbitmq/bin")
        self.epmd = program("epmd")
        super().__init__()
        self.mapper = None
        self.mapper_port, self.node_port = free_port(), free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/"
        (self.folder / "plugins").write_text("[].")
        (self.folder / "advanced.config").write_text(f"[{{rabbit, [{', '.join(settings)}]}}].")

    def start(self):
        # Erlang would otherwise leave a port mapper behind, listening on every interface.
        self.mapper = self.mapper or subprocess.Popen(
            [self.epmd, "-address", "127.0.0.1", "-port", str(self.mapper_port)]
        )
        super().start()

    def __exit__(self, *_):
        super().__exit__()
        self.mapper.kill()
        self.mapper.wait()

    def command(self):
        return [self.program]

    def environment(self):
        settings = {
            "NODENAME": "restante@localhost",
            "NODE_IP_ADDRESS": "127.0.0.1",
            "NODE_PORT": self.port,
            "DIST_PORT": self.node_port,
            "MNESIA_BASE": self.folder / "data",
            "LOG_BASE": self.folder,
            "ENABLED_PLUGINS_FILE": self.folder / "plugins",
            "CONFIG_FILE": self.folder / "none",
            "ADVANCED_CONFIG_FILE": self.folder / "advanced.config",
            "CONF_ENV_FILE": self.folder / "none",
            "SERVER_ADDITIONAL_ERL_ARGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
        }
        own = {f"RABBITMQ_{name}": str(value) for name, value in settings.items()}
        return {"PATH": os.environ["PATH"], "HOME": str(self.folder), "ERL_EPMD_PORT": str(self.mapper_port), **own}
