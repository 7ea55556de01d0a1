"""Debian's DICOM programs: second opinions on what radedge writes."""

import os
import re
import shutil
import subprocess

import pytest

_PACKAGES = {"dciodvfy": "dicom3tools", "Orthanc": "orthanc", "openssl": "openssl", "c++": "g++"}


def program(name):
    """Its path. Skips the test if it is not there. pynetdicom installs a storescu too, which is not meant."""
    found = shutil.which(name, path=os.pathsep.join(["/usr/bin", "/usr/sbin", "/usr/local/bin"]))
    return found or pytest.skip(f"needs {name}: apt-get install {_PACKAGES.get(name, 'dcmtk')}")


def run(name, *arguments):
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, encoding="latin-1", timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def self_signed(folder, name):
    """A certificate for 127.0.0.1, and its key."""
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    subject = "-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"
    curve = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"
    run("openssl", "req", "-x509", *curve, *subject, "-keyout", key, "-out", certificate)
    return certificate, key


def dciodvfy_errors(path):
    """A bad UID is the same error in whichever attribute it is."""
    done = subprocess.run([program("dciodvfy"), path], capture_output=True, encoding="latin-1")
    assert done.returncode in (0, 1), done.stderr
    lines = (line for line in done.stderr.splitlines() if "Error - " in line)
    return {re.sub(r'(for UID - ".*") in .*', r"\1", line) for line in lines}
