import pytest

from despina_backends.omni.kind import OMNI
from support.omni_checkpoints import FAMILIES, load_omni
from support.servers import serving


@pytest.fixture(scope="package", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="package")
def omni_folder(tiny_omni, family):
    return tiny_omni(family)


@pytest.fixture(scope="package")
def omni_reference(omni_folder):
    return load_omni(omni_folder)


@pytest.fixture(scope="package")
def omni(omni_folder):
    """A server for each family's whole checkpoint, in fp32."""
    OMNI.prepare(str(omni_folder), {"precision": "fp32"})  # Here, each build is spared the seconds of a new process.
    with serving(omni_folder, "--precision", "fp32") as running:
        yield running
        assert "Traceback" not in running.log
