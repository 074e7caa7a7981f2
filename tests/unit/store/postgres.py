"""A PostgreSQL of our own, on a Unix socket."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import uuid

import sqlalchemy as sa

from tests.support import program

USER = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root


class Postgres:
    def __init__(self, folder):
        self._folder = folder

    def control(self, *arguments):
        command = [program("pg_ctl"), "-s", "-D", f"{self._folder}/data", *arguments]
        subprocess.run(command, user=USER, cwd=self._folder, check=True)

    def start(self):
        options = f"-k {self._folder} -c listen_addresses= -c fsync=off"
        self.control("start", "-l", f"{self._folder}/log", "-o", options)

    def stop(self):
        self.control("stop", "-m", "immediate")

    def new_database(self):
        url = sa.make_url(f"postgresql+psycopg://kimi@/postgres?host={self._folder}")
        name = f"test_{uuid.uuid4().hex}"
        engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
        with engine.connect() as connection:
            connection.exec_driver_sql(f"CREATE DATABASE {name}")
        return url.set(database=name)


@contextlib.contextmanager
def running_postgres():
    with tempfile.TemporaryDirectory(prefix="pg-", dir="/tmp") as folder:
        if USER:
            shutil.chown(folder, USER)
        postgres = Postgres(folder)
        postgres.control("init", "-o", "--no-sync --username kimi --auth trust --encoding UTF8")
        postgres.start()
        try:
            yield postgres
        finally:
            postgres.stop()
