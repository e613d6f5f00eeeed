"""Lay the command line over a model repository."""

from despina_backends.registry import Kind
from despina_backends.turn.kind import SILERO, TURN_DETECTION
from despina_tools.settings import Settings
from despina_tools.supervisor.custom_stages import check_joins, inherit_stages, warn_of_unused
from despina_tools.supervisor.default_adapters import set_default_adapters
from despina_tools.supervisor.repository import Repository

HEARING_JOBS = {"transcription", "audio"}


def adapt_repository(repository: Repository, settings: Settings, kinds: list[Kind]) -> None:
    """Apply the command line, whose models are of these kinds. A model that hears gets a turn detector beside it."""
    repository.set_checkpoints(settings.checkpoints)
    models = [repository.template_for(kind) for kind in kinds] or repository.models()
    sources, jobs = list(settings.models), {job for model in models for job in model.get("jobs").split()}
    if adds_vad := bool(jobs & HEARING_JOBS) and TURN_DETECTION.name not in jobs:
        models.append(repository.template_for(TURN_DETECTION))
        detector = repository.main_stage(models[-1].name)
        detector.set("checkpoint", detector.get("checkpoint") or SILERO)
        sources.append(detector.get("checkpoint"))
    for model in models:
        inherit_stages(repository, model)
    warn_of_unused(repository, models)
    if settings.models:
        repository.serve_only(list(zip(sources, models, strict=True)))
    if adds_vad:
        repository.entries[models[-1].name].set("load", "on_first_use")
    repository.check()
    check_joins(repository)
    repository.override(settings.parameters)
    repository.set_devices(settings.devices)
    repository.add_adapters(settings.lora)
    set_default_adapters(repository, settings.default_mm_loras)
    if settings.draft_model:
        repository.set_draft_model(settings.draft_model)
    if settings.engine_url:
        repository.set_engine_url(settings.engine_url)
