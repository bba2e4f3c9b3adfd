"""Builds and runs images with no container engine, on base images that are made here."""

import os
import re
import ssl
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.compose import ROOT, Container

# What the official images hold, as far as the Dockerfile uses it.
SLIM = "ca-certificates,python-is-python3,python3-venv,libpython3-dev"
FULL = f"{SLIM},build-essential"
CERTIFICATES = "/etc/ssl/certs/own.pem"
INDEX_VARIABLES = "PIP_INDEX_URL", "HF_ENDPOINT", "HF_HUB_DISABLE_XET"


class Buildah:
    """All that it stores is in `folder`."""

    def __init__(self, folder):
        self._folder = folder
        self.command = ["buildah", "--storage-driver", "vfs"]
        self.command += ["--root", str(folder / "root"), "--runroot", str(folder / "run")]

    def __call__(self, *arguments):
        command = [*self.command, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
        assert not result.returncode, (result.stdout + result.stderr)[-5000:]
        return result.stdout.strip()

    def make_bases(self):
        """Under the Dockerfile's names. They trust the authorities and mirrors that we do."""
        own = {name: os.environ[name] for name in INDEX_VARIABLES if name in os.environ}
        own |= {"PIP_CERT": CERTIFICATES, "SSL_CERT_FILE": CERTIFICATES}
        own["PATH"] = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        for name in re.findall(r"^FROM (\S+:\S+)", (ROOT / "Dockerfile").read_text(), re.M):
            with TemporaryDirectory(dir=self._folder) as folder:
                tar, packages = Path(folder) / "base.tar", SLIM if "slim" in name else FULL
                options = "--quiet", "--variant=minbase", f"--include={packages}"
                subprocess.run(["mmdebstrap", *options, name.rpartition("-")[2], tar], check=True)
                self("add", container := self("from", "scratch"), tar, "/")
            self("copy", container, ssl.get_default_verify_paths().cafile, CERTIFICATES)
            self("config", *(f"--env={key}={value}" for key, value in own.items()), container)
            self("commit", "--rm", "--disable-compression", container, f"docker.io/library/{name}")

    def build(self, target, *options):
        """Gives a container of the image."""
        own = "--isolation", "chroot", "--pull-never", "--target", target, "--tag", target
        self("build", *own, *options, ROOT)
        return self("from", "--pull-never", target)

    def run(self, container, *command):
        return self("run", "--isolation", "chroot", container, "--", *command)

    def gigabytes(self, container, folder=""):
        """Unpacked."""
        du = ["du", "--summarize", "--bytes", f"{self('mount', container)}/{folder}"]
        return int(subprocess.check_output(du).split()[0]) / 1e9


class ImageContainer(Container):
    """A service of compose.yaml in a real image. It has this machine's network."""

    def __init__(self, service, ports, log, buildah, container):
        super().__init__(service, ports, log)
        variables = (f"--env={name}={value}" for name, value in self.environment.items())
        inside = [*buildah.command, "run", "--isolation", "chroot", *variables, container, "--"]
        self.command, self.check = inside + self.command, inside + self.check
        self.options = {}
