"""Which of the three stages runs each network."""

from typing import Literal, get_args

from despina_backends.diffusion.layout import CHECKER

Role = Literal["encode", "denoise", "decode"]
ROLES: tuple[Role, ...] = get_args(Role)

DENOISERS = ("unet", "transformer", "transformer_2")


def role_of(part: str) -> Role:
    return "denoise" if part in DENOISERS else "decode" if part in (CHECKER, "vae.decoder") else "encode"
