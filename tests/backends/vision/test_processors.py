import pytest

from despina_backends.vision.processors import fit_pixels


@pytest.mark.parametrize(("size", "min_steps"), [((20000, 2), 1), ((65535, 1), 0), ((65535, 17), 0)])
def test_a_sliver_of_an_image_stays_within_its_pixels(size, min_steps):
    assert fit_pixels(size, 32, 64 * 32**2, 256 * 32**2, min_steps) == (256 * 32, 32)
