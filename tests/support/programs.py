"""Programs that pip does not install."""

import os
import shutil

import pytest


def required(found, name):
    """A test that lacks it is skipped, except in CI."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is missing; .ci/run shows how to install it")
    return found


def program(name):
    return required(shutil.which(name), name)
