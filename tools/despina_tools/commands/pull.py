"""`despina pull`: download and build what `despina serve` needs, so that it then serves with no network."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

from despina_backends.registry import Kind
from despina_tools.settings import Settings, read_settings
from despina_tools.supervisor.command_line import adapt_repository
from despina_tools.supervisor.model_store import ModelStore, find_kind
from despina_tools.supervisor.repository import Repository, default_repository
from despina_wire.errors import SetupError
from despina_wire.logs import configure_logs, log

_DESCRIPTION = (
    "Download and build all that `despina serve` needs with the same arguments, so that it serves with no network. "
    "It takes all of serve's flags, and starts no server."
)


def pull(arguments: list[str]) -> None:
    settings = read_settings(arguments, "despina pull", _DESCRIPTION)
    if settings.frontend_only:
        raise SetupError("A frontend loads no models; pull where Triton runs, without --frontend-only.")
    configure_logs(settings.log_format, settings.log_prompts)
    asyncio.run(_pull_all(settings))


async def _pull_all(settings: Settings) -> None:
    repository = Repository(settings.model_repository or default_repository())
    kinds: dict[str, Kind] = {}
    failed: list[str] = []

    def report(model: str, error: SetupError) -> None:
        log.error("Cannot pull %s: %s", model, error)
        failed.append(model)

    for source in dict.fromkeys(settings.models):
        try:
            kinds[source] = await find_kind(source)
        except SetupError as error:
            report(source, error)
    if kinds or not failed:
        _adapt(repository, settings, kinds)
        store = ModelStore(repository)
        for number, model in enumerate(store.models.values(), 1):
            log.info("Pulling %s (%d of %d)", model.id, number, len(store.models))
            began = time.monotonic()
            try:
                await store.pull(model)
            except SetupError as error:
                report(model.id, error)
            else:
                log.info("Pulled %s in %.0f s", model.id, time.monotonic() - began)
    if failed:
        raise SetupError(f"Not pulled: {', '.join(failed)}.")


def _adapt(repository: Repository, settings: Settings, kinds: dict[str, Kind]) -> None:
    """For the models that were recognised. A flag that may be meant for another is left out."""
    known = replace(settings, models=list(kinds))
    unknown = [source for source in settings.models if source not in kinds]
    if not unknown:
        adapt_repository(repository, known, list(kinds.values()))
        return
    earlier = settings.models[: settings.models.index(unknown[0])]
    if not any("completion" in kinds[source].jobs for source in earlier):
        known = replace(known, draft_model="", engine_url="")
    adapt_repository(repository, replace(known, lora=[], devices={}), list(kinds.values()))
    for name, device in settings.devices.items():
        with suppress(SetupError):
            repository.set_devices({name: device})
