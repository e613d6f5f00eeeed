"""Errors that more than one stage raises."""

from despina_backends.diffusion.tasks import Plan
from despina_wire.errors import RequestError

_FIELDS = {"strength": "strength", "height": "height", "max_sequence_length": "extra_params.max_sequence_length"}


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")


def refusal(error: ValueError, plan: Plan) -> RequestError:
    """A pipeline's complaint about its arguments, laid on the field that it names."""
    text = one_line(error)
    named = (field for name, field in _FIELDS.items() if name in text and name in plan.arguments)
    param = next(named, "num_inference_steps" if "steps" in text else "prompt")
    return RequestError(f"The model refuses '{param}': {text}.", param)


def unsafe(seed: int) -> RequestError:
    """diffusers would give a black picture."""
    message = f"The model's safety checker refused the picture of seed {seed}; change the prompt or the seed."
    return RequestError(message, "prompt", code="content_policy_violation")
